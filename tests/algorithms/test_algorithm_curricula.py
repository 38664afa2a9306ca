import pytest
import torch
from algorithm_support import TinyLM, batches, sgd

from agron_kernels.algorithms import (
    AlgorithmContext,
    BaseAlgorithm,
    Curriculum,
    DifficultyCurriculum,
    build_algorithm,
    fit,
)


@pytest.mark.parametrize(
    ("options", "step", "max_steps", "kept", "ratio"),
    [
        ({}, 0, 100, 10, 0.25),
        ({}, 50, 100, 25, 0.625),
        ({}, 99, 100, 40, 1.0),  # 39.7 positions round to all
        ({}, 500, 100, 40, 1.0),
        ({}, 0, 0, 10, 0.25),
        ({"schedule": "cosine", "start_ratio": 0.2}, 1, 3, 16, 0.4),
        ({"start_ratio": 0.0}, 0, 100, 1, 0.0),
        ({"end_ratio": 0.5}, 500, 100, 20, 0.5),
        ({"end_ratio": 2.0}, 50, 100, 40, 1.0),
    ],
)
def test_the_share_that_is_kept(options, step, max_steps, kept, ratio):
    ctx, ids = AlgorithmContext(step=step, max_steps=max_steps), torch.arange(80).view(2, 40)
    assert torch.equal(Curriculum(**options).on_step_begin(ctx, {"input_ids": ids})["input_ids"], ids[:, :kept])
    assert ctx.get("seq_len_ratio") == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("key", "shape", "cut"),
    [
        *((key, (4, 8), (4, 2)) for key in ("labels", "attention_mask", "position_ids", "token_type_ids")),
        ("position_ids", (8,), (2,)),
        ("position_ids", (3, 4, 8), (3, 4, 2)),
        ("attention_mask", (4, 1, 8, 8), (4, 1, 2, 2)),
        ("labels", (4,), (4,)),
        ("pixel_values", (4, 8), (4, 8)),
    ],
)
def test_what_goes_by_position_is_cut_in_a_copy_of_the_batch(key, shape, cut):
    values = torch.randn(shape)
    batch = {"labels": None, "input_ids": torch.zeros(4, 8), key: values}
    result = Curriculum().on_step_begin(AlgorithmContext(), batch)[key]
    assert torch.equal(result, values[tuple(map(slice, cut))]) and result.is_contiguous()
    assert batch[key] is values and batch["input_ids"].shape == (4, 8)


def test_a_batch_without_input_ids_is_refused():
    with pytest.raises(ValueError, match="needs input_ids"):
        Curriculum().on_step_begin(AlgorithmContext(), {"pixels": torch.ones(2, 8)})


def test_growing_lengths_compile_no_new_triton_kernel(monkeypatch):
    triton = pytest.importorskip("triton")
    if triton.knobs.runtime.interpret:
        pytest.skip("the interpreter compiles nothing")
    kernels, history, run = set(), [], triton.JITFunction.run

    def counted(*args, **kwargs):
        kernels.add((compiled := run(*args, **kwargs)).hash)
        return compiled

    class Count(BaseAlgorithm):
        def on_step_begin(self, ctx, batch):
            self.length = batch["input_ids"].shape[1]
            return batch

        def on_step_end(self, ctx, loss):
            history.append((self.length, len(kernels)))

    monkeypatch.setattr(triton.JITFunction, "run", counted)
    # As under a profiler, every launch now goes through Triton, also of a kernel that an earlier test has compiled.
    monkeypatch.setattr("agron_kernels._backends.triton.runtime.has_launch_hooks", lambda: True)
    monkeypatch.setenv("AGRON_BACKEND", "triton")
    recipe = [Curriculum(0.05), "z_loss", "gradient_accumulation", "gradient_clip", "gradient_noise"]
    model = TinyLM().to(triton.runtime.driver.active.get_active_torch_device())
    recipe += [build_algorithm("ema", warmup_steps=1), Count()]
    fit(model, sgd(model), batches(2, length=40), recipe, max_steps=38)
    lengths, counts = zip(*history, strict=True)
    assert lengths == tuple(range(2, 40))
    assert counts[0] >= 5 and set(counts) == {counts[0]}  # all were there after the first step


def order(dataset, **options):
    ctx = AlgorithmContext(extra={"dataset": dataset})
    DifficultyCurriculum(**options).on_train_begin(ctx)
    return ctx.get("sample_order"), ctx.get("sampler")


@pytest.mark.parametrize(
    "sample",
    [
        lambda n: [7] * n,
        lambda n: (7,) * n,
        lambda n: "x" * n,
        torch.zeros,
        lambda n: {"input_ids": [7] * n} | dict.fromkeys(range(5 - n)),  # the more tokens, the fewer keys
        lambda n: {"input_ids": torch.zeros(1, n)},
    ],
    ids=["list", "tuple", "text", "tensor", "dict", "tokenizer"],
)
def test_samples_are_sorted_stably_by_length(sample):
    dataset = [sample(n) for n in (3, 1, 3, 2, 1)]
    assert order(dataset)[0] == [1, 4, 3, 0, 2]
    assert order(dataset, easy_first=False)[0] == [0, 2, 3, 1, 4]


@pytest.mark.parametrize(
    "dataset", [None, iter([[1]]), [1, 2], [{"text": "a"}], [(torch.zeros(3), 1)], torch.utils.data.Dataset()]
)
def test_lengths_that_cannot_be_had_are_refused(dataset):
    with pytest.raises(ValueError, match=r"difficulty_curriculum (needs|cannot)"):
        order(dataset)


def test_the_shuffle_follows_the_seed_and_leaves_the_generator_alone():
    dataset, before = [[7]] * 30, torch.get_rng_state()
    first = list(order(dataset)[1])
    assert torch.equal(torch.get_rng_state(), before) and list(order(dataset)[1]) == first
    torch.manual_seed(1)
    assert len(order(dataset)[1]) == 30 and list(order(dataset)[1]) != first


def test_fit_reads_in_that_order_shuffled_anew_within_chunks():
    lengths, model = [], TinyLM()

    def collate(samples):
        lengths.extend(len(sample["input_ids"]) for sample in samples)
        return batches(1)[0]

    dataset = [{"input_ids": [7] * n} for n in torch.randperm(20).tolist()]
    fit(model, sgd(model), dataset, [DifficultyCurriculum(8)], max_steps=10, batch_size=4, collate_fn=collate)
    for epoch in (lengths[:20], lengths[20:]):
        assert [*sorted(epoch[:8]), *sorted(epoch[8:16]), *sorted(epoch[16:])] == list(range(20)) != epoch
    assert lengths[:20] != lengths[20:]

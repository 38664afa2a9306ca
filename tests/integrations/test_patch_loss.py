import copy
import inspect
import io
import math

import pytest
import torch
import torch.nn.functional as F
from algorithms.algorithm_support import VOCAB, batches
from torch import nn
from transformers_support import config, tiny, transformers, with_lora

from agron_kernels.integrations.transformers import patch_loss

both_ways = pytest.mark.parametrize("fuse_linear", [False, True], ids=["logits", "fuse_linear"])


@pytest.fixture
def batch():
    return batches(1)[0]


def formula(model, batch, z_weight=0.0, label_smoothing=0.0):
    """From the logits of an unpatched model."""
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    logits, target = logits[:, :-1].double(), batch["labels"][:, 1:]
    z = logits[target != -100].logsumexp(-1).square().mean()
    return (F.cross_entropy(logits.mT, target, label_smoothing=label_smoothing) + z_weight * z).float()


def assert_same_training(model, loss, stock, truth, **tolerance):
    def gradients(model, loss):
        return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)

    torch.testing.assert_close((loss, gradients(model, loss)), (truth, gradients(stock, truth)), **tolerance)


@both_ways
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "cohere", "granite", "phi"])
def test_loss_and_gradients_respect_the_models_cap_scale_and_bias(family, fuse_linear, batch):
    model, stock = patch_loss(tiny(family), z_weight=0.1, label_smoothing=0.2, fuse_linear=fuse_linear), tiny(family)
    outputs = model(**batch)
    assert (outputs.logits is None) == fuse_linear == ("logits" not in outputs)
    assert_same_training(model, outputs.loss, stock, formula(stock, batch, 0.1, 0.2))


@both_ways
def test_every_back_end(any_backend, fuse_linear, batch):
    model, stock = patch_loss(tiny("gemma2"), fuse_linear=fuse_linear, backend=any_backend), tiny("gemma2")
    assert_same_training(model, model(**batch).loss, stock, stock(**batch).loss)


@both_ways
@pytest.mark.parametrize(
    "extra",
    [
        lambda batch: {"num_items_in_batch": 50},
        lambda batch: {"num_items_in_batch": torch.tensor(50)},
        lambda batch: {"shift_labels": batch["labels"]},
        lambda batch: {"ignore_index": 3, "labels": batch["labels"].clamp(min=3)},
        lambda batch: {"logits_to_keep": 3, "labels": batch["input_ids"][:, -3:]},
    ],
    ids=["count", "tensor_count", "shift_labels", "ignore_index", "logits_to_keep"],
)
def test_it_takes_the_arguments_of_the_stock_loss_and_may_be_multiplied_in_place(extra, fuse_linear, batch):
    model, stock, inputs = patch_loss(tiny(), fuse_linear=fuse_linear), tiny(), batch | extra(batch)
    assert_same_training(model, model(**inputs).loss.mul_(2), stock, 2 * stock(**inputs).loss)


@both_ways
@pytest.mark.parametrize("count", [None, torch.tensor(0)])
def test_a_batch_without_targets_has_loss_0(count, fuse_linear, batch):
    model = patch_loss(tiny(), z_weight=0.1, fuse_linear=fuse_linear)
    (loss := model(batch["input_ids"], labels=batch["labels"].fill_(-100), num_items_in_batch=count).loss).backward()
    assert loss == 0 and not any(p.grad.any() for p in model.parameters())


def test_a_routers_auxiliary_loss_is_kept(batch):
    model, stock = patch_loss(tiny("mixtral"), fuse_linear=True), tiny("mixtral")
    outputs = model(**batch)
    assert outputs.aux_loss > 0
    assert_same_training(model, outputs.loss, stock, stock(**batch).loss)


@both_ways
def test_autocast_and_activation_checkpointing(fuse_linear, batch):
    model, stock = patch_loss(tiny("cohere"), fuse_linear=fuse_linear), tiny("cohere")
    # Transformers 5.17 has only the second name, which later releases deprecate.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert model.model.gradient_checkpointing
    with torch.autocast("cpu", torch.bfloat16):
        loss, truth = model(**batch).loss, stock(**batch).loss
    assert_same_training(model, loss, stock, truth, rtol=0.03, atol=3e-3)


def test_evaluation_and_generation_get_logits_and_no_z_term(batch):
    model, stock = patch_loss(tiny("gemma2"), z_weight=0.1, fuse_linear=True), tiny("gemma2")
    ids = batch["input_ids"]
    for training in (True, False):
        ours, theirs = (m.train(training).generate(ids, max_new_tokens=3, do_sample=False) for m in (model, stock))
        assert torch.equal(ours, theirs)
    outputs, truth = model(**batch), stock(**batch)
    torch.testing.assert_close((outputs.loss, outputs.logits), (truth.loss, truth.logits))


def test_positional_labels_and_tuple_outputs(batch):
    model, stock = patch_loss(tiny(), fuse_linear=True), tiny()
    bound = inspect.signature(stock.forward).bind(**batch)
    bound.apply_defaults()
    loss, logits, *_ = model(*bound.args, return_dict=False)
    assert logits is None
    torch.testing.assert_close(loss, stock(**batch).loss)


def test_a_later_patch_replaces_the_options_and_the_model_looks_the_same(batch):
    model, stock = tiny(), tiny()
    for fuse_linear in (True, True, False):
        patch_loss(model, z_weight=float(fuse_linear), fuse_linear=fuse_linear)
    outputs, truth = model(**batch), stock(**batch)
    torch.testing.assert_close((outputs.loss, outputs.logits), (truth.loss, truth.logits))
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    assert repr(model) == repr(stock) and model.state_dict().keys() == stock.state_dict().keys()


def through_pickle(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
def test_a_copy_is_patched_and_independent(clone, batch):
    model, stock = patch_loss(tiny(), z_weight=0.1, fuse_linear=True), tiny()
    twin = clone(model)
    nn.init.zeros_(model.eval().lm_head.weight)
    outputs = twin(**batch)
    assert outputs.logits is None
    assert_same_training(twin, outputs.loss, stock, formula(stock, batch, 0.1))


@both_ways
def test_it_compiles_whole(fuse_linear, batch):
    model, stock = torch.compile(tiny("gemma2"), backend="eager", fullgraph=True), tiny("gemma2")
    outputs = patch_loss(model, z_weight=0.1, fuse_linear=fuse_linear)(**batch, use_cache=False)
    assert (outputs.logits is None) == fuse_linear
    assert_same_training(model, outputs.loss, stock, formula(stock, batch, 0.1))


@pytest.mark.parametrize("patch_first", [False, True])
def test_lora_below_the_head_is_fused(patch_first, batch):
    model = with_lora(patch_loss(tiny(), fuse_linear=True) if patch_first else tiny(), "q_proj")
    outputs = (model if patch_first else patch_loss(model, fuse_linear=True))(**batch)
    stock = with_lora(tiny(), "q_proj")
    assert outputs.logits is None
    assert_same_training(model, outputs.loss, stock, stock(**batch).loss)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_a_lora_head_is_refused_by_fuse_linear_alone(batch):
    model, stock = with_lora(tiny(), "lm_head"), with_lora(tiny(), "lm_head")
    with pytest.raises(ValueError, match=r"the head is a peft\..*LoRA"):
        patch_loss(model, z_weight=1.0, fuse_linear=True)
    torch.testing.assert_close(model(**batch).loss, stock(**batch).loss)  # nothing was patched
    assert_same_training(model, patch_loss(model, z_weight=0.1)(**batch).loss, stock, formula(stock, batch, 0.1))
    with pytest.raises(ValueError, match="LoRA"):
        with_lora(patch_loss(tiny(), fuse_linear=True), "lm_head")(**batch)


def test_a_head_with_hooks_is_refused():
    model = tiny()
    model.lm_head.register_forward_hook(lambda head, inputs, logits: 2 * logits)
    with pytest.raises(ValueError, match="the head has hooks"):
        patch_loss(model, fuse_linear=True)


class Postprocessed(transformers.PhiForCausalLM):
    def forward(self, input_ids, labels, **_):
        logits = self.postprocess(self.lm_head(self.model(input_ids).last_hidden_state))
        return {"loss": self.loss_function(logits, labels, VOCAB), "logits": logits}


def postprocessed(function):
    model = Postprocessed(config("phi"))
    model.load_state_dict(tiny("phi").state_dict())
    model.postprocess = function
    return model


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 * (0.4 * x.float()).tanh().contiguous() / 0.5,
        lambda x: (0.5 * x + torch.linspace(-1, 1, VOCAB) + torch.arange(VOCAB).cos()[None]).tanh() * 3,
        lambda x: x.view(-1, x.size(-1))[torch.arange(16).flip(0)].reshape((2, 8, -1))[..., :, :],
    ],
    ids=["cap", "bias", "rows"],
)
def test_logits_of_the_models_own_making(function, batch):
    stock = postprocessed(function)
    model = patch_loss(copy.deepcopy(stock), fuse_linear=True)
    assert_same_training(model, model(**batch)["loss"], stock, stock(**batch)["loss"])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1, "more arithmetic"),
        (lambda x: x[..., :VOCAB], "indexes"),
        (lambda x: x.clamp(-1, 1), r"logits\.clamp"),
        (lambda x: torch.log_softmax(x, -1), "log_softmax"),
        (lambda x: x * torch.ones(VOCAB), "by a Tensor"),
        (lambda x: x + torch.ones(8, VOCAB), "more arithmetic"),
        (lambda x: torch.ones(VOCAB) + x, "add|arithmetic"),
        (lambda x: x.tanh() + torch.ones(VOCAB), "more arithmetic"),
        (lambda x: x[:, :, torch.arange(VOCAB).flip(0)], "indexes"),
        (lambda x: x.view(-1, 2 * VOCAB).view(2, 8, VOCAB), "reshapes"),
        (lambda x: x.tanh().tanh(), "twice"),
    ],
)
def test_any_other_use_of_the_logits_is_refused(function, reason, batch):
    model = patch_loss(postprocessed(function), fuse_linear=True)
    with pytest.raises(ValueError, match=f"fuse_linear=True is not possible.*({reason})"):
        model(**batch)
    torch.testing.assert_close(model.eval()(**batch), postprocessed(function)(**batch))


def with_own_loss():
    model = tiny()
    model.loss_function = F.mse_loss
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.Linear(2, 2), "not a Transformers model"),
        (lambda: transformers.LlamaModel(config()), "does not call self.loss_function"),
        (lambda: transformers.LlamaForSequenceClassification(config()), "ForSequenceClassificationLoss"),
        (with_own_loss, "mse_loss"),
    ],
)
def test_a_model_whose_loss_would_not_be_ours_is_refused(make, reason):
    with pytest.raises(TypeError, match=reason):
        patch_loss(make())


@pytest.mark.parametrize(
    ("name", "value"), [("z_weight", -1), ("label_smoothing", 2), ("backend", "cuda"), ("recompute", True)]
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        patch_loss(tiny(), **{name: value})


def test_a_head_that_the_model_never_calls_is_refused(batch):
    model, unused = tiny(), nn.Linear(16, VOCAB)
    model.get_output_embeddings = lambda: unused
    with pytest.raises(ValueError, match="does not call the layer"):
        patch_loss(model, fuse_linear=True)(**batch)


def test_training_without_labels_says_that_the_logits_are_made(batch):
    with pytest.warns(UserWarning, match="despite fuse_linear"):
        patch_loss(tiny(), fuse_linear=True)(batch["input_ids"])


def replica_of(model):
    """As `nn.DataParallel` makes one, but with another head, so that it shows whose `forward` has run."""
    replica = model._replicate_for_data_parallel()
    replica.lm_head = nn.Linear(16, VOCAB, bias=False)
    nn.init.zeros_(replica.lm_head.weight)
    return replica


def refused_at_once(model):
    hook = model.lm_head.register_forward_hook(print)
    with pytest.raises(ValueError, match="the head has hooks"):
        patch_loss(model, z_weight=1.0, fuse_linear=True)
    hook.remove()


def refused_for_data_parallel(model):
    with pytest.raises(ValueError, match="DataParallel"):
        patch_loss(nn.DataParallel(model), z_weight=1.0, fuse_linear=True)


def refused_by_a_replica(model):
    with pytest.raises(ValueError, match="DataParallel"):
        replica_of(patch_loss(model, fuse_linear=True))(**batches(1)[0])
    patch_loss(model)


@pytest.mark.parametrize("refusal", [refused_at_once, refused_for_data_parallel, refused_by_a_replica])
def test_after_a_refusal_each_replica_runs_itself(refusal, batch):
    refusal(model := tiny())
    assert replica_of(model)(**batch).loss.item() == pytest.approx(math.log(VOCAB))


@pytest.mark.parametrize("patch_first", [False, True])
def test_the_head_stays_fused_when_accelerate_takes_its_wrapper_off(patch_first, batch):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, stock = Accelerator(mixed_precision="bf16", cpu=True), tiny()
    model = accelerator.prepare(patch_loss(tiny(), fuse_linear=True) if patch_first else tiny())
    mixed = patch_loss(model, fuse_linear=True)(**batch)
    plain = accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch)
    AcceleratorState._reset_state(reset_partial_state=True)
    assert mixed.logits is None and plain.logits is None and mixed.loss != plain.loss
    assert_same_training(model, plain.loss, stock, stock(**batch).loss)
    assert patch_loss(model)(**batch).logits is not None

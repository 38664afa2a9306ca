"""Label smoothing, mixup, distillation and DPO against float64, and what they say of terms that they leave out."""

import math
import types

import pytest
import torch
import torch.nn.functional as F
from algorithm_support import TinyLM, assert_same_weights, batches, pairs, sgd
from torch import nn

from agron_kernels.algorithms import DPO, AlgorithmContext, Distillation, LabelSmoothing, Mixup, ZLoss, fit

pytestmark = pytest.mark.filterwarnings("error:these shapes fit")
SIZE = 6  # of the batch, the sequences and the vocabulary, so that no dimension can be told by its size


class Fixed(nn.Module):
    """Returns its parameter as the logits, whatever it is given."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.logits = nn.Parameter((3 * torch.randn(SIZE, SIZE, SIZE)).to(dtype))

    def get_input_embeddings(self):
        return lambda ids: ids.float()

    def forward(self, **_):
        return types.SimpleNamespace(logits=self.logits, loss=None)


def padded_batch():
    ids = torch.randint(SIZE, (SIZE, SIZE))
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(SIZE, SIZE) < 0.3, -100)}


def shifted_loss(logits, labels, smoothing=0.0):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=smoothing)


def assert_step(algorithm, model, batch, formula, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    loss = algorithm.train_step(AlgorithmContext(model), batch)
    torch.manual_seed(seed)
    (truth := formula(wide := model.logits.detach().double().requires_grad_())).backward()
    assert loss.dtype is torch.float32 and loss.item() == pytest.approx(truth.item(), rel=1e-5)
    error = (model.logits.grad - wide.grad).abs().max()
    assert error < max(1e-5, 2 * torch.finfo(model.logits.dtype).eps) * wide.grad.abs().max()


def test_label_smoothing(any_backend):
    batch = padded_batch()
    smoothing = LabelSmoothing(0.2, backend=any_backend)
    assert_step(smoothing, Fixed(), batch, lambda x: shifted_loss(x, batch["labels"], 0.2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixup(any_backend, dtype):
    def formula(x):
        shares.append(share := torch.distributions.Beta(1.0, 1.0).sample().item())
        return share * shifted_loss(x, labels) + (1 - share) * shifted_loss(x, labels[torch.randperm(SIZE)])

    batch, model, shares = padded_batch(), Fixed(dtype), []
    labels = batch["labels"]
    for seed in range(20):
        assert_step(Mixup(1.0, backend=any_backend), model, batch, formula, seed)
        if min(shares) < 0.5 < max(shares):
            return
    pytest.fail("all shares were on one side of a half")


def test_distillation(any_backend):
    def formula(x):
        q = (teacher.logits.detach().double() / 3).softmax(-1)
        divergence = (q * (q.log() - (x / 3).log_softmax(-1))).sum() / SIZE
        return 0.25 * 9 * divergence + 0.75 * shifted_loss(x, batch["labels"])

    batch, teacher = padded_batch(), Fixed(torch.bfloat16)
    assert_step(Distillation(teacher, 3.0, 0.25, backend=any_backend), Fixed(), batch, formula)


def test_dpo(any_backend):
    def preference(x):
        picked = x.double().log_softmax(-1)[:, :-1].gather(-1, torch.stack([chosen, rejected], -1)[:, 1:])
        return (picked[..., 0] * mask[:, 1:] - picked[..., 1]).sum(1)

    def formula(x):
        return -F.logsigmoid(0.3 * (preference(x) - preference(reference.logits.detach())) - 0.5).mean()

    reference, (chosen, rejected), mask = Fixed(), torch.randint(SIZE, (2, SIZE, SIZE)), torch.rand(SIZE, SIZE) < 0.7
    batch = {"chosen_input_ids": chosen, "chosen_attention_mask": mask, "rejected_input_ids": rejected}
    assert_step(DPO(0.3, reference, 0.5, backend=any_backend), Fixed(), batch, formula)
    assert reference.logits.grad is None


def test_the_z_loss_takes_the_last_dimension_without_a_warning():
    batch, logits = padded_batch(), torch.randn(SIZE, SIZE, SIZE)
    loss = ZLoss(1.0, ignore_padding=True).compute_loss(AlgorithmContext(), batch, {"logits": logits}, 0.0)
    assert loss.item() == pytest.approx(logits.double().logsumexp(-1)[batch["labels"] >= 0].square().mean().item())


def trained(recipe, data=None):
    torch.manual_seed(0)
    fit(model := TinyLM(), sgd(model), data or batches(3), recipe, max_steps=3)
    return model


def test_smoothing_discards_a_z_loss_before_it_and_names_the_order_that_works():
    with pytest.warns(UserWarning, match=r"discards z_loss.*order \['label_smoothing', 'z_loss'\]") as caught:
        stable = trained(["gradient_clip", ZLoss(0.5), "label_smoothing"])
    assert len(caught) == 1
    assert_same_weights(stable, trained(["gradient_clip", "label_smoothing"]), atol=0)


@pytest.mark.filterwarnings("error")
def test_the_order_that_works_keeps_both_terms():
    (batch,), model = batches(1), TinyLM()
    logits = model(**batch)["logits"].double()
    truth = shifted_loss(logits, batch["labels"], 0.1) + 0.5 * logits.logsumexp(-1).square().mean()
    assert fit(model, sgd(model), [batch], ["label_smoothing", ZLoss(0.5)], max_steps=1) == [
        pytest.approx(truth.item())
    ]


@pytest.mark.parametrize(("driver", "data"), [(Mixup(), None), (Distillation(TinyLM(1)), None), (DPO(), pairs(3))])
def test_a_driver_that_leaves_out_the_loss_hooks_says_so(driver, data):
    with pytest.warns(UserWarning, match=f"{driver.name} makes the whole loss.*z_loss and label_smoothing cannot"):
        model = trained([ZLoss(0.5), driver, "label_smoothing"], data)
    assert_same_weights(model, trained([driver], data), atol=0)


@pytest.mark.filterwarnings("error")
def test_mixup_that_is_switched_off_applies_the_loss_hooks():
    assert_same_weights(trained([Mixup(0.0), ZLoss(0.5)]), trained([ZLoss(0.5)]), atol=0)


def test_distillation_without_a_teacher_warns_and_trains_plainly():
    with pytest.warns(UserWarning, match="no teacher"):
        assert_same_weights(trained(["distillation"]), trained([]), atol=0)


def test_the_teacher_and_the_reference_may_come_from_the_context():
    ctx = AlgorithmContext(extra={"teacher": TinyLM(1), "reference_model": TinyLM(2)})
    (distillation := Distillation()).on_train_begin(ctx)
    (dpo := DPO()).on_train_begin(ctx)
    assert distillation.teacher is ctx.get("teacher") and dpo.reference_model is ctx.get("reference_model")
    assert not distillation.teacher.training and not any(p.requires_grad for p in distillation.teacher.parameters())


@pytest.mark.parametrize("algorithm", [LabelSmoothing(), Mixup()])
def test_a_batch_without_a_target_gives_0(algorithm):
    model, batch = Fixed(), padded_batch() | {"labels": torch.full((SIZE, SIZE), -100)}
    model.logits.data[0] = math.nan
    assert algorithm.train_step(AlgorithmContext(model), batch) == 0 and not model.logits.grad.any()


@pytest.mark.parametrize(
    ("algorithm", "change", "message"),
    [
        (LabelSmoothing(), {"labels": torch.zeros(SIZE, 2).long()}, r"labels must have shape \(6, 6\)"),
        (LabelSmoothing(), {"labels": torch.zeros(SIZE, SIZE)}, "token indices"),
        (Mixup(), {"labels": torch.full((SIZE, SIZE), 99)}, "99"),
        (DPO(), {}, "needs chosen_input_ids"),
        (DPO(), pairs(1)[0] | {"chosen_input_ids": torch.zeros(1, 8).long()}, "1 chosen and 2 rejected"),
        (DPO(), pairs(1)[0] | {"chosen_attention_mask": torch.ones(2, 1)}, "chosen_attention_mask must have"),
    ],
)
def test_a_bad_batch_is_refused_before_any_gradient(algorithm, change, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        algorithm.train_step(AlgorithmContext(model := Fixed()), padded_batch() | change)
    assert model.logits.grad is None


def test_a_model_of_another_kind_is_refused():
    ctx, labels = AlgorithmContext(nn.Linear(1, 1)), {"labels": torch.zeros(4).long()}
    with pytest.raises(ValueError, match=r"needs logits of shape \[batch, time, vocabulary\]"):
        LabelSmoothing().compute_loss(ctx, labels, {"logits": torch.zeros(4, 3)}, None)
    with pytest.raises(TypeError, match="label_smoothing needs logits"):
        LabelSmoothing().compute_loss(ctx, labels, {"logits": None}, None)
    with pytest.raises(TypeError, match="get_input_embeddings"):
        Mixup().train_step(ctx, padded_batch())

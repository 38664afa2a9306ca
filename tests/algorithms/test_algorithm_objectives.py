"""Label smoothing, mixup, distillation and DPO against float64, alone and with the terms of others."""

import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from algorithm_support import TinyLM, assert_same_weights, batches, joined, pairs, sgd
from torch import nn

import agron_kernels as ak
from agron_kernels.algorithms import (
    DPO,
    SAM,
    AlgorithmContext,
    Distillation,
    GradientAccumulation,
    LabelSmoothing,
    Mixup,
    ZLoss,
    compose_loss,
    fit,
)
from agron_kernels.algorithms._next_token import predicts_next_token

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
    mask[:, 0] = True
    batch = {"chosen_input_ids": chosen, "chosen_attention_mask": mask, "rejected_input_ids": rejected}
    assert_step(DPO(0.3, reference, 0.5, backend=any_backend), Fixed(), batch, formula)
    assert reference.logits.grad is None


def test_dpo_scores_no_token_from_the_padding_before_it():
    (batch,), ctx, dpo = pairs(1), AlgorithmContext(TinyLM()), DPO(reference_model=TinyLM(1))
    padded = {key: F.pad(value, (3, 0)) if "rejected" in key else value for key, value in batch.items()}
    assert dpo.train_step(ctx, padded).item() == pytest.approx(dpo.train_step(ctx, batch).item(), rel=1e-5)


def test_the_z_loss_takes_the_last_dimension_without_a_warning():
    batch, logits = padded_batch(), torch.randn(SIZE, SIZE, SIZE)
    loss = ZLoss(1.0, ignore_padding=True).compute_loss(AlgorithmContext(), batch, {"logits": logits}, 0.0)
    assert loss.item() == pytest.approx(logits.double().logsumexp(-1)[batch["labels"] >= 0].square().mean().item())


def z_term(logits):
    return 0.5 * logits.logsumexp(-1).square().mean()


class Routed(TinyLM):
    """Like a mixture of experts in Transformers, it adds a term to its loss if it has labels."""

    router_aux_loss_coef = 0.25

    def forward(self, *args, **kwargs):
        outputs, term = super().forward(*args, **kwargs), self.head.weight.square().mean()
        loss = None if outputs["loss"] is None else outputs["loss"] + self.router_aux_loss_coef * term
        return outputs | {"loss": loss, "aux_loss": term}


def plain_formula(model, batch):
    logits = model(batch["input_ids"])["logits"]
    return shifted_loss(logits, batch["labels"], 0.1) + z_term(logits)


def mixup_formula(model, batch):
    share, partners = torch.distributions.Beta(2.0, 2.0).sample().item(), torch.randperm(len(batch["labels"]))
    assert partners.tolist() != sorted(partners.tolist())
    own, labels = model.embed(batch["input_ids"]), batch["labels"]
    logits = model(inputs_embeds=share * own + (1 - share) * own[partners])["logits"]
    first, second = shifted_loss(logits, labels, 0.1), shifted_loss(logits, labels[partners], 0.1)
    return share * first + (1 - share) * second + z_term(logits)


def distillation_formula(model, batch):
    logits, taught = (own(batch["input_ids"])["logits"] for own in (model, TinyLM(1).double()))
    log_p, log_q = (logits / 2).log_softmax(-1), (taught / 2).log_softmax(-1)
    divergence = (log_q.exp() * (log_q - log_p)).sum() / len(logits)
    return 0.5 * 4 * divergence + 0.5 * shifted_loss(logits, batch["labels"], 0.1) + z_term(logits)


def dpo_formula(model, batch):
    likelihoods, z_terms = [], []
    for side in ("chosen", "rejected"):
        ids, mask = batch[f"{side}_input_ids"], batch[f"{side}_attention_mask"]
        z_terms.append(z_term(logits := model(ids)["logits"]))
        likelihoods.append(-(F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none") * mask[:, 1:]).sum(1))
    return -F.logsigmoid(0.1 * (likelihoods[0] - likelihoods[1])).mean() + sum(z_terms) / 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [TinyLM, Routed])
@pytest.mark.parametrize(
    ("recipe", "formula"),
    [
        (["label_smoothing"], plain_formula),
        (["label_smoothing", Mixup(0.0)], plain_formula),
        (["label_smoothing", GradientAccumulation(1)], plain_formula),
        (["label_smoothing", SAM(0.0)], plain_formula),
        (["label_smoothing", Mixup(2.0)], mixup_formula),
        (["label_smoothing", Distillation(TinyLM(1))], distillation_formula),
        ([DPO()], dpo_formula),
    ],
)
def test_every_term_is_applied_in_any_order(kind, recipe, formula):
    batch, truth = pairs(1)[0] if formula is dpo_formula else joined(batches(3)), kind().double()
    torch.manual_seed(0)
    expected = formula(truth, batch) + (0.25 * truth.head.weight.square().mean() if kind is Routed else 0)
    expected.backward()
    sgd(truth).step()
    for order in itertools.permutations([ZLoss(0.5), *recipe]):
        model = kind()
        torch.manual_seed(0)
        assert fit(model, sgd(model), [batch], order, max_steps=1) == [pytest.approx(expected.item(), rel=1e-5)]
        assert_same_weights(model.double(), truth)


def test_smoothing_keeps_an_earlier_term_when_the_hooks_are_called_by_hand():
    (batch,), model = batches(1), TinyLM()
    ctx, outputs = AlgorithmContext(extra={"loss_hooks": [ZLoss(0.5), LabelSmoothing()]}), model(**batch)
    loss = compose_loss(ctx, batch, outputs, outputs["loss"])
    assert loss.item() == pytest.approx(plain_formula(model.double(), batch).item())


def test_smoothing_shifts_the_labels_only_as_the_model_does():
    batch, model = padded_batch(), Fixed()

    def unshifted(x):
        return F.cross_entropy(x.mT, batch["labels"], label_smoothing=0.1)

    assert_step(LabelSmoothing(), model, batch | {"shift_labels": batch["labels"]}, unshifted)
    model.config = types.SimpleNamespace(is_encoder_decoder=True)
    assert_step(LabelSmoothing(), model, batch, unshifted)


class Unlabelled(TinyLM):
    def forward(self, input_ids):
        return super().forward(input_ids, input_ids)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (["distillation"], "no teacher"),
        (["label_smoothing", "dpo"], "no cross-entropy"),
        (["label_smoothing"], "needs labels"),
        (["label_smoothing", Distillation(TinyLM(1))], "needs labels"),
        (["mixup"], "needs input_ids and labels"),
    ],
)
def test_an_algorithm_that_cannot_be_applied_is_refused(recipe, message):
    with pytest.raises(ValueError, match=message):
        fit(model := Unlabelled(), sgd(model), [{"input_ids": batches(1)[0]["input_ids"]}], recipe, max_steps=1)
    assert_same_weights(model, TinyLM(), atol=0)


def test_a_routers_term_of_unknown_weight_is_refused(monkeypatch):
    Mixup().train_step(ctx := AlgorithmContext(Routed()), batches(1)[0])
    monkeypatch.delattr(Routed, "router_aux_loss_coef")
    with pytest.raises(ValueError, match="router_aux_loss_coef"):
        Mixup().train_step(ctx, batches(1)[0])


class Positioned(nn.Module):
    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None, position_ids: torch.Tensor):
        return {"logits": position_ids[..., None].expand(-1, -1, 6).cumsum(-1).float()}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda teacher: teacher, torch.jit.script], ids=["eager", "scripted"])
def test_the_teacher_reads_what_it_takes_from_the_batch(wrap):
    positions = (torch.arange(SIZE) % 3).expand(SIZE, SIZE)
    batch = {"input_ids": positions, "position_ids": positions, "of_the_student": 1}
    taught = (positions[..., None] * torch.arange(6.0)).double().log_softmax(-1)

    def formula(logits):
        return (taught.exp() * (taught - logits.log_softmax(-1))).sum() / SIZE

    assert_step(Distillation(wrap(Positioned()), temperature=1.0, alpha=1.0), Fixed(), batch, formula)


def test_mixup_passes_on_the_rest_of_the_batch():
    model, seen = Fixed(), []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.extend(kwargs if model.training else ()), with_kwargs=True
    )
    Mixup().train_step(AlgorithmContext(model), padded_batch() | {"position_ids": torch.arange(SIZE)})
    assert sorted(seen) == ["attention_mask", "inputs_embeds", "position_ids"]


def test_the_reference_of_dpo_runs_without_dropout():
    reference, batch, ctx = TinyLM(1), pairs(1)[0], AlgorithmContext(TinyLM())
    expected = DPO(reference_model=reference).train_step(ctx, batch)
    reference.head = nn.Sequential(nn.Dropout(), reference.head.eval())
    assert DPO(reference_model=reference).train_step(ctx, batch) == expected
    assert [module.training for module in reference.head] == [True, False]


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


class Unshifted(TinyLM):
    """Its data loader has shifted the labels."""

    criterion = staticmethod(F.cross_entropy)

    def forward(self, labels=None, **inputs):
        logits = super().forward(**inputs)["logits"]
        loss = None if labels is None else self.criterion(logits.flatten(0, 1), labels.flatten())
        return {"logits": logits, "loss": loss}


@pytest.mark.parametrize("criterion", [F.cross_entropy, ak.cross_entropy], ids=["torch's", "ours"])
def test_labels_that_the_models_own_loss_does_not_shift_stay_as_they_are(criterion):
    model, batch = Unshifted(), {key: rows[:1] for key, rows in batches(1)[0].items()}
    model.criterion, ctx, outputs = criterion, AlgorithmContext(model), model(**batch)
    plain, smooth = (
        F.cross_entropy(outputs["logits"].double().mT, batch["labels"], label_smoothing=s).item() for s in (0, 0.3)
    )
    assert LabelSmoothing(0.3).compute_loss(ctx, batch, outputs, outputs["loss"]).item() == pytest.approx(smooth)
    assert Mixup().train_step(ctx, batch).item() == pytest.approx(plain)  # One row is its own partner.
    assert Distillation(TinyLM(), alpha=0.25).train_step(ctx, batch).item() == pytest.approx(0.75 * plain, rel=1e-5)


@pytest.mark.parametrize("in_place", [False, True], ids=["an attribute", "a buffer"])
@pytest.mark.parametrize("algorithm", [LabelSmoothing(), Mixup(), GradientAccumulation(1, weight_by_tokens=True)])
def test_the_calls_that_examine_a_model_leave_its_state_and_the_random_numbers_alone(algorithm, in_place):
    class Carrying(TinyLM):
        def forward(self, **inputs):
            self.calls = self.calls.add_(1) if in_place else self.calls + 1
            self.draws = (*self.draws, torch.rand(()).item())
            outputs = super().forward(**inputs)
            return outputs | {"logits": outputs["logits"] * self.calls.item()}

    def run(algorithms):
        model = Carrying()
        (model.register_buffer if in_place else model.__setattr__)("calls", torch.zeros(()))
        model.draws = ()
        torch.manual_seed(0)
        fit(model, sgd(model), batches(2), algorithms, max_steps=2)
        return model

    model = run([algorithm])
    assert model.calls == len(model.draws) == 2
    assert isinstance(algorithm, Mixup) or model.draws == run([]).draws


def test_float_labels_are_counted_as_they_are():
    model, labels = nn.Linear(1, 1), torch.ones(2, 3)
    model.forward = lambda labels: {"loss": F.binary_cross_entropy_with_logits(model.bias.expand(2, 3), labels)}
    assert not predicts_next_token(model, {"labels": labels})


def test_an_unshifted_loss_with_a_further_term_is_seen_by_its_first_label():
    model = Unshifted()
    model.criterion = lambda logits, labels: ak.cross_entropy(logits, labels, z_weight=0.1)
    assert not predicts_next_token(model, batches(1)[0])


def test_a_shift_is_seen_in_a_loss_of_ours():
    model, (batch,) = Unshifted(), batches(1)
    model.criterion = lambda x, y: ak.cross_entropy(x.view(2, 8, -1)[:, :-1], y.view(2, 8)[:, 1:])
    outputs = model(**batch)
    truth = F.cross_entropy(outputs["logits"][:, :-1].double().mT, batch["labels"][:, 1:], label_smoothing=0.3)
    found = LabelSmoothing(0.3).compute_loss(AlgorithmContext(model), batch, outputs, outputs["loss"])
    assert found.item() == pytest.approx(truth.item())


def test_mixup_refuses_a_model_that_scales_only_the_embeddings_that_it_looks_up():
    class Scaling(TinyLM):
        def forward(self, input_ids=None, inputs_embeds=None, **inputs):
            return super().forward(inputs_embeds=inputs_embeds if input_ids is None else 2 * self.embed(input_ids))

    with pytest.raises(ValueError, match="logits differ under inputs_embeds"):
        Mixup().train_step(AlgorithmContext(model := Scaling()), batches(1)[0])
    assert model.training and model.head.weight.grad is None

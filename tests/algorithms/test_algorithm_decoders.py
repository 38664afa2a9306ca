"""The algorithms on Transformers models whose labels are not those of a plain causal model."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from agron_kernels import algorithms

transformers = pytest.importorskip("transformers")

SIZES = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}


def bart(cls):
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in SIZES.items()}
    config = transformers.BartConfig(vocab_size=20, d_model=8, dropout=0.0, init_std=0.5, **sizes)
    return getattr(transformers, cls)(config)


def batch():
    return dict(zip(("input_ids", "labels"), torch.randint(3, 20, (2, 3, 6)), strict=True))


def context(model):
    return algorithms.AlgorithmContext(model)


class ShiftingBart(transformers.BartForCausalLM):
    def forward(self, input_ids, labels):
        logits = super().forward(input_ids).logits
        return {"logits": logits, "loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


class DelegatingBart(transformers.BartForCausalLM):
    def forward(self, input_ids, labels):
        return super().forward(input_ids, labels=labels)


@pytest.mark.parametrize(
    ("cls", "shifts"), [(transformers.BartForCausalLM, False), (DelegatingBart, False), (ShiftingBart, True)]
)
def test_smoothing_takes_the_targets_of_a_loss_that_forward_writes_itself(cls, shifts):
    model, data = cls(bart("BartForCausalLM").config), batch()
    outputs = model(**data)
    logits, labels = outputs["logits"].double(), data["labels"]
    logits, labels = (logits[:, :-1], labels[:, 1:]) if shifts else (logits, labels)
    found = algorithms.LabelSmoothing(0.3).compute_loss(context(model), data, outputs, outputs["loss"])
    assert found.item() == pytest.approx(F.cross_entropy(logits.mT, labels, label_smoothing=0.3).item(), rel=1e-5)
    assert model.training


def test_a_loss_that_a_helper_makes_from_log_probabilities_is_seen_not_to_shift():
    sizes = {"hidden_size": 8, "decoder_ffn_dim": 8, "num_decoder_layers": 1, "num_decoder_attention_heads": 1}
    config = transformers.ProphetNetConfig(vocab_size=20, init_std=0.5, **sizes)
    model, data = transformers.ProphetNetForCausalLM(config).eval(), batch()
    outputs = model(**data)
    smooth, plain = (F.cross_entropy(outputs.logits.double().mT, data["labels"], label_smoothing=s) for s in (0.3, 0))
    found = algorithms.LabelSmoothing(0.3).compute_loss(context(model), data, outputs, outputs.loss)
    assert found.item() == pytest.approx((outputs.loss + smooth - plain).item(), rel=1e-5)


@pytest.mark.parametrize("cls", ["BartForCausalLM", "BartForConditionalGeneration"])
def test_a_model_that_equals_its_teacher_has_only_its_own_loss(cls):
    model, data = bart(cls), batch()
    found = algorithms.Distillation(copy.deepcopy(model), alpha=0.25).train_step(context(model), data)
    distillation = algorithms.Distillation(copy.deepcopy(model), alpha=1.0)
    assert found.item() == pytest.approx(0.75 * model(**data).loss.item(), rel=1e-5)
    assert abs(distillation.train_step(context(model), data).item()) < 1e-5


def test_what_a_model_shares_with_its_teacher_keeps_training():
    model, teacher = bart("BartForCausalLM"), bart("BartForCausalLM")
    shared = model.model.decoder.layers = teacher.model.decoder.layers
    before = copy.deepcopy(shared[0].fc1.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    algorithms.fit(model, optimizer, [batch()], [algorithms.Distillation(teacher)], max_steps=1)
    assert shared[0].training and not shared[0].fc1.weight.equal(before)
    assert not teacher.training and not teacher.lm_head.weight.requires_grad


def test_smoothing_keeps_a_further_term_that_is_nan():
    model, data = bart("BartForCausalLM"), batch()
    outputs = model(**data)
    assert algorithms.LabelSmoothing().compute_loss(context(model), data, outputs, outputs.loss + math.nan).isnan()


def test_mixup_takes_a_model_whose_pads_alone_differ_under_embeddings():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=20, **sizes)).eval()
    ids = torch.tensor([[5, 6, 7, 1, 1, 1]])
    data = {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": ids.masked_fill(ids == 1, -100)}
    assert algorithms.Mixup().train_step(context(model), data).item() == pytest.approx(model(**data).loss.item())

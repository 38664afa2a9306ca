"""The algorithms that make their own loss keep the terms of a real Transformers model."""

import pytest
import torch
from algorithms.algorithm_support import batches, pairs, sgd
from transformers_support import tiny

from agron_kernels.algorithms import DPO, Distillation, LabelSmoothing, Mixup, fit
from agron_kernels.integrations.transformers import patch_loss

each_algorithm = pytest.mark.parametrize(
    "make",
    [LabelSmoothing, Mixup, lambda: Distillation(tiny()), DPO],
    ids=["smoothing", "mixup", "distillation", "dpo"],
)


def first_loss(model, algorithm):
    data = pairs(1) if isinstance(algorithm, DPO) else batches(1)
    torch.manual_seed(0)
    return fit(model, sgd(model), data, [algorithm], max_steps=1)[0]


@each_algorithm
def test_the_routers_term_is_kept(make):
    terms, losses = [], []
    for weight in (0.0, 0.5):
        (model := tiny("mixtral")).router_aux_loss_coef = weight
        model.register_forward_hook(lambda _, __, outputs: terms.append(outputs.aux_loss.item()))
        losses.append(first_loss(model, make()))
    assert losses[1] - losses[0] == pytest.approx(0.5 * sum(terms) / len(terms), rel=1e-4)


@pytest.mark.parametrize("make", [LabelSmoothing, lambda: Distillation(tiny())], ids=["smoothing", "distillation"])
def test_the_z_term_of_patch_loss_is_kept(make):
    (batch,) = batches(1)
    term = patch_loss(tiny(), z_weight=0.1)(**batch).loss - tiny()(**batch).loss
    found = first_loss(patch_loss(tiny(), z_weight=0.1), make()) - first_loss(tiny(), make())
    assert found == pytest.approx(term.item(), rel=1e-4)


@pytest.mark.parametrize("kind", [Mixup, DPO])
def test_the_z_term_of_patch_loss_is_refused_where_the_model_makes_no_loss(kind):
    with pytest.raises((ValueError, RuntimeError), match="z_weight"):
        first_loss(patch_loss(tiny(), z_weight=0.1), kind())

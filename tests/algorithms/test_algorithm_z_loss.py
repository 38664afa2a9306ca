import math
from types import SimpleNamespace

import pytest
import torch

from agron_kernels.algorithms import AlgorithmContext, ZLoss

KEEP = [[True, True, False], [True, False, False]]


def z_term(algorithm, outputs, **batch):
    return algorithm.compute_loss(AlgorithmContext(), batch, outputs, torch.tensor(1.0)) - 1


@pytest.mark.parametrize("container", [dict, SimpleNamespace])
def test_it_adds_the_mean_over_all_positions(any_backend, container):
    logits = torch.randn(2, 3, 19, requires_grad=True)
    term = z_term(ZLoss(0.1, backend=any_backend), container(logits=logits), attention_mask=torch.tensor(KEEP))
    truth = 0.1 * logits.double().logsumexp(-1).square().mean().float()
    torch.testing.assert_close((term, torch.autograd.grad(term, logits)), (truth, torch.autograd.grad(truth, logits)))


@pytest.mark.parametrize(("key", "padding"), [("attention_mask", 0), ("labels", -100)])
def test_padding_can_be_ignored_whatever_it_holds(key, padding):
    keep = torch.tensor(KEEP)
    logits = torch.randn(2, 3, 19).masked_fill(~keep[..., None], math.nan)
    term = z_term(ZLoss(0.1, ignore_padding=True), {"logits": logits}, **{key: torch.where(keep, 1, padding)})
    torch.testing.assert_close(term, 0.1 * logits[keep].logsumexp(-1).square().mean())


def test_padding_that_cannot_be_located_is_an_error():
    with pytest.raises(ValueError, match=r"ignore_padding.*\(2, 3\)"):
        z_term(ZLoss(ignore_padding=True), {"logits": torch.zeros(2, 3, 4)}, attention_mask=torch.ones(2, 1, 3, 3))


def test_it_is_not_computed_in_16_bits():
    assert z_term(ZLoss(), {"logits": torch.tensor([[300.0, 0.0]]).half()}) == pytest.approx(9)  # 300 ** 2 overflows
    wide = torch.zeros(1, 50257, dtype=torch.bfloat16)
    assert z_term(ZLoss(1.0), {"logits": wide}) == pytest.approx(math.log(50257) ** 2, rel=1e-6)


def test_no_loss_stays_none():
    assert ZLoss().compute_loss(AlgorithmContext(), {}, {}, None) is None


def test_no_logits_is_an_error():
    with pytest.raises(TypeError, match="needs logits"):
        z_term(ZLoss(), {"logits": None})


def test_padding_can_be_read_from_the_labels_under_a_mask_of_ones():
    keep, outputs = torch.tensor(KEEP), {"logits": torch.randn(2, 3, 19)}
    batch = {"attention_mask": torch.ones(2, 3), "labels": torch.where(keep, 1, -100)}
    terms = 0.1 * outputs["logits"].double().logsumexp(-1).square()
    torch.testing.assert_close(
        z_term(ZLoss(0.1, ignore_padding="labels"), outputs, **batch), terms[keep].mean().float()
    )
    torch.testing.assert_close(z_term(ZLoss(0.1, ignore_padding=True), outputs, **batch), terms.mean().float())
    with pytest.raises(ValueError, match=r"needs labels of shape \(2, 3\)"):
        z_term(ZLoss(ignore_padding="labels"), outputs, attention_mask=keep)
    with pytest.raises(ValueError, match="ignore_padding"):
        ZLoss(ignore_padding="label")

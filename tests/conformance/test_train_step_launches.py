"""What a micro-batch costs beside the model and our own kernels."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from train_step_support import Dot

import agron_kernels as ak
from agron_kernels._backends import extension
from agron_kernels.accumulate._flat_buffer import FlatBuffer


class Launches(TorchDispatchMode):
    """Records the PyTorch ops that would each launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name.startswith(("_record_function", "_local_scalar"))):
            self.names.append(name)
        return op(*args, **(kwargs or {}))


def test_a_token_count_on_the_device_is_cast_once_for_all_parameters(monkeypatch):
    """Meta tensors stand for those of a GPU, and a list for the CUDA kernel."""
    weights = []
    monkeypatch.setattr(extension, "cuda_launcher", lambda device: (1, None))
    monkeypatch.setattr(FlatBuffer, "_add_natively", lambda self, slots, grads, weight: not weights.append(weight))
    if extension.module is None:
        pytest.skip(extension.problem)
    parameters = [nn.Parameter(torch.empty(3, device="meta")) for _ in range(5)]
    accumulator = ak.GradAccumulator(parameters, 2)
    accumulator.backward(sum(parameters).sum(), torch.ones((), dtype=torch.int64, device="meta"))
    assert len(weights) == 5 and weights[0].dtype is torch.float32
    assert all(weight is weights[0] for weight in weights)


@pytest.mark.parametrize(("loss_scale", "most"), [(None, 0), (8.0, 4)])
def test_a_micro_batch_adds_few_launches_to_the_models_own(loss_scale, most):
    """A loss scale adds the norm, its unscaling and its cast, and the bound on the sums of the window."""
    if extension.module is None:
        pytest.skip(extension.problem)
    with torch.device("cpu"):
        model = Dot()
        step = ak.TrainStep(model, ak.AdamW(model.parameters()), accumulate=3, loss_scale=loss_scale)
        step(1.0)
        with Launches() as ours:
            step(1.0)
        with Launches() as plain:
            model(1.0).backward()
    assert len(ours.names) - len(plain.names) <= most, ours.names

"""CUDA's rules for the operands of an op, enforced on every op that reaches the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import tags
from .tags import is_unplaced, on_gpu, state

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")  # a GPU tensor takes CPU indices
_MIXES_DEVICES = ("_foreach", "set_", "is_same", "new_")
_READS_ON_HOST = ("_local_scalar_dense", "nonzero", "equal")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class DeviceRules(TorchDispatchMode):
    """Refuses what CUDA refuses, notes host syncs, and puts the results of GPU operands on the GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if state.suspended:
            return op(*args, **kwargs)
        name, inputs = op.overloadpacket.__name__, _tensors((args, kwargs))
        has_gpu_input = any(map(on_gpu, inputs))
        runs_on_gpu = has_gpu_input if state.to_gpu is None else state.to_gpu
        with tags.changed(suspended=True):
            if has_gpu_input and state.to_gpu is None:
                _check_operands(name, args, kwargs, inputs)
            if runs_on_gpu and kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu' (pretend_cuda)")
            if op is torch.ops.aten.addmm.dtype_out and runs_on_gpu:
                result = _addmm_into_wider(*args, **kwargs)
            else:
                result = op(*args, **kwargs)
        _place_results(name, inputs, _tensors(result), runs_on_gpu)
        return result


def _check_operands(name: str, args: Sequence[Any], kwargs: dict[str, Any], inputs: list[Tensor]) -> None:
    if name in _READS_ON_HOST:
        tags.host_sync(name)
    if name == "copy_":
        non_blocking = len(args) > 2 and args[2]
        if on_gpu(args[0]) != on_gpu(args[1]) and not non_blocking:
            tags.host_sync("a blocking copy")
        return
    if (name in _INDEXING and on_gpu(args[0])) or name.startswith(_MIXES_DEVICES) or name.endswith("_like"):
        return
    written = kwargs.get("out", args[0] if name.endswith("_") and name != "fill_" else None)
    for tensor in inputs:
        counts_as_number = tensor.dim() == 0 and tensor is not written and name != "equal"
        if not (on_gpu(tensor) or is_unplaced(tensor) or tensor.is_meta or counts_as_number):
            raise RuntimeError(f"Expected all tensors to be on the same device in {name} (pretend_cuda)")


def _addmm_into_wider(
    bias: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, out: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`addmm` with `out_dtype`, which torch has only for CUDA."""
    assert a.dtype == b.dtype and bias.dtype == out.dtype == dtype
    return out.copy_(torch.addmm(bias, a.to(dtype), b.to(dtype), beta=beta, alpha=alpha))


def _place_results(name: str, inputs: list[Tensor], results: list[Tensor], runs_on_gpu: bool) -> None:
    in_backward = torch._C._current_graph_task_id() != -1
    if in_backward and state.to_gpu is None and all(map(is_unplaced, inputs)):
        for result in results:
            tags.mark_unplaced(result)
    if not runs_on_gpu:
        return
    for result in results:
        is_new = name == "lift_fresh" or not any(result is tensor for tensor in inputs)
        if is_new or is_unplaced(result):  # an op that writes in place leaves its operand where it is
            tags.put_on_gpu(result)

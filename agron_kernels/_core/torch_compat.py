"""Every private name of PyTorch that this package uses, each behind a function.

PyTorch may rename these in any release. tests/test_torch_compat.py has a canary test for each one, so that a rename
fails there first. Where a safe answer exists without the name, the function falls back to it and the ops keep working.
"""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(path: str) -> Any:
    """The attribute of `torch` at this dotted path, or None if this release does not have it."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


# Tracing and autograd

_count_dispatch_modes = _find("_C._len_torch_dispatch_stack")
_pre_dispatch_modes = _find("_ops.mode_stack_state_for_pre_dispatch")  # its item 0 is the mode of make_fx
_keeps_graph = _find("_C._autograd._get_current_graph_task_keep_graph")
_saved_tensor_hooks = _find("_C._autograd._top_saved_tensors_default_hooks")

RECOMPUTED_FUNCTION = "run_function"
"""The attribute under which the node of a reentrant checkpoint keeps what it calls in backward."""


def is_make_fx_tracing() -> bool:
    """Whether `make_fx` is recording operations. It would not see what a kernel writes through a raw pointer."""
    if _count_dispatch_modes and _pre_dispatch_modes and not (_count_dispatch_modes() or _pre_dispatch_modes().get(0)):
        return False
    # The public way is slower. Nothing can be tracing unless its module has been imported.
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return tracer is not None and tracer.get_proxy_mode() is not None


def never_compiled(function: _Function) -> _Function:
    """`torch.compiler.disable` as a decorator that imports the compiler only at the first call, as optimizers do."""
    return (_find("_disable_dynamo") or torch.compiler.disable)(function)


def may_have_saved_tensor_hooks() -> bool:
    """Whether saved-tensor hooks, such as activation checkpointing's, are active. True if that cannot be told."""
    return _saved_tensor_hooks is None or _saved_tensor_hooks(False) is not None


def may_run_backward_again() -> bool:
    """From inside a backward pass: whether it runs under `retain_graph=True`. True if that cannot be told."""
    return _keeps_graph is None or _keeps_graph()


def is_counting_flops() -> bool:
    """Whether a `FlopCounterMode` is active."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__module__ == "torch.utils.flop_counter" for mode in modes)


def after_this_backward(callback: Callable[[], None]) -> None:
    """From inside a backward hook, have `callback` called when the whole backward pass has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Tensors and devices

_raw_stream = _find("_C._cuda_getCurrentRawStream")

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
"""A context in which a subclass of Tensor acts as a plain tensor."""


def current_cuda_stream(device: torch.device) -> int:
    """The address of the device's current stream. The public way builds a Stream object, which takes microseconds."""
    return _raw_stream(device.index) if _raw_stream else torch.cuda.current_stream(device).cuda_stream


def stall_function(device_module: Any) -> Callable[[int], None] | None:
    """The function of `torch.cuda`, or a module like it, that keeps the current stream busy for so many cycles."""
    return getattr(device_module, "_sleep", None)


def version_of(tensor: Tensor) -> int:
    """A count that every write in place raises. Views share it."""
    return tensor._version


def local_shard(dtensor: Any) -> Tensor:
    """This rank's part of a DTensor. Unlike `to_local()`, it is the tensor itself and not a view in the graph."""
    return dtensor._local_tensor


def sparse_values(sparse: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor, outside autograd and whether or not it is coalesced."""
    return sparse._values()


def mark_size_dynamic(tensor: Tensor, dim: int) -> None:
    """Ask torch.compile for one graph that serves every size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


# Modules

WRAPPED_CHILD_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
"""The names under which torch.compile and checkpoint_wrapper keep the module that they wrap."""

# These return a module's own dictionaries, not copies, so they show later assignments too.
child_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
parameter_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")


def is_compiled(module: object) -> bool:
    """Whether this is the result of `torch.compile(module)`, or has had `module.compile()`."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's own buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> Collection[Any]:
    return module._forward_pre_hooks.values()


def forward_hooks(module: nn.Module) -> Collection[Any]:
    return module._forward_hooks.values()


CALL_OVERRIDE = "_compiled_call_impl"  # a module that has this attribute calls it in place of its hooks and `forward`


def hook_count(module: nn.Module) -> int:
    """How many forward and backward hooks are registered on this very module."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return sum(map(len, tables))


# Optimizers

_optimizer_module: Any = sys.modules.get("torch.optim.optimizer")


class HandlesGradScaler:
    """Mixed into an optimizer, this makes `GradScaler` set `grad_scale` and `found_inf` and leave the rest to it."""

    param_groups: list[dict[str, Any]]

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Lightning reads this flag too. Where it is set, Lightning refuses `gradient_clip_val`, even without a scaler,
        # and shows its hooks scaled gradients. So Lightning is told to unscale them first, as for a plain optimizer.
        # It cannot do that for float16 gradients.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(("lightning.", "lightning_fabric.")):
            return True
        return any(p.dtype is torch.float16 for group in self.param_groups for p in group["params"])


def may_have_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook, its own or a global one, runs before this optimizer's step. True if that cannot be told."""
    of_all = getattr(_optimizer_module, "_global_optimizer_pre_hooks", True)
    return bool(of_all or getattr(optimizer, "_optimizer_step_pre_hooks", True))


def silence_scheduler_order_warning(optimizer: torch.optim.Optimizer) -> None:
    """A learning-rate scheduler warns if it steps before its optimizer has. This tells it that the order is meant."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


# Distributed training

FSDP1_MARKS = ("_fsdp_flattened", "_is_flat_param")
SHARDED_TENSOR_MARK = "_local_shards"
DDP_OVER_TENSOR_PARALLEL_MARK = "_st_info"
"""These attributes are left on a shard that otherwise looks like a whole tensor."""


def group_of_constructing_zero_optimizer() -> Any:
    """The process group of the `ZeroRedundancyOptimizer` that is constructing the caller, or None.

    That class hands each rank's optimizer a share of the parameters and tells it nothing, so only the stack shows it.
    """
    api = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = None if api is None else sys._getframe(1)
    while api is not None and frame is not None:
        if frame.f_globals is vars(api) and isinstance(frame.f_locals.get("self"), api.ZeroRedundancyOptimizer):
            return frame.f_locals["self"].process_group
        frame = frame.f_back
    return None


def is_called_by_distributed_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` is on the stack. It asks for a state in order to load into it, too."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(name.startswith("torch.distributed.checkpoint.") for name in names)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise a `RuntimeError` unless the 0-d condition holds. On a GPU it is a device-side assert, with no host sync."""
    torch._assert_async(condition, message)  # type: ignore[attr-defined]


def process_group_named(name: str) -> Any:
    """The group whose `group_name` this is. An operator's schema can carry only the name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def is_composable_replica(module: nn.Module) -> bool:
    """Whether the composable `replicate()` was applied to this module."""
    api = sys.modules.get("torch.distributed._composable.replicate")
    return api is not None and isinstance(module, api.DDP)


def _fsdp_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


def fsdp_shards(gathered: Collection[Tensor]) -> dict[Tensor, Tensor]:
    """Maps each of these tensors that is a gathered copy, of any FSDP2 model in the process, to its shard."""
    if (api := sys.modules.get("torch.distributed.fsdp")) is None:
        return {}
    modules = list(sys.modules["torch.distributed._composable_state"]._module_state_mapping)
    states = dict.fromkeys(module._get_fsdp_state() for module in modules if isinstance(module, api.FSDPModule))
    parameters = (p for state in states for group in _fsdp_groups(state) for p in group.fsdp_params)
    return {p._unsharded_param: p.sharded_param for p in parameters if getattr(p, "_unsharded_param", None) in gathered}


def end_failed_fsdp_forward(sharded_modules: list[Any]) -> None:
    """Run the forward hooks that an error has kept these FSDP2 modules from running. Parents are listed first.

    Until then FSDP2 takes itself to be in mid-forward, where `reshard()` leaves the root's weights gathered.
    """
    states = [module._get_fsdp_state() for module in sharded_modules]
    if not any(state._training_state.name == "FORWARD" for state in states):
        return
    for state in reversed(states):
        for group in _fsdp_groups(state):
            group.wait_for_unshard()  # the next forward would otherwise use what a prefetch has gathered by now
        if state._training_state.name == "FORWARD":
            state._post_forward(None, (), None)


def has_communication_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


def is_joining(ddp: DistributedDataParallel) -> bool:
    """Whether `ddp.join()` has been set up, for ranks with uneven inputs."""
    return ddp._join_config.enable


def broadcast_buffers(ddp: DistributedDataParallel) -> None:
    """Send the first rank's buffers to all others, as DDP does before a forward pass."""
    ddp._sync_buffers()

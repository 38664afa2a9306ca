"""The frame that every fused optimizer shares. An optimizer adds only its `Rule` and its constructor."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.protocol import Adjustment, Scalar
from .._core import atomic, checks, dispatch, distributed, snapshot, torch_compat
from .._core.scalars import widen
from .._core.tensor_lists import gradients_of
from ..clip._gradients import Gradients, Norms, is_finite
from ..clip._guards import attach, require_attached
from ..ema import EMA
from ..ema._ema import require_beside_model
from . import _callers, _saving, _storage
from ._columns import Columns
from ._guarding import GuardOwner, plan_guard_loads, saved_guards
from ._handover import StepInput, handed_to
from ._hyperparameters import Reader, drop_step_options, refuse_differentiable
from ._parameters import Parameters
from ._rule import Rule
from ._skips import SkipWatch
from ._stabilisers import Guard, NoiseOwner, Stabilisers, noise_stream_of
from ._step import Setup, no_norms, take_step

Averages = EMA | Sequence[EMA] | None

# The first values of the attributes that a pickle may lack. They are not class attributes, because a wrapper such as
# Lightning's inherits from the optimizer's class, and forwards only what it does not find there.
_FIRST_VALUES: dict[str, Any] = {"_has_stepped": False, "_waiting": {}} | dict.fromkeys(
    ("clip", "skip", "grad_norms", "_gate", "_columns", "_filled_for", "_partition", "_loading", "_stream")
)


class FusedOptimizer(GuardOwner, torch.optim.Optimizer, NoiseOwner, torch_compat.HandlesGradScaler):
    """Unscaling, overflow check, spike guards, clip, noise, update and EMA in two passes, with no host sync.

    Declare an optimizer as `class Name(FusedOptimizer, rule=Rule(...))`.
    """

    _rule: ClassVar[Rule]
    _reader: ClassVar[Reader]
    _fixed = ("state_dtype", "generator", "backend")

    clip: Guard | None
    skip: Guard | None
    grad_norm: Tensor
    grad_norms: Tensor
    _gate: Tensor | None  # where a guard was consulted in the last step: finite unless that was skipped
    _columns: Columns | None  # of the last step
    _filled_for: tuple[list[int], snapshot.Snapshot] | None  # the groups' lists when `state` was last filled
    _has_stepped: bool  # since a group was last added
    _partition: Any
    _loading: object
    _itself: weakref.ref[FusedOptimizer]  # Through a wrapper, this still leads to the optimizer that steps.
    _watch: SkipWatch

    def __init_subclass__(cls, rule: Rule | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if rule is not None:
            cls._rule, cls._reader = rule, Reader(rule)

    def __init__(
        self, params: Iterable[Any], defaults: dict[str, Any],
        max_norm: Scalar | None, clip: Guard | None, skip: Guard | None, noise_std: Scalar, ema: Averages,
        state_dtype: str, generator: torch.Generator | None, backend: str | None, differentiable: bool = False,
    ) -> None:  # fmt: skip
        refuse_differentiable(differentiable)
        vars(self).update(_FIRST_VALUES, _itself=weakref.ref(self), _watch=SkipWatch(), clip=clip, skip=skip)
        self.max_norm, self.noise_std, self.ema = max_norm, noise_std, ema
        self._generator, self._backend = generator, backend
        self._partition = torch_compat.group_of_constructing_zero_optimizer()
        self._check_partition(stabilisers := Stabilisers.of(self))
        checks.instance("generator", generator, torch.Generator, optional=True)
        dispatch.requested(backend)
        # A distributed checkpoint must have every key of the live groups, and PyTorch's have no "state_dtype".
        super().__init__(params, defaults if state_dtype == "float32" else defaults | {"state_dtype": state_dtype})
        for average in stabilisers.ema:
            require_beside_model(average)
        attach(self, clip, skip)
        _saving.note_helpers(self.param_groups, noise_stream_of(self), saved_guards(self))
        record(self, no_norms(Parameters.of(self.param_groups)))

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is assigned to a wrapper which inherits from this class, as Lightning's does, is passed on."""
        if name in Stabilisers._fields and (stepping := self._guarded_optimizer()) is not self:
            setattr(stepping, name, value)
            return
        if name == "found_inf":  # `GradScaler.step` assigns this last, right before it calls `step`.
            self._unscale_if_observed()
        super().__setattr__(name, value)

    def _unscale_if_observed(self) -> None:
        if getattr(self, "grad_scale", None) is not None and _callers.is_observed(self, FusedOptimizer.step):
            unscale = 1 / widen(vars(self).pop("grad_scale").reshape(()))
            _callers.refuse_float16_gradients(parameters := Parameters.of(self.param_groups).tensors)
            Gradients(gradients_of(parameters), self._backend, write=True).adjust_(Adjustment(None, math.inf, unscale))
            self.grad_scale = None

    @property  # type: ignore[override]
    def state(self) -> Any:
        """Each parameter's state. It is whole before the first step too, but takes no memory until somebody looks.

        It must be whole, because a distributed checkpoint loads nothing into an empty state. It is allocated late,
        because libraries that shard a model replace the parameters of an optimizer that already exists.
        """
        state = vars(self).get("state")
        if state is None:
            raise AttributeError("state")  # A wrapper's `__getattr__` then asks the optimizer that it wraps.
        if not self._has_stepped:
            self._fill(state)
        return state

    @state.setter
    def state(self, state: Any) -> None:
        vars(self)["state"] = state

    @property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, for a non-finite gradient or a spike, as a 0-d boolean tensor."""
        return ~is_finite(self.grad_norm if self._gate is None else self._gate)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with hyperparameters of their own, as in `torch.optim.Optimizer`."""
        checks.instance("param_group", param_group, dict)
        self._reader.checked(self.defaults | param_group, self._options())
        members = param_group.get("params")
        if isinstance(members, Iterable) and not isinstance(members, Tensor | set):
            members = param_group["params"] = list(members)
        if isinstance(members, Tensor | list):
            given = checks.as_list("params", members)
            distributed.refuse_hidden_shards([p[1] if isinstance(p, tuple) else p for p in given])
        self._has_stepped = False
        super().add_param_group(param_group)
        if "state_dtype" in param_group:  # The extension knows the names by their identity.
            param_group["state_dtype"] = sys.intern(str(param_group["state_dtype"]))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the parameters that have a gradient.

        Args:
            closure: a function that computes the loss and its gradients. It is called first, and its result returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._fused_step()
        except BaseException:
            _callers.forget_scaler(self)
            raise
        return loss

    @torch_compat.never_compiled  # It is fused already, and a graph would not see what its kernels write.
    def _fused_step(self) -> None:
        _callers.refuse_settings_on_wrappers()
        given = handed = handed_to(self)
        grad_scale = None if handed else getattr(self, "grad_scale", None)
        if given is None:
            scale = 1.0 if grad_scale is None else 1 / widen(grad_scale.reshape(()))
            given = StepInput(None, scale, Stabilisers.of(self), noise_stream_of(self))
        require_attached(self, given.stabilisers.clip, given.stabilisers.skip)
        self._check_partition(given.stabilisers)

        groups, columns = self.param_groups, self._columns
        parameters = Parameters.of(groups, None if columns is None else columns.parameters)
        settings = self._reader.read(groups, parameters.group_of, self._options)
        shaping = self._reader.shaping(settings)
        if columns is None or columns.parameters is not parameters or columns.shaping != shaping:
            self._drop_unused_state(parameters)
            columns = self._columns = Columns(self._rule, parameters, shaping)
        found_inf = getattr(self, "found_inf", None)
        ranks = self._partition, getattr(self, "process_group", None)
        setup = Setup(self._rule, columns, groups, self.state, settings, self._backend, found_inf, *ranks)
        scaled = None if grad_scale is None else Gradients(gradients_of(parameters.tensors), self._backend, write=True)
        self._has_stepped, self._filled_for = True, None
        norms, gate = take_step(setup, given)
        record(self, norms, gate if given.stabilisers.is_guarded else None)
        if scaled is not None:  # `GradScaler.step` leaves `.grad` unscaled. That comes last, as it rounds float16.
            scaled.adjust_(Adjustment(None, math.inf, given.scale))
        if handed is None and gate is not None:
            self._watch.note(gate, norms.each, self._name_at)

    def state_dict(self) -> dict[str, Any]:
        """The state in PyTorch's layout, with a "version". The first group also holds the noise, `skip` and `clip`."""
        self._drop_unused_state(Parameters.of(self.param_groups))
        # This is the first post-hook, so that a user's own see the state as it is saved, and have the last word.
        with self.register_state_dict_post_hook(_finish_saving, prepend=True):
            return super().state_dict()

    def _saved_form(self, saved: dict[str, Any]) -> dict[str, Any]:
        """What `state_dict` returns for PyTorch's packed state. It must not change the live state's dictionaries."""
        guards = saved_guards(self)
        for groups in (self.param_groups, saved["param_groups"]):
            _saving.note_helpers(groups, self._stream, guards)
        states = {index: _saving.as_saved(state) for index, state in saved["state"].items()}
        return {"version": _saving.version_of(saved["param_groups"]), **saved, "state": states}

    def _loaded_group(self, group: dict[str, Any], is_ours: bool) -> dict[str, Any]:
        """Undoes what `_saved_form` does to a group. `is_ours` tells whether this package wrote the state."""
        return group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of PyTorch's class of the same name, or raise with nothing changed."""
        checks.instance("state_dict", state_dict, dict)
        # The conversion is the last pre-hook, so that a user's own hooks see the state as it was saved. If an interrupt
        # keeps the hook from being removed, it does nothing in a later call.
        token = self._loading = object()

        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
            if self._loading is not token:
                return None
            loader = _saving.Loader(self, self._rule, self._check_group, self._loaded_group)
            return loader.converted(saved, self._stream)

        with self.register_load_state_dict_pre_hook(convert):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        public = ("max_norm", "clip", "skip", "noise_std", "ema", "grad_norm", "grad_norms")
        own = (*public, "_gate", "_generator", "_backend", "_stream", "_waiting")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Takes a pickle, or what `load_state_dict` has converted."""
        stream, guards = _saving.take_helpers(state["param_groups"])
        guard_loads = plan_guard_loads(self, guards)
        state = {name: value for name, value in _FIRST_VALUES.items() if not hasattr(self, name)} | state
        if "grad_norms" in state and state["grad_norms"] is None:
            state["grad_norms"] = no_norms(Parameters.of(state["param_groups"])).each
        if not hasattr(self, "_itself"):
            drop_step_options(state["param_groups"])
            state |= {"_itself": weakref.ref(self), "_watch": SkipWatch()}
        assign = super().__setstate__

        def commit() -> None:
            assign(state if stream is None else state | {"_stream": stream})
            attach(self._guarded_optimizer(), self.clip, self.skip)
            for load in guard_loads:
                load()

        atomic.commit(commit)

    def _guarded_optimizer(self) -> Any:
        return (hasattr(self, "_itself") and self._itself()) or self

    def _options(self) -> dict[str, Any]:
        """What `ZeroRedundancyOptimizer` has passed to the constructor. It also writes all of that into each group."""
        if self._partition is None:
            return {}
        own = {name: getattr(self, name) for name in Stabilisers._fields}
        return own | {"generator": self._generator, "backend": self._backend}

    def _name_at(self, position: int) -> str:
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        parameters = Parameters.of(self.param_groups)
        return names[position] if len(names) == len(parameters.tensors) else parameters.label(position)

    def _check_group(self, group: Mapping[str, Any]) -> None:
        self._reader.checked(group, self._options())

    def _check_partition(self, stabilisers: Stabilisers) -> None:
        if self._partition is None:
            return
        if stabilisers.ema or not checks.is_zero(stabilisers.noise_std):
            raise ValueError(
                "under ZeroRedundancyOptimizer each rank steps only some parameters, so ema and noise_std cannot be "
                "part of the step; call EMA.update() and add_grad_noise_() yourself, or give them to TrainStep"
            )
        if stabilisers.is_guarded:
            raise ValueError(
                "under ZeroRedundancyOptimizer each rank steps only some parameters, so clip and skip cannot be part "
                "of the step; give them to TrainStep"
            )

    def _fill(self, state: dict[Tensor, Any]) -> None:
        lists = [group["params"] for group in self.param_groups]
        ids = list(map(id, lists))
        if self._filled_for is None or ids != self._filled_for[0] or not self._filled_for[1].holds():
            for group in self.param_groups:
                for p in group["params"]:
                    if _saving.needs_state(p) and not state.get(p):
                        state[p] = _storage.made_for(self._rule, group, p, {})
            self._filled_for = ids, snapshot.take(m if isinstance(m, list) else list(m) for m in lists)

    def _drop_unused_state(self, parameters: Parameters) -> None:
        """Free the state of parameters that were replaced before they took a step."""
        state, ids = vars(self).get("state", {}), set(map(id, parameters.tensors))
        for p in [p for p in state if isinstance(p, Tensor) and id(p) not in ids]:
            count = state[p].get("step", 0)
            if getattr(count, "is_meta", False) or count == 0:
                del state[p]


def _finish_saving(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """An interrupt can leave this hook registered, so it must be harmless the second time."""
    return saved if "version" in saved else optimizer._saved_form(saved)


def record(optimizer: FusedOptimizer, norms: Norms, gate: Tensor | None = None) -> None:
    """Note what a step has measured."""
    vars(optimizer._guarded_optimizer()).update(grad_norm=norms.total, grad_norms=norms.each, _gate=gate)

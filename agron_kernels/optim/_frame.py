"""The frame that every fused optimizer shares. An optimizer adds only its `Rule` and its constructor."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._backends.protocol import Scalar
from .._core import checks, dispatch, distributed, snapshot, torch_compat
from .._core.scalars import widen
from ..clip._gradients import is_finite
from ..clip._noise import NoiseStream
from ..ema import EMA
from ..ema._ema import require_beside_model
from . import _saving
from ._handover import StepInput, handed_to
from ._hyperparameters import Reader
from ._parameters import Parameters
from ._rule import Rule
from ._stabilisers import NoiseOwner, Stabilisers, noise_stream_of
from ._step import Setup, take_step, zero_norm
from ._storage import Float32Storage

# The first values of the attributes that a pickle may lack. They are not class attributes, because a wrapper such as
# Lightning's inherits from the optimizer's class, and forwards only what it does not find there.
_FIRST_VALUES = dict.fromkeys(("_last", "_filled_for", "_partition", "_loading", "_stream")) | {"_has_stepped": False}


class FusedOptimizer(torch.optim.Optimizer, NoiseOwner, torch_compat.HandlesGradScaler):
    """Unscaling, overflow check, clip, noise, update and EMA in two passes, with no host sync.

    Declare an optimizer as `class Name(FusedOptimizer, rule=Rule(...))`.
    """

    _rule: ClassVar[Rule]
    _reader: ClassVar[Reader]
    _storage: ClassVar[Float32Storage]

    _last: Parameters | None  # of the last step
    _filled_for: tuple[list[int], snapshot.Snapshot] | None  # the groups' lists when `state` was last filled
    _has_stepped: bool  # since a group was last added
    _partition: Any
    _loading: object

    def __init_subclass__(cls, rule: Rule | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if rule is not None:
            cls._rule, cls._reader, cls._storage = rule, Reader(rule), Float32Storage(rule.slots)

    def __init__(
        self,
        params: Iterable[Any],
        defaults: dict[str, Any],
        *,
        max_norm: Scalar | None,
        noise_std: Scalar,
        ema: EMA | None,
        generator: torch.Generator | None,
        backend: str | None,
    ) -> None:
        vars(self).update(_FIRST_VALUES)
        self.max_norm, self.noise_std, self.ema = max_norm, noise_std, ema
        self._generator, self._backend = generator, backend
        self._partition = torch_compat.group_of_constructing_zero_optimizer()
        self._check_partition(Stabilisers.of(self))
        checks.instance("generator", generator, torch.Generator, optional=True)
        dispatch.requested(backend)
        super().__init__(params, defaults)
        if ema is not None:
            require_beside_model(ema)
        noise_stream_of(self)
        _saving.note_stream(self.param_groups, self._stream)
        self.grad_norm = zero_norm(Parameters.of(self.param_groups))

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
        """Whether the last step was skipped for a non-finite gradient, as a 0-d boolean tensor."""
        return ~is_finite(self.grad_norm)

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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step on the parameters that have a gradient.

        Args:
            closure: a function that computes the loss and its gradients. It is called first, and its result returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        given = handed_to(self)
        if given is None:
            grad_scale = getattr(self, "grad_scale", None)
            scale = 1.0 if grad_scale is None else 1 / widen(grad_scale.reshape(()))
            given = StepInput(None, scale, Stabilisers.of(self), noise_stream_of(self))
        self._check_partition(given.stabilisers)

        parameters = Parameters.of(self.param_groups, self._last)
        if parameters is not self._last:
            self._drop_unused_state(parameters)
            self._last = parameters
        setup = Setup(
            rule=self._rule.name,
            storage=self._storage,
            parameters=parameters,
            state=self.state,
            settings=self._reader.read(self.param_groups, parameters.group_of, self._options()),
            backend=self._backend,
            found_inf=getattr(self, "found_inf", None),
            partition=self._partition,
        )
        self._has_stepped, self._filled_for = True, None
        self.grad_norm = take_step(setup, given)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The state in PyTorch's layout, with a "version", and with the noise stream in the first group."""
        self._drop_unused_state(Parameters.of(self.param_groups))
        _saving.note_stream(self.param_groups, self._stream)
        return {"version": _saving.VERSION, **super().state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class or of PyTorch's class of the same name, or raise with nothing changed."""
        checks.instance("state_dict", state_dict, dict)
        # The conversion is the last pre-hook, so that a user's own hooks see the state as it was saved. If an interrupt
        # keeps the hook from being removed, it does nothing in a later call.
        token = self._loading = object()

        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any] | None:
            if self._loading is not token:
                return None
            loader = _saving.Loader(type(self).__name__, self._storage, self._check_group)
            return loader.converted(saved, self.param_groups, self._stream)

        with self.register_load_state_dict_pre_hook(convert):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = ("max_norm", "noise_std", "ema", "grad_norm", "_generator", "_backend", "_stream")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Takes a pickle, or what `load_state_dict` has converted. One update of the attributes commits it all."""
        stream: NoiseStream | None = _saving.take_stream(state["param_groups"])
        missing = {name: value for name, value in _FIRST_VALUES.items() if not hasattr(self, name)}
        super().__setstate__(missing | (state if stream is None else state | {"_stream": stream}))

    def _options(self) -> dict[str, Any]:
        own = {"max_norm": self.max_norm, "noise_std": self.noise_std, "ema": self.ema}
        return own | {"generator": self._generator, "backend": self._backend}

    def _check_group(self, group: Mapping[str, Any]) -> None:
        self._reader.checked(group, self._options())

    def _check_partition(self, stabilisers: Stabilisers) -> None:
        if self._partition is not None and (stabilisers.ema is not None or not checks.is_zero(stabilisers.noise_std)):
            raise ValueError(
                "under ZeroRedundancyOptimizer each rank steps only some parameters, so ema and noise_std cannot be "
                "part of the step; call EMA.update() and add_grad_noise_() yourself, or give them to TrainStep"
            )

    def _fill(self, state: dict[Tensor, Any]) -> None:
        lists = [group["params"] for group in self.param_groups]
        ids = list(map(id, lists))
        if self._filled_for is None or ids != self._filled_for[0] or not self._filled_for[1].holds():
            for p in itertools.chain.from_iterable(lists):
                if _saving.needs_state(p) and not state.get(p):
                    state[p] = self._storage.made_for(p, {})
            self._filled_for = ids, snapshot.take(m if isinstance(m, list) else list(m) for m in lists)

    def _drop_unused_state(self, parameters: Parameters) -> None:
        """Free the state of parameters that were replaced before they took a step."""
        state, ids = vars(self).get("state", {}), set(map(id, parameters.tensors))
        for p in [p for p in state if isinstance(p, Tensor) and id(p) not in ids]:
            count = state[p].get("step", 0)
            if getattr(count, "is_meta", False) or count == 0:
                del state[p]

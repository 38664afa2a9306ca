"""What the frame has to know about an optimizer. Its arithmetic is in each back end's `rules` file, under its name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._backends.protocol import Adjustment, Column, Step
from .._core.checks import NON_NEGATIVE, Interval
from .._core.tensor_lists import Part, Plan
from ._parameters import Parameters

Group = Mapping[str, Any]


class Slot(NamedTuple):
    """One number of state for each weight, such as a moment. It starts at 0."""

    key: str  # in `optimizer.state[p]`
    non_negative: bool = False  # a mean square
    optional: bool = False  # a setting can call for it in mid-run


class Hyperparameter(NamedTuple):
    """One number that each parameter group sets."""

    name: str  # as the reference back end's rule takes it
    interval: Interval = NON_NEGATIVE
    pair: tuple[str, int] | None = None  # the group's key and the index, for one of two numbers such as `betas`
    may_be_tensor: bool = False

    @property
    def key(self) -> str:
        """Its key in a parameter group."""
        return self.name if self.pair is None else self.pair[0]


class Choice(NamedTuple):
    """A setting with a few values, of which kernels get the index. A group may leave it out."""

    name: str
    default: Any = False
    values: tuple[Any, ...] = (False, True)
    is_fixed: bool = False  # groups cannot change it


LR = Hyperparameter("lr", may_be_tensor=True)
BETAS = tuple(
    Hyperparameter(f"beta{i + 1}", Interval(0.0, 1.0, "[)"), ("betas", i), may_be_tensor=True) for i in (0, 1)
)
WEIGHT_DECAY = Hyperparameter("weight_decay", may_be_tensor=True)
MEAN, MEAN_SQUARE = Slot("exp_avg"), Slot("exp_avg_sq", non_negative=True)


class Preview:
    """For a rule that has to see a tensor's whole direction before it moves a weight. One is made for each step."""

    directions: Column | None = None  # the step's column of them, if it has one

    def __init__(self, parameters: Parameters, groups: Sequence[Group], grads: Column, replicas: Any) -> None:
        """Check and allocate all that `run` needs. `replicas` is that of the step's `Setup`."""
        self._parameters = parameters

    def run(self, plan: Plan, arguments: Mapping[Part, tuple[Adjustment, Step]]) -> Tensor | None:
        """Fill the directions, or return the step's `norms`. No weight and no state changes."""
        raise NotImplementedError


class Rule(NamedTuple):
    name: str
    slots: tuple[Slot, ...]
    settings: tuple[Hyperparameter | Choice, ...]  # in the order in which the tuned back ends take them
    # The slots of a parameter, given its group and the keys of the slots that it has so far. None stands for all.
    slots_for: Callable[[Group, Tensor, Collection[str]], tuple[Slot, ...]] | None = None
    shaping: str | None = None  # the setting that `slots_for` reads. It only matters whether that is 0
    preview: type[Preview] | None = None
    # A group, perhaps of another optimizer's checkpoint, may hold keys that change the formula. These are their
    # harmless values.
    switches: Mapping[str, Any] = {}
    # Raises for a group that the rule cannot follow. It sees each new group, and any in which a switch is not harmless.
    check_group: Callable[[Group], None] = lambda group: None
    own_keys: tuple[str, ...] = ()  # of groups. PyTorch's class lacks them, so loading its state leaves them alone

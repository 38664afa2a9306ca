"""The parameters of all of an optimizer's groups as one list, and their state as parallel lists."""

from __future__ import annotations

import itertools
import operator
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._backends import extension
from .._backends.protocol import Column
from .._core import distributed, modules

_MEMBERS = operator.itemgetter("params")


class Parameters:
    """A parameter's place in this list is its position, which also selects its noise.

    Attributes:
        tensors: the parameters.
        group_of: for each position, the number of its group as an int64.
        is_sharded: whether any is a DTensor.
    """

    def __init__(self, tensors: tuple[Tensor, ...], sizes: list[int]) -> None:
        self.tensors, self._sizes = tensors, sizes
        self._places = [(k, i) for k, size in enumerate(sizes) for i in range(size)]
        self.group_of = array("q", (k for k, _ in self._places)).tobytes()
        self.is_sharded = distributed.any_dtensor(tensors)
        self._has_repeats = len(set(map(id, tensors))) < len(tensors)  # The extension finds each state only once.

    @classmethod
    def of(cls, groups: Sequence[Mapping[str, Any]], last: Parameters | None = None) -> Parameters:
        """The parameters of these groups. It is `last` itself if that still lists them."""
        module = extension.module if type(groups) is list else None
        if last and module and module.same_members(groups, "params", last.tensors, last.group_of):
            return last
        members = list(map(_MEMBERS, groups))
        tensors, sizes = tuple(itertools.chain.from_iterable(members)), list(map(len, members))
        if last is not None and sizes == last._sizes and all(map(operator.is_, tensors, last.tensors)):
            return last
        return cls(tensors, sizes)

    def label(self, position: int) -> str:
        """How an error message names the parameter."""
        return "param_groups[{}]['params'][{}]".format(*self._places[position])

    def group(self, position: int) -> int:
        """The number of the parameter's group."""
        return self._places[position][0]

    def gather(self, state: Mapping[Tensor, Any], keys: tuple[tuple[str, ...], ...]) -> list[Column]:
        """For each tuple of keys, the first of those parts that each parameter's state has, or None.

        The result is never kept between steps: users replace state to offload it, and expect its memory to be freed.
        """
        if extension.module is not None and not self._has_repeats:
            try:
                return extension.module.gather_state(state, self.tensors, keys)
            except TypeError:  # some mapping is not a dict
                pass
        states: list[Any] = modules.look_up(self.tensors, state.keys(), state.values(), {})
        return [[next((own[key] for key in options if key in own), None) for own in states] for options in keys]

"""Makes Agron's trainer use the algorithms, optimizers, loss and gradient norm of this package."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..algorithms._protocol import BaseAlgorithm, DefaultStep
from ..algorithms._registry import CLASSES
from . import _agron_functions, _agron_optimizers

__all__ = ["patch", "unpatch"]

_HOST = "agron_nets"
# What is replaced besides the algorithms, by its module and its path in that.
_OTHERS: dict[tuple[str, str], Any] = {
    **{("optimizers", name): cls for name, cls in _agron_optimizers.CLASSES.items()},
    ("architectures.base", "causal_lm_loss"): _agron_functions.causal_lm_loss,
    ("architectures.base", "AgronPreTrainedModel._compute_loss"): _agron_functions.model_loss,
    ("training.engine", "AgronTrainer._grad_norm"): _agron_functions.trainer_grad_norm,
}


class _Change(NamedTuple):
    old: Any
    new: Any
    method: tuple[type, str] | None = None  # the class that holds it, and its name there


_changes: list[_Change] = []


def patch() -> None:
    """Put this package's kernels under Agron, in its registries and in all its modules.

    That replaces its sixteen algorithms, its Adam, AdamW, SGD, Lion, LAMB and Muon, its models' `causal_lm_loss` and
    its trainer's gradient norm. If any of them takes an argument that ours does not, or has another default, this
    raises RuntimeError and changes nothing.

    Call it before you build a trainer, and before you import those names from Agron. The trainer then also accepts
    instances from `agron_kernels.algorithms`. A second call does nothing.

    A saved state gains a "version", which Agron ignores. Saving and loading rescale Muon's momentum, so that run
    resumes up to rounding.

    Example:
        >>> from agron_kernels.integrations import agron
        >>> agron.patch()  # doctest: +SKIP
    """
    try:
        registry = importlib.import_module(f"{_HOST}.algorithms").ALGORITHMS
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] != _HOST:  # Agron is installed, but one of its imports is not
            raise
        raise ModuleNotFoundError(
            f"patch() needs Agron, but {_HOST} is not installed. It is not on PyPI: put a checkout of "
            "github.com/Njap-png/Agron on the path, or train without it through agron_kernels.algorithms.fit",
            name=_HOST,
        ) from None
    found = [_Change(entry["class"], CLASSES[name]) for name, entry in registry.items() if name in CLASSES]
    found += [_look_up(module, path, ours) for (module, path), ours in _OTHERS.items()]
    changes = [change for change in found if change.old is not change.new]
    for change in changes:
        _check_arguments(change.old, change.new)
    # Agron accepts only instances of its own base class, and takes any other train_step than that class's for an
    # override. Inheriting from it meets both rules, also for users' subclasses and for instances that already exist.
    BaseAlgorithm.__bases__ = (importlib.import_module(f"{_HOST}.algorithms.base").BaseAlgorithm, DefaultStep)
    _changes.extend(changes)
    _apply(changes)


def unpatch() -> None:
    """Undo `patch`. A trainer that was built in between keeps our algorithms and optimizer, and still runs.

    Example:
        >>> from agron_kernels.integrations import agron
        >>> agron.unpatch()  # does nothing if Agron is not patched
    """
    _apply([_Change(new, old, method) for old, new, method in _changes])
    _changes.clear()


def _look_up(module: str, path: str, ours: Any) -> _Change:
    class_name, _, name = path.rpartition(".")
    try:
        owner: Any = importlib.import_module(f"{_HOST}.{module}")
        owner = getattr(owner, class_name) if class_name else owner
        return _Change(getattr(owner, name), ours, (owner, name) if class_name else None)
    except (AttributeError, ModuleNotFoundError) as error:
        raise RuntimeError(f"patch() does not fit this release of Agron, which has no {module}.{path}") from error


def _check_arguments(theirs: Any, ours: Any) -> None:
    """Refuse to replace something unless every call of it means the same to ours."""
    wanted, offered = _arguments(theirs), _arguments(ours)
    if wanted != offered[: len(wanted)]:
        shown = ", ".join(map(str, wanted))
        raise RuntimeError(f"patch() does not fit this release of Agron, whose {theirs.__name__} takes ({shown})")


def _arguments(function: Any) -> list[inspect.Parameter]:
    found = inspect.signature(function).parameters.values()
    return [p.replace(annotation=p.empty) for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _apply(changes: Sequence[_Change]) -> None:
    successors = {id(change.old): change.new for change in changes if change.method is None}
    for namespace in _namespaces():
        namespace.update({key: successors[id(value)] for key, value in namespace.items() if id(value) in successors})
    for _, new, method in changes:
        if method is not None:
            setattr(*method, new)


def _namespaces() -> Iterator[dict[str, Any]]:
    """Agron's modules, each of which holds its own reference to what it has imported, and its registries' entries."""
    for name, module in list(sys.modules.items()):
        if module and name.split(".")[0] == _HOST:
            yield vars(module)
            for registry in ("ALGORITHMS", "OPTIMIZERS"):
                yield from vars(module).get(registry, {}).values()

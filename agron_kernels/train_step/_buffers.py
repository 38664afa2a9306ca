"""Keeps a bad micro-batch out of the model's buffers.

BatchNorm, quantisation observers and the like update their buffers in the forward pass, before anything can know that
the batch will be dropped. One NaN would stay in them, and in any average of them, for the rest of the run.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._backends.protocol import Blend
from .._core import distributed, memory, snapshot, tensor_lists, torch_compat
from ..clip._gradients import Gradients, borrowers

_BLEND = tensor_lists.Signature(("buffer {}", "the copy of buffer {}"), (True, False))

# A larger buffer is usually a frozen or quantised weight. Like a frozen parameter, which may be a codebook that keeps a
# running mean, it is copied only once a forward pass has written to it.
_MOST_FLOATS, _MOST_OTHERS = 1 << 24, 1 << 16

_INFINITE, _NAN = 1.0, 2.0  # the grades of a tensor that is not finite
_ABSENT = object()


class _Place(NamedTuple):
    table: dict[str, Any]  # a module's buffers or parameters
    key: str
    is_state: bool  # it is in the `state_dict`. Any other buffer counts as a cache

    @property
    def name(self) -> tuple[int, str]:
        return id(self.table), self.key

    @property
    def buffer(self) -> Any:
        return self.table[self.key] if self.key in self.table else _ABSENT  # noqa: SIM401 - TorchScript's have no get


class _Saved(NamedTuple):
    place: _Place
    buffer: Any
    address: int
    copy: Tensor


class BufferGuard:
    """Copies the buffers before a micro-batch, and puts them back if that was bad. On a GPU, the device decides.

    A micro-batch is bad if its loss is NaN, if it makes a buffer of the `state_dict` less finite than it was, or
    if it is dropped. Caches may depend on a module's plain attributes, and may be masks that hold infinities on
    purpose. So they go back only if one of them has got a NaN, or an infinity from a bad forward pass.
    """

    def __init__(self) -> None:
        self._searched: tuple[nn.Module, snapshot.Snapshot] | None = None
        self._modules: list[nn.Module] = []
        self._listed: snapshot.Snapshot | None = None
        self._places: list[_Place] = []
        self._saved: dict[tuple[int, str], _Saved] = {}
        self._uncopied: dict[tuple[int, str], tuple[Any, int | None]] = {}  # each with its version, if it is too large
        self._written: set[tuple[int, str]] = set()
        self._frozen: list[_Place] = []  # the frozen parameters that a forward pass has written to
        self._probe: _Probe | None = None  # during the first micro-batch of these modules
        self._hooks: list[RemovableHandle] = []

    @property
    def has_state(self) -> bool:
        """Whether there is anything that only goes back for a dropped micro-batch."""
        return any(place.is_state for place in self._places)

    @torch_compat.never_compiled
    def save(self, model: nn.Module) -> None:
        """Call this before the forward pass."""
        self._remove_hooks()
        if is_new := self._searched is None or self._searched[0] is not model or not self._searched[1].holds():
            self._modules, self._listed, self._frozen = list(model.modules()), None, []
            self._searched = model, snapshot.take(map(torch_compat.child_table, self._modules))
        if self._listed is None or not self._listed.holds():
            self._places = _places_in(self._modules) + self._frozen
            self._listed = snapshot.take(map(torch_compat.buffer_table, self._modules))
        spare, self._saved, self._uncopied = self._saved, {}, {}
        self._copy(self._places, spare)
        if is_new:
            self._probe = _Probe([p for p in self._places if p.name in self._uncopied] + _frozen_in(self._modules))
        if any(type(buffer) is nn.UninitializedBuffer for buffer, _ in self._uncopied.values()):
            lazy = [m for m in self._modules if any(map(nn.parameter.is_lazy, m.buffers(recurse=False)))]
            self._hooks = [module.register_forward_pre_hook(self._save_lazy) for module in lazy]

    @torch_compat.never_compiled
    def restore_if_bad(self, loss: Tensor | None = None, dropped: bool | Tensor = False) -> None:
        """Call this after the backward pass or an error, and again if the micro-batch is then dropped."""
        self._remove_hooks()
        if self._listed is not None and (self._places or not self._listed.holds()):
            self._restore(loss, dropped)
        if self._probe is not None:
            probe, self._probe = self._probe, None
            written, spoilt = probe.changed()
            self._written.update(place.name for place in written)
            self._frozen = [place for place in written if place.name not in self._uncopied]
            self._places += self._frozen
            self._uncopied |= {place.name: (place.buffer, None) for place in self._frozen}
            if spoilt:
                raise RuntimeError(
                    f"the first micro-batch has made {spoilt[0].key!r} non-finite. A frozen parameter or a very large "
                    "buffer has no copy until then; load the model's state again, and begin with another batch"
                )

    def _restore(self, loss: Tensor | None, dropped: bool | Tensor) -> None:
        pairs, reshaped = self._now()
        state, caches = ([pair for pair in pairs if pair[0].place.is_state is flag] for flag in (True, False))
        count = sum(_is_float(live) for _, live in state)
        floats = [pair for pair in state + caches if _is_float(pair[1])]
        grades = _grades([live for _, live in floats] + [saved.copy for saved, _ in floats])
        after, before = grades[: len(floats)], grades[len(floats) :]

        is_bad = (after[:count] > before[:count]).any()
        if loss is not None:
            is_nan = distributed.local(loss.detach()).reshape(()).isnan()
            is_bad = is_bad | is_nan.to(is_bad.device) if floats else is_nan
        if len(floats) > count:
            _put_back(caches, (after[count:] > before[count:].maximum(~is_bad * _INFINITE)).any())
        is_bad = is_bad | (dropped.to(is_bad.device) if floats and isinstance(dropped, Tensor) else dropped)
        _put_back(state, is_bad)
        if reshaped:
            self._undo_reshaping(reshaped, bool(is_bad))

    def _copy(self, places: Iterable[_Place], spare: dict[tuple[int, str], _Saved]) -> None:
        pairs = []
        for place in places:
            buffer, name = place.buffer, place.name
            if (live := _values(buffer)) is None:
                self._uncopied[name] = buffer, None
            elif live.numel() > (_MOST_FLOATS if _is_float(live) else _MOST_OTHERS) and name not in self._written:
                self._uncopied[name] = buffer, torch_compat.version_of(buffer)
            else:
                copy = spare[name].copy if name in spare and _alike(spare[name].copy, live) else torch.empty_like(live)
                self._saved[name] = _Saved(place, buffer, live.data_ptr(), copy)
                pairs.append((copy, live))
        for copies, sources in _by_kind(pairs):
            torch._foreach_copy_(copies, sources)

    @torch_compat.never_compiled
    def _save_lazy(self, module: nn.Module, _: Any) -> None:
        """A lazy layer's own hook has just given its buffers their first values."""
        self._copy([place for place in _places_in([module]) if place.name not in self._saved], {})

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _now(self) -> tuple[list[tuple[_Saved, Tensor]], list[_Place]]:
        """The saved buffers with their present values, and the places of those that have another shape or are new."""
        pairs, reshaped = [], []
        is_listed = self._listed and self._listed.holds()
        for place in self._places if is_listed else _places_in(self._modules) + self._frozen:
            buffer, name = place.buffer, place.name
            if (saved := self._saved.get(name)) is None:
                old, version = self._uncopied.get(name, (_ABSENT, None))
                if version is not None and (buffer is not old or torch_compat.version_of(buffer) != version):
                    self._written.add(name)
                if buffer is not old:
                    reshaped.append(place)
            elif (live := _values(buffer)) is not None and _alike(live, saved.copy):
                pairs.append((saved, live))
            else:
                reshaped.append(place)
        return pairs, reshaped

    def _undo_reshaping(self, places: Sequence[_Place], is_bad: bool) -> None:
        """Only the host can give a buffer its old shape, so this takes a sync. A module's buffers go back together."""
        floats = [(place, live) for place in places if (live := _values(place.buffer)) is not None and _is_float(live)]
        grades = zip(floats, _grades([live for _, live in floats]).tolist(), strict=True)
        spoilt = {id(p.table) for (p, _), grade in grades if grade == _NAN or (grade and is_bad and p.is_state)}
        for place in (place for place in places if id(place.table) in spoilt):
            if (saved := self._saved.get(place.name)) is not None:
                distributed.local(saved.buffer).data = saved.copy.clone()
                place.table[place.key] = saved.buffer
            elif place.name in self._uncopied:
                place.table[place.key] = self._uncopied[place.name][0]
            else:
                del place.table[place.key]


class _Probe:
    """Tells by their norms which tensors have changed, with one host sync. A write through `.data` has no version."""

    def __init__(self, places: Iterable[_Place]) -> None:
        self._places = {place.buffer: place for place in places if _floats_of(place.buffer) is not None}
        self._before: Any = self._norms()

    def changed(self) -> tuple[list[_Place], list[_Place]]:
        """The tensors that have changed, and those of them that are spoilt. A cache may hold infinities on purpose.

        A tensor that has left its place is not among them: FSDP2 may have freed a gathered weight.
        """
        if (after := self._norms()) is None:
            return [], []
        norms = zip(self._places.items(), *torch.stack([self._before.to(after), after]).tolist(), strict=True)
        found = [(place, old, new) for (tensor, place), old, new in norms if new != old and place.buffer is tensor]
        spoilt = [
            p for p, old, new in found if math.isfinite(old) and (math.isnan(new) or (p.is_state and math.isinf(new)))
        ]
        return [place for place, _, _ in found], spoilt

    def _norms(self) -> Tensor | None:
        gradients = Gradients(list(map(_floats_of, self._places)), None)
        return None if gradients.device is None else gradients.norms(1.0).each


def _floats_of(buffer: Any) -> Tensor | None:
    return values if (values := _values(buffer)) is not None and _is_float(values) else None


def _frozen_in(modules: Iterable[nn.Module]) -> list[_Place]:
    """Shards are left out, because a forward pass sees only their gathered copies."""
    tables = map(torch_compat.parameter_table, modules)
    return [
        _Place(table, key, True)
        for table in tables
        for key, p in table.items()
        if type(p) is nn.Parameter and not p.requires_grad
    ]


def _places_in(modules: Iterable[nn.Module]) -> list[_Place]:
    return [
        _Place(torch_compat.buffer_table(module), key, key not in torch_compat.non_persistent_buffers(module))
        for module in modules
        for key in torch_compat.buffer_table(module).keys()  # noqa: SIM118 - TorchScript's tables cannot be iterated
    ]


def _values(buffer: Any) -> Tensor | None:
    """A buffer's own memory, or None if no forward pass can have written to it in place.

    Like BatchNorm's kernel, a write through `.data` does not invalidate a graph that has saved the buffer.
    """
    t = buffer if type(buffer) is Tensor else distributed.local(buffer)
    if (
        type(t) not in (Tensor, nn.Parameter)
        or t.is_meta
        or t.layout is not torch.strided
        or t.is_quantized
        or t.is_nested
    ):
        return None
    is_freed = t.numel() > 0 and not t.untyped_storage().nbytes()
    return None if is_freed or t.is_inference() or memory.may_overlap_itself(t) else t.data


def _is_float(t: Tensor) -> bool:
    return t.dtype.itemsize > 1 and (t.dtype.is_floating_point or t.dtype.is_complex)


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype is b.dtype and a.device == b.device


def _by_kind(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    kinds: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for first, second in pairs:
        firsts, seconds = kinds[first.device, first.dtype]
        firsts.append(first)
        seconds.append(second)
    return kinds.values()


def _grades(tensors: list[Tensor]) -> Tensor:
    """0 for each finite tensor, `_INFINITE` for one with an infinity, and `_NAN` for one with a NaN."""
    if not tensors:
        return torch.zeros(0, device="cpu")
    largest = Gradients(tensors, None).norms(math.inf).each
    return largest.masked_fill(largest < math.inf, 0).nan_to_num(_NAN, _INFINITE)


def _put_back(pairs: Sequence[tuple[_Saved, Tensor]], wanted: Tensor) -> None:
    """Where the 0-d boolean is true. Floats take one blend, whose weights 0 and 1 are exact."""
    if not pairs or (wanted.is_cpu and not wanted):
        return
    lives, copies = [_unshared(saved, live) for saved, live in pairs], [saved.copy for saved, _ in pairs]
    floats: list[Any] = [live if _is_float(live) else None for live in lives]
    for i in borrowers(floats, tensor_lists.Scan([floats, copies], _BLEND).odd):  # A kernel refuses overlapping views.
        floats[i] = None
    tensor_lists.plan([floats, copies], _BLEND, None).update("blend_", Blend.LERP, wanted.float())
    for outs, olds in _by_kind((lives[i], copies[i]) for i, live in enumerate(floats) if live is None):
        old, new = (torch.cat([t.reshape(-1) for t in side]) for side in (olds, outs))
        parts = torch.where(wanted.to(old.device), old, new).split([t.numel() for t in outs])
        torch._foreach_copy_(outs, [part.view(t.shape) for part, t in zip(parts, outs, strict=True)])


def _unshared(saved: _Saved, live: Tensor) -> Tensor:
    """A buffer that the forward pass has assigned may be a view of the batch, so it gets memory of its own."""
    if live.data_ptr() == saved.address or distributed.is_dtensor(saved.buffer):
        return live
    (table, key, _), own = saved.place, live.clone()
    if table[key] is saved.buffer or isinstance(table[key], nn.Parameter):
        table[key].data = own
    else:
        table[key] = own
    return own

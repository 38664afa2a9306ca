"""Tensors with awkward strides, inside storage whose other bytes are watched."""

GUARD = 64
SIZES = [0, 1, 3, 4, 7, 8, 9, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097, 8193]
"""Below, at and above the vectors, steps and tiles of the kernels."""


class Guarded:
    """A copy of `values` with its dimensions stored in `order`, `step` elements apart, `offset` into the storage."""

    def __init__(self, values, order=None, step=1, padding=0, offset=0):
        strides, reach = [0] * values.ndim, step
        for dim in reversed(range(values.ndim) if order is None else order):
            strides[dim] = reach
            reach = reach * max(1, values.shape[dim]) + padding
        self._storage = values.new_full((GUARD + offset + reach + GUARD,), 123.0)
        self._view = values.shape, strides, GUARD + offset
        self.tensor = self._storage.as_strided(*self._view).copy_(values).detach()

    def assert_intact(self):
        outside = self._storage.clone()
        outside.as_strided(*self._view).fill_(123.0)
        assert bool((outside == 123.0).all()), "something was written outside the tensor"


LAYOUTS = {
    "contiguous": {},
    "offset": {"offset": 1},
    "transposed": {"order": (2, 0, 1)},
    "every other": {"step": 2},
    "padded": {"padding": 3},
}
"""Arguments of `Guarded` for three dimensions."""

"""The launch shapes of all kernels: how many threads a program has, and how much work it takes at a time.

These are plain data, the same on every GPU, and a user's call never tries others. An autotuner would run in-place
kernels more than once, and a shape decides the order of a sum, so results would not repeat bit for bit.
`make gpu-tune` times the alternatives on a GPU and prints the best, to be copied here.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass
class Shapes:
    """Every value is a power of two. A warp is 32 threads, and a tile is what a program holds in registers at once."""

    narrow_warps: int = 4
    narrow_tile: int = 2048  # elements, from several rows of logits
    wide_warps: int = 4
    wide_loads: int = 4  # how many 16-byte loads of a row each thread has in flight
    wide_programs: int = 512  # with fewer rows than this, rows are cut into segments to keep the GPU busy
    pair_loads: int = 2  # the same for each of two matrices
    finish_warps: int = 1
    finish_tile: int = 512  # the rows whose losses one program adds up

    chunk: int = 1 << 14  # the elements of a list that one program takes, unless the list is very long
    most_chunks: int = 1 << 14  # beyond this many full chunks, the chunks grow and their table does not
    norm_warps: int = 4
    norm_tile: int = 2048
    adjust_warps: int = 4
    adjust_tile: int = 2048
    blend_warps: int = 4
    blend_tile: int = 2048
    step_warps: int = 4
    step_tile: int = 1024


SHAPES = Shapes()
"""Launches read this on every call. Only the tuning tool and tests change it."""

"""What torch's CPU allocator hands out during a call."""

import itertools

from torch.profiler import ProfilerActivity, profile


def _changes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [event.nbytes() for event in events if event.name() == "[memory]"]


def allocations(call):
    """The size in bytes of each allocation."""
    return [size for size in _changes(call) if size > 0]


def largest_allocation(call):
    return max(allocations(call), default=0)


def peak_memory(call):
    return max(itertools.accumulate(_changes(call)), default=0)

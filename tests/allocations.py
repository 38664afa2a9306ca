"""What torch's CPU allocator hands out during a call."""

from torch.profiler import ProfilerActivity, profile


def allocations(call):
    """The size in bytes of each allocation."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return [event.nbytes() for event in events if event.name() == "[memory]" and event.nbytes() > 0]


def largest_allocation(call):
    return max(allocations(call), default=0)

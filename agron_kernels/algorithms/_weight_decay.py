"""A schedule for the optimizer's weight decay."""

from __future__ import annotations

from .._core import checks
from ._builtin import Builtin
from ._protocol import AlgorithmContext, Batch


class WeightDecaySchedule(Builtin):
    """Moves the weight decay along a line over the run. As in Agron, it sets every group, even one that had none.

        weight_decay = start + (end - start) * min(1, step / max(1, max_steps - 1))

    Args:
        start: the weight decay of the first step.
        end: that of the last step.
        backend: is checked and otherwise unused, because this algorithm runs no kernel.

    Example:
        >>> optimizer = torch.optim.AdamW([nn.Parameter(torch.ones(1))])
        >>> ctx = ak.algorithms.AlgorithmContext(optimizer=optimizer, step=5, max_steps=11)
        >>> _ = ak.algorithms.WeightDecaySchedule(end=0.5).on_step_begin(ctx, {})
        >>> optimizer.param_groups[0]["weight_decay"]
        0.25
    """

    name = "weight_decay_schedule"
    category = "regularisation"
    description = "Moves every group's weight decay from one value to another over the run."

    def __init__(self, start: float = 0.0, end: float = 0.1, *, backend: str | None = None) -> None:
        super().__init__(backend, start=start, end=end)
        self.start = checks.number("start", start, checks.NON_NEGATIVE)
        self.end = checks.number("end", end, checks.NON_NEGATIVE)

    def on_step_begin(self, ctx: AlgorithmContext, batch: Batch) -> Batch:
        """Set this step's weight decay, and return the batch as it is."""
        if ctx.optimizer is not None and ctx.max_steps > 0:
            groups = ctx.optimizer.param_groups
            if not any("weight_decay" in group for group in groups):
                raise ValueError(f"{type(ctx.optimizer).__name__} has no weight_decay for {self.name} to set")
            progress = min(1.0, ctx.step / max(1, ctx.max_steps - 1))
            for group in groups:
                group["weight_decay"] = (1 - progress) * self.start + progress * self.end
        return batch

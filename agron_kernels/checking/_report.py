"""What the checks of one block have found."""

from __future__ import annotations

from typing import NamedTuple

from ._call import LIMIT


class _Tally(NamedTuple):
    calls: int = 0
    worst: float = 0.0


class Report:
    """Printed, it has a line for each kernel that ran: its calls, its worst error and the limit."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, str], _Tally] = {}

    @property
    def calls(self) -> int:
        """How many calls were compared."""
        return sum(tally.calls for tally in self._tallies.values())

    def add(self, kernel: str, backend: str, error: float) -> None:
        calls, worst = self._tallies.get((kernel, backend), _Tally())
        self._tallies = self._tallies | {(kernel, backend): _Tally(calls + 1, max(worst, error))}

    def __repr__(self) -> str:
        if not self._tallies:
            return "No kernel ran, so nothing was checked. The reference back end is plain PyTorch, and runs none."
        lines = [f"{'kernel':<18} {'back end':<8} {'calls':>7} {'worst error':>12} {'limit':>6}"]
        for (kernel, backend), (calls, worst) in self._tallies.items():
            verdict = "  MISMATCH" if worst > LIMIT else ""
            lines.append(f"{kernel:<18} {backend:<8} {calls:>7} {worst:>12.1e} {LIMIT:>6.0e}{verdict}")
        return "\n".join(lines)

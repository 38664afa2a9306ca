"""The cases that `verify`, `bench` and the pytest-benchmark suite share."""

from .compiled import COMPILED, COMPILED_LIST
from .table import BENCHED_OPS, CHECKS, VERIFIED_OPS, Case, Kind, Row, gpu_rows, rows
from .work import Outputs, Run, Work

__all__ = [
    "BENCHED_OPS",
    "CHECKS",
    "COMPILED",
    "COMPILED_LIST",
    "VERIFIED_OPS",
    "Case",
    "Kind",
    "Outputs",
    "Row",
    "Run",
    "Work",
    "gpu_rows",
    "rows",
]

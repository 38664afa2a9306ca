"""The one table of cases behind `verify`, `bench` and the pytest-benchmark suites."""

from .table import BENCHED_OPS, CHECKS, VERIFIED_OPS, Case, Kind, Row, rows
from .work import COMPILED, COMPILED_LIST, Outputs, Run, Work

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
    "rows",
]

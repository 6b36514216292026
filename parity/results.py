"""A released import path."""

from parity.core.records import (
    CHECKS,
    FAILING,
    STATUSES,
    Check,
    CheckStatus,
    Divergence,
    HeatMap,
    Status,
    TensorResult,
    WeightPlacement,
)
from parity.core.results import SCHEMA, Result, Results, worst

__all__ = [
    "CHECKS",
    "FAILING",
    "SCHEMA",
    "STATUSES",
    "Check",
    "CheckStatus",
    "Divergence",
    "HeatMap",
    "Result",
    "Results",
    "Status",
    "TensorResult",
    "WeightPlacement",
    "worst",
]

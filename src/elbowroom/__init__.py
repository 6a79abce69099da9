"""Run a training step inside a byte budget, with the same gradients."""

from elbowroom import dtr
from elbowroom.budgets import Budget, budget
from elbowroom.core.errors import BudgetExceeded, CannotRecompute, Error, ThresholdWarning
from elbowroom.core.sizes import format_size, parse_size
from elbowroom.report.record import Report
from elbowroom.report.verdict import Verdict
from elbowroom.verification import verify

__version__ = "0.1.0"

__all__ = [
    "Budget",
    "BudgetExceeded",
    "CannotRecompute",
    "Error",
    "Report",
    "ThresholdWarning",
    "Verdict",
    "budget",
    "dtr",
    "format_size",
    "parse_size",
    "verify",
]

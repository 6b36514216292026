"""A released import path."""

from parity.core.errors import CaseError, Skip, UsageError

__all__ = ["CaseError", "Skip", "UsageError"]

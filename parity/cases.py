"""A released import path."""

from parity.core.cases import case

__all__ = ["case"]

"""A released import path."""

from parity.session.api import assert_parity, check

__all__ = ["assert_parity", "check"]

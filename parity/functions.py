"""A released import path, which the catalogue's cases use."""

from parity import frameworks as backends

__all__ = ["backends"]

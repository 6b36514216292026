"""Measures how far rounding alone moves each tensor, from runs of the reference only."""

"""Decides whether a difference is rounding. It knows NumPy, and nothing of any framework."""

"""Starts ranks, and calls a side that lives on them."""

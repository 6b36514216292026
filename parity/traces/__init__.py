"""Runs that we can't launch: recorded by a user's script, and judged elsewhere."""

"""`parity search`: Hypothesis looks for a failing configuration, and shrinks it."""

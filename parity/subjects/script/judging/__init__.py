"""From the recordings of both sides to a verdict."""

"""Starts a command under the probe, ends it, and says what became of it."""

"""Reads and rewrites the options that a command gives its launcher."""

"""Readers for the files that users hand in. Each failure is one line that names the file."""

"""Feeds the reference the candidate's data, where the sides rightly draw different rows."""

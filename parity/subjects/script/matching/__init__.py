"""Finds where the candidate's variables, rows and layer outputs lie in the reference's."""

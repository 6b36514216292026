"""Cases as pytest's tests. `pytest_parity` loads this when it meets a case file."""

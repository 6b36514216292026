"""`parity selftest`: plants known faults through the public API, and sees which are caught."""

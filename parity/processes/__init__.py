"""The processes in which frameworks, and users' code, run."""

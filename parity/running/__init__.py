"""Running one job inside a worker."""

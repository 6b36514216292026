"""All that is particular to torch."""

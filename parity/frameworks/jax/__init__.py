"""All that is particular to jax."""

"""The probe for scripts that train with optax. Each device of the process is a rank."""

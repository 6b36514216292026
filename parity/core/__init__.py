"""Plain data that every other layer shares. Nothing here imports a framework."""

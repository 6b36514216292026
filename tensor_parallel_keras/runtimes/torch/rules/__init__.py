"""How operations run on shards. Each module has `RULES`, by the name of the torch function."""

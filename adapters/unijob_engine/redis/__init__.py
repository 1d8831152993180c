"""Redis, for all four backends."""

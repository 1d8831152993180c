"""The two adapters that need no broker."""

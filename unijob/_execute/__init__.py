"""Running: from a delivered message to its outcome."""

"""Running only the last of a series of calls."""

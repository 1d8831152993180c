"""The settings in force, and the declared jobs."""

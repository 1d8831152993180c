"""Keeping and reading what became of a job or a flow."""

"""Encoding: what a job looks like on a broker."""

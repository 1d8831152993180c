"""Measuring: probes that run jobs on real workers, and the tables of their results."""

"""Chains and groups of jobs."""

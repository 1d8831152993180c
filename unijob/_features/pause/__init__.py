"""Pausing queues."""

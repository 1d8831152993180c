"""Dramatiq's key layout and message format, for the engine. Nothing here imports Dramatiq."""

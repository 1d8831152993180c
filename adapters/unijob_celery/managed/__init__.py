"""Celery's key layout, message format and worker, for the engine."""

"""unijob on Celery."""

"""unijob on Celery."""

from unijob_celery.adapter import CeleryAdapter

__all__ = ["CeleryAdapter"]

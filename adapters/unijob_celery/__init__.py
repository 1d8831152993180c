"""unijob on Celery."""

from unijob_celery.attached import CeleryAdapter

__all__ = ["CeleryAdapter"]

"""unijob on Celery."""

from unijob_celery.adapter import CeleryAdapter
from unijob_celery.bridging import bridge

__all__ = ["CeleryAdapter", "bridge"]

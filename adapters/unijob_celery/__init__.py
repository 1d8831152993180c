"""unijob on Celery."""

from typing import TYPE_CHECKING

from unijob_engine.lazily import attribute_of

if TYPE_CHECKING:
    from unijob_celery.adapter import CeleryAdapter
else:
    __getattr__ = attribute_of("unijob_celery.adapter", "CeleryAdapter")

__all__ = ["CeleryAdapter"]

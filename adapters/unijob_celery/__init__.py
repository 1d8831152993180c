"""unijob on Celery."""

from typing import TYPE_CHECKING

from unijob_brokers.lazily import attribute_of

if TYPE_CHECKING:
    from unijob_celery.attached import CeleryAdapter
else:
    __getattr__ = attribute_of("unijob_celery.attached", "CeleryAdapter")

__all__ = ["CeleryAdapter"]

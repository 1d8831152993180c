"""unijob on Dramatiq."""

from typing import TYPE_CHECKING

from unijob_brokers.lazily import attribute_of

if TYPE_CHECKING:
    from unijob_dramatiq.attached import DramatiqAdapter
else:
    __getattr__ = attribute_of("unijob_dramatiq.attached", "DramatiqAdapter")

__all__ = ["DramatiqAdapter"]

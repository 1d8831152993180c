"""unijob on Dramatiq."""

from typing import TYPE_CHECKING

from unijob_engine.lazily import attribute_of

if TYPE_CHECKING:
    from unijob_dramatiq.adapter import DramatiqAdapter
else:
    __getattr__ = attribute_of("unijob_dramatiq.adapter", "DramatiqAdapter")

__all__ = ["DramatiqAdapter"]

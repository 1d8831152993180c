"""unijob on Dramatiq. From a URL, only the worker's main process imports Dramatiq itself."""

from typing import TYPE_CHECKING

from unijob._lazy import from_modules

if TYPE_CHECKING:
    from unijob_dramatiq.adapter import DramatiqAdapter
    from unijob_dramatiq.bridging import bridge
else:
    __getattr__ = from_modules(__name__, DramatiqAdapter="adapter", bridge="bridging")

__all__ = ["DramatiqAdapter", "bridge"]

"""unijob on Dramatiq. From a URL, only the worker's main process imports Dramatiq itself."""

from typing import TYPE_CHECKING

from unijob._lazy import from_modules

if TYPE_CHECKING:
    from unijob_dramatiq.adapter import DramatiqAdapter
else:
    __getattr__ = from_modules(__name__, DramatiqAdapter="adapter")

__all__ = ["DramatiqAdapter"]

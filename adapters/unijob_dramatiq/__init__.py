"""unijob on Dramatiq."""

from unijob_dramatiq.adapter import DramatiqAdapter

__all__ = ["DramatiqAdapter"]

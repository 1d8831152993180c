"""unijob on Dramatiq."""

from unijob_dramatiq.attached import DramatiqAdapter

__all__ = ["DramatiqAdapter"]

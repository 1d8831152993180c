"""unijob on Huey."""

from unijob_huey.attached import HueyAdapter

__all__ = ["HueyAdapter"]

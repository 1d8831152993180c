"""unijob on Huey."""

from unijob_huey.adapter import HueyAdapter
from unijob_huey.leased import LeasedPriorityRedisHuey, LeasedRedisHuey, LeasedSqliteHuey

__all__ = ["HueyAdapter", "LeasedPriorityRedisHuey", "LeasedRedisHuey", "LeasedSqliteHuey"]

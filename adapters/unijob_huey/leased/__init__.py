"""Hueys that a host can opt into, which lose no task when a worker is killed.

Each keeps the stock class's keys or tables, so waiting tasks stay where they are. A task that is handed out is held
under a lease, which a thread of the worker renews, and a due task moves to the queue in one step.
"""

from unijob_huey.leased.on_redis import LeasedPriorityRedisHuey, LeasedRedisHuey
from unijob_huey.leased.on_sqlite import LeasedSqliteHuey

__all__ = ["LeasedPriorityRedisHuey", "LeasedRedisHuey", "LeasedSqliteHuey"]

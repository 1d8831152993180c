"""unijob on Huey. From a URL, only the worker's main process imports Huey itself."""

from typing import TYPE_CHECKING

from unijob._lazy import from_modules

if TYPE_CHECKING:
    from unijob_huey.adapter import HueyAdapter
    from unijob_huey.leased import LeasedPriorityRedisHuey, LeasedRedisHuey, LeasedSqliteHuey

__all__ = ["HueyAdapter", "LeasedPriorityRedisHuey", "LeasedRedisHuey", "LeasedSqliteHuey"]

if not TYPE_CHECKING:
    __getattr__ = from_modules(__name__, **dict.fromkeys(__all__, "leased") | {"HueyAdapter": "adapter"})

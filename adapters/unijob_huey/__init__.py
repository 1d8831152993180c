"""unijob on Huey. The names are imported when they are used, since a URL needs no Huey installed."""

from typing import TYPE_CHECKING

from unijob._lazy import from_modules

if TYPE_CHECKING:
    from unijob_huey.adapter import HueyAdapter
    from unijob_huey.bridging import bridge
    from unijob_huey.leased import LeasedPriorityRedisHuey, LeasedRedisHuey, LeasedSqliteHuey

__all__ = ["HueyAdapter", "LeasedPriorityRedisHuey", "LeasedRedisHuey", "LeasedSqliteHuey", "bridge"]

if not TYPE_CHECKING:
    __getattr__ = from_modules(
        __name__,
        HueyAdapter="adapter",
        LeasedPriorityRedisHuey="leased",
        LeasedRedisHuey="leased",
        LeasedSqliteHuey="leased",
        bridge="bridging",
    )

"""unijob on RQ. The names are imported when they are used, since a URL needs neither."""

from typing import TYPE_CHECKING

from unijob._lazy import from_modules

if TYPE_CHECKING:
    from unijob_rq.adapter import RQAdapter, run

__all__ = ["RQAdapter", "run"]

if not TYPE_CHECKING:
    __getattr__ = from_modules(__name__, RQAdapter="adapter", run="adapter")

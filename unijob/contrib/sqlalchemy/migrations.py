"""Keeping unijob's tables out of Alembic's migrations.

Autogenerate drops every table that the application's metadata lacks, and with it the jobs that it holds.
"""

import sys
from functools import cache
from typing import Any

_PREFIX = "unijob_"  # the outbox, and a store that is in the same database


def keep_our_tables() -> None:
    """Alembic is loaded before the `env.py` that imports the application. No other process pays for its import."""
    if "alembic" in sys.modules:
        _register()


@cache
def _register() -> None:
    from alembic import util
    from alembic.autogenerate import comparators

    # Before Alembic 1.18, comparators are called in the order of their registration, and so this one is last.
    priorities = getattr(util, "DispatchPriority", None)
    as_the_last = {"priority": priorities.LAST} if priorities else {}
    comparators.dispatch_for("schema", **as_the_last)(_remove_the_drops)


def _remove_the_drops(context: Any, upgrade: Any, schemas: object) -> None:
    """A table's indexes are dropped by an operation of their own."""
    from alembic.operations.ops import DropTableOp

    dropped = {each.table_name for each in upgrade.ops if isinstance(each, DropTableOp)}
    ours = {name for name in dropped if name.startswith(_PREFIX)}
    upgrade.ops[:] = [each for each in upgrade.ops if getattr(each, "table_name", None) not in ours]

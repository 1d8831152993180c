"""Keeping unijob's tables out of Alembic's migrations.

Autogenerate drops every table that the application's metadata lacks, and with it the jobs that it holds.
"""

import logging
import sys
from functools import cache
from typing import Any

_Table = tuple[str | None, str]
"""Its schema and its name."""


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

    dropped = {_table_of(each) for each in upgrade.ops if isinstance(each, DropTableOp)}
    ours = {(schema, name) for schema, name in dropped if _is_ours(schema, name, dropped)}
    if ours:
        upgrade.ops[:] = [each for each in upgrade.ops if _table_of(each) not in ours]
        # Alembic has logged them as removed, and only its own logger is sure to be shown.
        names = ", ".join(sorted(name for _, name in ours))
        logging.getLogger("alembic.autogenerate").info("These tables are unijob's, and are not dropped: %s", names)


def _table_of(operation: object) -> _Table:
    return getattr(operation, "schema", None), getattr(operation, "table_name", "")


def _is_ours(schema: str | None, name: str, beside: set[_Table]) -> bool:
    if name.startswith("unijob_"):  # the outbox, the store, and most of a queue on SQLite
        return True
    if schema == "unijob":  # a queue on PostgreSQL
        return True
    return name == "task" and (schema, "unijob_leases") in beside  # the ready jobs on SQLite

"""Limits, schedules and results, on one store for all backends. The public names are in `unijob`."""

from unijob._config import keeping
from unijob._run import chores
from unijob.store import keeper, lines, results

keeping.keeper = keeper
chores.handlers |= {lines.WAKE: lines.wake, results.RECORD: results.record_late}

"""Limits, schedules and results, on one store for all backends. The public names are in `unijob`."""

from unijob._config import middleware
from unijob._features import base, control_messages
from unijob._features.limits import waitlist
from unijob._features.results import records

middleware.keeper = base
control_messages.handlers |= {waitlist.WAKE: waitlist.wake, records.RECORD: records.record_late}

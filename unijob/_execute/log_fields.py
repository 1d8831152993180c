"""Showing the current job in log records."""

import logging

from unijob._hooks.context import current_values
from unijob._hooks.events import printable
from unijob._job.run import running


class LogFields(logging.Filter):
    """Gives each record `job_name`, `job_id`, `job_attempt` and `job_context`, which are "-" outside a job.

    handler.addFilter(unijob.LogFields())
    handler.setFormatter(logging.Formatter("%(job_name)s %(job_id)s %(job_context)s %(message)s"))

    Each carried value is there by itself too: `tenant` as `job_tenant`.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        values = current_values()
        fields: dict[str, object] = dict.fromkeys([*values, "name", "id", "attempt", "context"], "-")
        if run := running.get(None):
            carried = {name: printable(str(value)) for name, value in values.items() if value is not None}
            context = " ".join(f"{name}={value}" for name, value in carried.items())
            fields |= carried
            fields |= {"name": run.name, "id": run.id, "attempt": run.attempt, "context": context or "-"}
        vars(record).update({f"job_{name}": value for name, value in fields.items()})
        return True

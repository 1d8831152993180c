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
        run, values = running.get(None), current_values()
        carried = {name: printable(str(value)) for name, value in values.items() if value is not None}
        fields = {name: carried.get(name, "-") if run else "-" for name in values}
        fields |= {name: getattr(run, name, "-") for name in ("name", "id", "attempt")}
        fields["context"] = (run and " ".join(f"{name}={value}" for name, value in carried.items())) or "-"
        vars(record).update({f"job_{name}": value for name, value in fields.items()})
        return True

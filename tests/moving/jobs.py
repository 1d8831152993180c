"""A job that goes by the names of the hosts' own tasks."""

import unijob
from unijob_contract import jobs, journal  # noqa: F401

NATIVE_NAMES = ["hosts.celery_host.perform", "unijob._matrix.actions.perform", "perform.default.None"]


@unijob.job(aliases=NATIVE_NAMES, retry=unijob.Retry(on=OSError, attempts=2, wait=0))
def heir(action, mark, attempts=None):
    journal.write(mark, by="unijob")
    if action == "fail":
        raise OSError("on purpose")
    return "note"


@heir.on_failure
def failed(run, error):
    journal.write("on_failure")

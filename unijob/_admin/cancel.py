"""`unijob.cancel`."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from unijob._admin import failed
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.aenqueue import to_thread
from unijob._features.cancel.middleware import stop_cancelled_runs
from unijob._features.cancel.requests import Requests, names_of
from unijob._features.flows import cancelling
from unijob._features.results import records
from unijob._serialization.envelope import JOB_ID
from unijob.errors import BrokerError, InvalidArguments, MissingKey

log = logging.getLogger("unijob")


def cancel(id: str) -> None:
    """Cancel a job or a flow, whether it waits, runs or is parked.

        unijob.cancel(export.enqueue(report_id).id)

    From 2 s after this call it does not start, and a run gets `unijob.JobCancelled`. No worker has to be up.
    """
    cancel_all([id])


async def acancel(id: str) -> None:
    """`cancel`, without blocking the event loop."""
    await to_thread(partial(cancel, id))


def require_ids(ids: Sequence[str]) -> None:
    for id in ids:
        if not isinstance(id, str) or not JOB_ID.match(id):
            raise InvalidArguments("A job is cancelled by its id, as in sent.id: up to 64 letters, digits, _ and -.")


def cancel_all(ids: Sequence[str], pattern: str | None = None) -> None:
    """Cancel the jobs with these ids, and those that are enqueued so far and whose name matches `pattern`."""
    require_ids(ids)
    store = settings().require_store("Cancelling")
    requests = Requests.of(store)
    if ids:
        requests.add(list(ids))
    if pattern:
        requests.add([pattern, *_other_names(pattern)], is_glob=True)
    # The cancel stands from here on. The rest only makes it show sooner.
    maybe_parked, in_flows = list(ids), []
    for id in ids:
        with suppress(MissingKey):
            place = cancelling.find(store, id)
            if place:
                in_flows.append(place)
                plan, at = place
                if at == 0:  # the whole flow
                    maybe_parked += plan.parked_jobs()
            _note_in_its_result(requests, id)
    for adapter in dict.fromkeys([settings().adapter, *map(settings().named, settings().names)]):
        try:
            if ids:
                failed.cancel(adapter, maybe_parked, None)
            if pattern:
                failed.cancel(adapter, [], pattern)
        except BrokerError as error:
            log.warning("If the job is parked, it is dropped when the failed set is next read. %s", error)
    for plan, at in in_flows:
        try:
            cancelling.announce(plan, at)
        except (BrokerError, MissingKey) as error:
            log.warning("The flow %s hears of the cancel only when its jobs are due. %s", plan.id, error)
    stop_cancelled_runs()


def _other_names(pattern: str) -> set[str]:
    """During a deploy, a worker may know a job only by a name that the glob does not match."""
    others = set()
    for job in registry.jobs():
        names = names_of(job.name)
        unmatched = [name for name in names if not fnmatchcase(name, pattern)]
        if len(unmatched) < len(names):
            others.update(unmatched)
    return others


def _note_in_its_result(requests: Requests, id: str) -> None:
    record = records.read(requests.store, id)
    if not record or record.cancelled:
        return
    if record.state in ("succeeded", "discarded"):
        requests.met(id)
    else:
        records.amend(requests.store, id, ["waiting", "failed"], state="discarded", cancelled=True)

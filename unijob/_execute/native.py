"""A backend's own task messages, as the jobs of the same name."""

from collections.abc import Callable
from hashlib import sha256

from unijob._adapter.base import Adapter
from unijob._adapter.waiting import Native
from unijob._config import registry
from unijob._enqueue.prepared import prepare
from unijob._enqueue.refusal import check_capabilities
from unijob._execute.deadline import Watchdog
from unijob._execute.deliver import deliver
from unijob._execute.execute import execute, park_unreadable
from unijob._execute.inline import InlineAdapter
from unijob._job.outcome import Outcome
from unijob._job.run import Stopping, never
from unijob._serialization.envelope import ABSENT, DEFAULT_QUEUE, JOB_ID, Envelope
from unijob._serialization.parked import Failure
from unijob.errors import UnknownJob, UnsupportedOption

_IN_A_CHAIN = InlineAdapter("a native chain", "The backend runs the chain; make its steps one job with unijob.step.")


def convert(native: Native) -> Envelope:
    """Return the call as an envelope, with its id, due time and expiry, under the job's own options."""
    job = registry.find_job(native.name)
    if job is None:
        raise UnknownJob("no job has its name or alias")
    using = {"wait_until": native.due}
    if native.expires:
        using["expires"] = native.expires
    envelope = prepare(job, using, native.args, dict(native.kwargs), ABSENT).envelope()
    id = native.id if JOB_ID.match(native.id) else sha256(native.id.encode()).hexdigest()[:32]
    return envelope.replace(id=id).with_headers(native.headers)


def deliver_native(
    adapter: Adapter,
    native: Native,
    message: Callable[[], bytes],
    *,
    crashes: int = 0,
    redelivered: bool = False,
    hold: bool = False,
    stopping: Stopping = never,
    watchdog: Watchdog | None = None,
) -> object:
    """Deliver a task that a job has adopted. `message` gives what to park if it cannot become that job.

    One that has ties runs inline, and its value or its own error goes to the backend: only that can go on with a
    chain, and it would do so long before a retry.
    """
    if native.ties:
        return _IN_A_CHAIN.call(convert(native))
    try:
        envelope = convert(native)
    except Exception as error:  # a function for its queue may raise anything
        reason = f"the native task {native.name} cannot become a job: {Failure.of(error)}"
        return park_unreadable(adapter, message(), DEFAULT_QUEUE, reason, lambda: hold).result()
    try:
        envelope = check_capabilities(envelope, registry.options_of(envelope.job), adapter)
    except UnsupportedOption as error:
        refused = Outcome.of("parked", envelope, error.with_traceback(None))
        return execute(adapter, envelope.dumps(), "", lambda *job: refused, hold=lambda: hold, starts=False).result()
    return deliver(
        adapter,
        envelope.dumps(),
        envelope.queue,
        crashes=crashes,
        redelivered=redelivered,
        hold=hold,
        stopping=stopping,
        watchdog=watchdog,
    )

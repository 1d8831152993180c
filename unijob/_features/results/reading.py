"""`unijob.result`."""

import logging
import math
import time
from collections.abc import Iterator
from typing import Any, Self

from unijob._clock import Duration, duration
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.aenqueue import to_thread
from unijob._features.results import records
from unijob._features.results.records import State, StoredResult
from unijob._job.run import Report
from unijob._serialization.arguments import ArgumentCodec
from unijob._serialization.envelope import JOB_ID
from unijob._serialization.parked import Failure
from unijob.errors import InvalidArguments, SerializationError, StoreError
from unijob.store.memory import MemoryStore

log = logging.getLogger("unijob")

# All are in seconds.
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25
_WARN_AFTER = 10.0


class _Reading:
    def __init__(self, id: str) -> None:
        if not isinstance(id, str):
            raise InvalidArguments(f"A result is found by a job's id, as in sent.id, and not by a {type(id).__name__}.")
        self.id = id
        self._record: StoredResult | None = None
        self._outage: StoreError | None = None

    @property
    def state(self) -> State:
        """The state when this was read. An id that was never seen, or has expired, is "unknown"."""
        if not self._record:
            return "unknown"
        return "cancelled" if self._record.cancelled else self._record.state

    @property
    def progress(self) -> Report | None:
        """What the job has last reported, as `done`, `total` and `message`."""
        return self._record.progress if self._record else None

    @property
    def value(self) -> Any:
        """What the job returned, with its type; None unless it has succeeded."""
        if not self._record or self._record.value is None:
            return None
        if isinstance(self._record.value, Failure):
            raise SerializationError(f"The job succeeded, but its value was not kept. {self._record.value.message}")
        jobs = filter(None, map(registry.find, self._record.returned_by or [self._record.job]))
        # Where the job is not loaded, a codec without annotations still decodes plain values.
        first, *others = [job.codec for job in jobs] or [ArgumentCodec(self._record.job, lambda: None)]
        return first.decode_result(self._record.value, *others)

    @property
    def error(self) -> Failure | None:
        """The last failure, as `type`, `message` and `traceback`. After a success, only why no value was kept."""
        if not self._record:
            return None
        if self.state == "succeeded":
            return self._record.value if isinstance(self._record.value, Failure) else None
        return self._record.errors[-1] if self._record.errors else None

    def _read(self) -> Self:
        self._record = records.read(settings().require_store("A result"), self.id)
        return self

    def _is_final(self) -> bool:
        """Read it again, and return whether waiting longer would change nothing."""
        was_known = self._record is not None
        try:
            self._read()
        except StoreError as error:
            self._outage = error
            return self.state not in ("waiting", "running", "unknown")
        self._outage = None
        if self._record:
            return self.state not in ("waiting", "running")
        # A job that was sent while the store was down, or that is in the outbox, has no record until it starts.
        can_appear = JOB_ID.match(self.id) and not isinstance(settings().opened_store, MemoryStore)
        return was_known or not can_appear

    def _pauses(self, timeout: Duration | None) -> Iterator[float]:
        """Yield how long to sleep before each further reading. The timeout is checked, and runs, from this call."""
        seconds = math.inf if timeout is None else duration("timeout", timeout).total_seconds()
        began = time.monotonic()

        def pauses() -> Iterator[float]:
            pause, warned = _FIRST_PAUSE, False
            while True:
                waited = time.monotonic() - began
                if waited >= seconds:
                    break
                if waited > _WARN_AFTER and not warned and (self._outage or not self._record):
                    log.warning("The job %s is still %s.%s", self.id, self.state, self._why_unknown())
                    warned = True
                pause = min(pause * 1.5, _LONGEST_PAUSE)
                yield min(pause, seconds - waited)
            raise TimeoutError(f"The job {self.id} is still {self.state} after {seconds:g} s.{self._why_unknown()}")

        return pauses()

    def _why_unknown(self) -> str:
        if self._outage:
            return f" {self._outage}"
        if not self._record:
            return " It has not started, or it has no keep_result, or its result has expired."
        return ""

    def __repr__(self) -> str:
        return f"<unijob result {self.id}: {self.state}>"


class Result(_Reading):
    """What became of a flow, or of a job that has `keep_result`."""

    def wait(self, timeout: Duration | None = None) -> Self:
        """Read it again until the job has ended, and return it. Raises TimeoutError.

        It also waits while the store is down, and for a job that is "unknown" so far.
        """
        pauses = self._pauses(timeout)
        while not self._is_final():
            time.sleep(next(pauses))
        return self


class AsyncResult(_Reading):
    """A `Result` whose `wait` is awaited."""

    async def wait(self, timeout: Duration | None = None) -> Self:
        import asyncio

        pauses = self._pauses(timeout)
        while not await to_thread(self._is_final):
            await asyncio.sleep(next(pauses))
        return self


def result(id: str) -> Result:
    """Read a job's state, value and error from the store.

    total = unijob.result(add_up.enqueue(order_id).id).wait(10).value
    """
    return Result(id)._read()


async def aresult(id: str) -> AsyncResult:
    """`result`, without blocking the event loop."""
    return await to_thread(AsyncResult(id)._read)

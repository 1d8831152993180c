"""`unijob.result`."""

import math
import time
from collections.abc import Iterator
from typing import Any, Self

from unijob._clock import Duration, duration
from unijob._config import registry
from unijob._config.settings import settings
from unijob._enqueue.aenqueue import to_thread
from unijob._features.results import records
from unijob._features.results.records import Record, State
from unijob._job.run import Report
from unijob._serialization.arguments import ArgumentCodec
from unijob._serialization.parked import Failure
from unijob.errors import InvalidArguments, SerializationError


class _Reading:
    def __init__(self, id: str) -> None:
        if not isinstance(id, str):
            raise InvalidArguments(f"A result is found by a job's id, as in sent.id, and not by a {type(id).__name__}.")
        self.id = id
        self._record: Record | None = None

    @property
    def state(self) -> State:
        """As it was when this was read. An id that was never seen, or has expired, is "unknown"."""
        return "unknown" if not self._record else "cancelled" if self._record.cancelled else self._record.state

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
        first, *others = [job.codec for job in jobs] or [ArgumentCodec(self._record.job, lambda: None)]
        return first.decode_result(self._record.value, *others)

    @property
    def error(self) -> Failure | None:
        """The last failure, as `type`, `message` and `traceback`. After a success, only why no value was kept."""
        if not self._record or self.state == "succeeded":
            return self._record.value if self._record and isinstance(self._record.value, Failure) else None
        return self._record.errors[-1] if self._record.errors else None

    def _read(self) -> Self:
        self._record = records.read(settings().require_store("A result"), self.id)
        return self

    def _pauses(self, timeout: Duration | None) -> Iterator[float]:
        seconds = math.inf if timeout is None else duration("timeout", timeout).total_seconds()
        deadline, pause = time.monotonic() + seconds, 0.005
        while self.state in ("waiting", "running"):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"The job {self.id} is still {self.state} after {seconds:g} s.")
            yield min(pause := min(pause * 1.5, 0.25), left)

    def __repr__(self) -> str:
        return f"<unijob result {self.id}: {self.state}>"


class Result(_Reading):
    """What became of a flow, or of a job that has `keep_result`."""

    def wait(self, timeout: Duration | None = None) -> Self:
        """Read it again until it is neither waiting nor running, and return it. Raises TimeoutError."""
        for pause in self._read()._pauses(timeout):
            time.sleep(pause)
            self._read()
        return self


class AsyncResult(_Reading):
    """A `Result` whose `wait` is awaited."""

    async def wait(self, timeout: Duration | None = None) -> Self:
        import asyncio

        for pause in (await to_thread(self._read))._pauses(timeout):
            await asyncio.sleep(pause)
            await to_thread(self._read)
        return self


def result(id: str) -> Result:
    """Read a job's state, value and error from the store.

    total = unijob.result(add_up.enqueue(order_id).id).wait(10).value
    """
    return Result(id)._read()


async def aresult(id: str) -> AsyncResult:
    """`result`, without blocking the event loop."""
    return await to_thread(AsyncResult(id)._read)

"""What holds for every adapter that attaches to a host's own app."""

import inspect
import signal
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import Capabilities
from unijob._adapter.protocols import Verdict
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import UnreadableMessage

T = TypeVar("T")


class AttachedAdapter(Adapter):
    """It passes each call to the adapter that fits the host's settings, which may change after it is attached."""

    app: Any
    """The host's own object."""

    @property
    @abstractmethod
    def behind(self) -> Adapter: ...

    @property
    def batch_size(self) -> int:  # type: ignore[override]
        return self.behind.batch_size

    @property
    def in_caller(self) -> bool:  # type: ignore[override]
        return self.behind.in_caller

    @property
    def in_process(self) -> bool:  # type: ignore[override]
        return self.behind.in_process

    @property
    def store_scope(self) -> str:  # type: ignore[override]
        return self.behind.store_scope

    def __getattr__(self, name: str) -> Any:
        """It has the optional protocols that the one behind it has."""
        if name.startswith("_") or name == "behind":
            raise AttributeError(name)
        return getattr(self.behind, name)

    def capabilities(self, queue: str) -> Capabilities:
        return self.behind.capabilities(queue)

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        return self.behind.around_call(envelope, accept)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.behind.send(envelopes)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        self.behind.resend(envelopes, front=front)

    def park(self, parked: Parked) -> None:
        self.behind.park(parked)

    def store(self) -> str | Callable[[], object] | None:
        return self.behind.store()

    def store_key_prefix(self) -> str:
        return self.behind.store_key_prefix()

    def full_name(self) -> str:
        return f"{self.name} on {self.behind.full_name()}"

    def place(self) -> Hashable:
        return self.behind.place()

    def risks(self, queues: Sequence[str]) -> list[str]:
        return self.behind.risks(queues)


def with_message_headers(payload: str, headers: dict[str, Any]) -> str:
    """Give an envelope the host's headers of the message that holds it, unless it has its own.

    0.3.0 wrote them only there, and the job's later messages need them too.
    """
    if not headers:
        return payload
    try:
        envelope = Envelope.loads(payload)
    except UnreadableMessage:  # it is parked as it came
        return payload
    return payload if envelope.headers else envelope.with_headers(headers).dumps()


def dead_letters(count: int, where: str) -> Verdict | None:
    """A host's own failed tasks are in no count, since `unijob failed` and `migrate` cannot reach them."""
    if not count:
        return None
    note = f"{count:,} of the host's own tasks have failed, and lie in {where}. Send them again, or delete them."
    return Verdict(False, note)


@contextmanager
def surviving_sigterm(*, in_a_child: bool) -> Iterator[Callable[[], bool]]:
    """Let a job in a pool's child finish when every process gets SIGTERM.

    It gives a function that tells whether that signal has come.
    """
    # Only the main thread may set a handler, and a worker's main process needs its own.
    if not in_a_child or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    came: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, frame: came.append(number))
    try:
        yield lambda: bool(came)
    finally:
        signal.signal(signal.SIGTERM, previous)


def callers_name_for(app: object) -> str | None:
    """Find the variable that holds the host's app, in the module that is attaching to it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            return next((name for name, value in frame.f_globals.items() if value is app), None)
        frame = frame.f_back
    return None

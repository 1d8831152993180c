"""What holds for every adapter that attaches to a host's own app."""

import inspect
import logging
import signal
import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from unijob.adapter import Adapter, Capabilities, Choose, Counts, Envelope, Move, Parked, Verdict
from unijob.errors import BrokerError

log = logging.getLogger("unijob")

_MOVE_EVERY = 0.25


class AttachedAdapter(Adapter):
    """Passes each call to the adapter that fits the host's settings. Those may change after it is attached."""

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

    def has(self, method: str) -> bool:
        return self.behind.has(method)

    def capabilities(self, queue: str) -> Capabilities:
        return self.behind.capabilities(queue)

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.behind.send(envelopes)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        self.behind.resend(envelopes, front=front)

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        self.behind.find_parked(id, visit)

    def park(self, parked: Parked) -> None:
        self.behind.park(parked)

    def queues(self) -> list[str]:
        return self.behind.queues()

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        return self.behind.counts(queues)

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        self.behind.sweep_parked(visit)

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        self.behind.sweep_waiting(queues, choose, move)

    def verdict(self, queues: Sequence[str]) -> Verdict:
        return self.behind.verdict(queues)

    def store(self) -> str | Callable[[], object] | None:
        return self.behind.store()

    def place(self) -> Hashable:
        return self.behind.place()

    def risks(self, queues: Sequence[str]) -> list[str]:
        return self.behind.risks(queues)


def dead_letters(count: int, where: str) -> Verdict | None:
    """A host's own failed tasks are in no count, since `unijob failed` and `migrate` cannot reach them."""
    note = f"{count:,} of the host's own tasks have failed, and lie in {where}. Send them again, or delete them."
    return Verdict(False, note) if count else None


class DelayPoller:
    """A thread in the host's worker that moves due jobs to their queues, where unijob holds them."""

    def __init__(self, adapter: AttachedAdapter) -> None:
        self._stopped = threading.Event()
        if move := getattr(adapter.behind, "promote_due", None):
            threading.Thread(target=self._keep_moving, args=[move], name="unijob-mover", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_moving(self, move: Callable[[], None]) -> None:
        while not self._stopped.wait(_MOVE_EVERY):
            try:
                move()
            except Exception as error:
                log.warning("Moving due jobs failed: %s", error, exc_info=not isinstance(error, BrokerError))
                self._stopped.wait(2)


@contextmanager
def surviving_sigterm(*, in_a_child: bool) -> Iterator[Callable[[], bool]]:
    """Let a job in a pool's child finish when every process gets SIGTERM. Gives a test for whether one came."""
    came: list[int] = []
    if not in_a_child or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: came.append(number))
    try:
        yield lambda: bool(came)
    finally:
        signal.signal(signal.SIGTERM, previous)


def callers_name_for(app: object) -> str | None:
    """The variable that holds the host's app, in the module that is attaching to it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            return next((name for name, value in frame.f_globals.items() if value is app), None)
        frame = frame.f_back
    return None

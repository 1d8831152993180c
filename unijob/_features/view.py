"""What a process knows of the store, so that a job need not ask.

A thread reads each view once a second. A job waits for that thread only while the store is not known to be ill, so a
slow or frozen store slows only the jobs that use it.
"""

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, Self, TypeVar

from unijob._config.settings import settings
from unijob._features.base import waiting_for_the_store
from unijob._fork import PerProcess, between_forks
from unijob._job.outcome import Outcome
from unijob._middleware import Execution, Middleware, Role
from unijob._runtime import runtime
from unijob.errors import StoreError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

log = logging.getLogger("unijob")

# All are in seconds.
_READ_EVERY = 1.0
_STALE_AFTER = 1.5  # a cancel or a pause holds from 2 s after its call
_SLOW = 1.0
_FIRST_PATIENCE = 3.0  # the first reading also connects, and may make the store's tables
_OUTAGE_LASTS = 5.0  # longer than it takes the next reading to fail too


class View(ABC):
    subject = "state"
    """What it holds, in the plural, for the log."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.shared = not isinstance(store, MemoryStore)
        """Whether other processes write to the store too."""
        self.known = False
        """Whether it has ever been read. Until then, it says nothing."""
        self._trouble: str | None = None
        """What was wrong with the last reading: it failed, or was slow."""
        self._tried_at = -math.inf
        self._reader = PerProcess(_Reader)

    @classmethod
    def of(cls, store: Store) -> Self:
        latest = runtime[_Latest].views
        view: Self | None = latest.get(cls)
        if not view or view.store is not store:
            with _making.get():
                view = latest.get(cls)
                if not view or view.store is not store:
                    view = latest[cls] = cls(store)
        return view

    @classmethod
    def current(cls) -> Self | None:
        """This is None without a store, and then nobody can have written to one."""
        store = settings().store_if_any()
        return cls.of(store) if store else None

    @abstractmethod
    def _read(self) -> None:
        """Bring the view up to date, or raise `StoreError`."""

    def look(self) -> None:
        """See to it that the view is being read. While the store is ill, the last reading stands."""
        if not self.shared:
            self.fresh()
            return
        if time.monotonic() < self._tried_at + _STALE_AFTER:
            return
        # This process is new, or has stood still, or the store is taking its time.
        reader = self._reader.get()
        with reader.changed:
            self.start_reading()
            if not self._trouble:
                self._wait_for_a_reading(reader)

    def fresh(self) -> Self:
        """Read it now, in this thread. If the store is down, the last reading stands."""
        try:
            self._read_alone()
        except StoreError as error:  # also while nothing has made its tables
            log.debug("The store cannot be read. %s", error)
        return self

    def start_reading(self) -> None:
        """Start the thread that reads it, unless that runs. It ends when the process takes another store."""
        reader = self._reader.get()
        with reader.changed:
            if self.shared and not (reader.thread and reader.thread.is_alive()):
                name = f"unijob: Reading the {self.subject}"
                reader.thread = threading.Thread(target=self._keep_reading, args=[reader], name=name, daemon=True)
                reader.thread.start()

    def why_unknown(self) -> str | None:
        if self.known:
            return None
        return f"This worker starts no job until it has read the {self.subject}. {self._trouble or ''}".strip()

    def _wait_for_a_reading(self, reader: "_Reader") -> None:
        tried_at = self._tried_at
        patience = _SLOW if self.known else _FIRST_PATIENCE
        if time.monotonic() < tried_at + _STALE_AFTER:  # it came while this thread waited for the lock
            return
        if not reader.changed.wait_for(lambda: self._tried_at > tried_at or self._trouble, patience):
            self._note(f"The store has not answered within {patience:g} s.")
            reader.changed.notify_all()

    def _keep_reading(self, reader: "_Reader") -> None:
        pid = os.getpid()
        while os.getpid() == pid:  # under gevent this is a greenlet, which a forked child inherits
            began = time.monotonic()
            with between_forks():
                trouble = self._try_to_read()
            with reader.changed:
                self._tried_at = time.monotonic()
                self._note(trouble)
                reader.changed.notify_all()
            time.sleep(max(began + _READ_EVERY - time.monotonic(), 0.1))
            if runtime[_Latest].views.get(type(self)) is not self:
                return

    def _try_to_read(self) -> str | None:
        """Returns what was wrong. It also tells the store's other users when there is no point in waiting for it."""
        began = time.monotonic()
        try:
            if began < self.store.outage[0]:
                self.store.peek("format")
                self.store.outage = (-math.inf, "")
            self.store.vet()
            self._read_alone()
        except StoreError as error:
            if time.monotonic() - began > _SLOW:  # a quick refusal holds nobody up
                self.store.outage = (time.monotonic() + _OUTAGE_LASTS, str(error))
            return str(error)
        except Exception as error:  # the thread has to outlive a damaged record
            return f"{type(error).__name__}: {error}"
        took = time.monotonic() - began
        if took > _SLOW:
            return f"The store is slow: a reading took {took:.1f} s."
        return None

    def _read_alone(self) -> None:
        with self._reader.get().reading:
            self._read()
        self.known = True

    def _note(self, trouble: str | None) -> None:
        """Log when the store falls ill, and when it has recovered."""
        before, self._trouble = self._trouble, trouble
        if trouble and not before:
            going_on = f"This worker goes by the {self.subject} that it has last read. {trouble}"
            log.warning("%s", self.why_unknown() or going_on)
        elif before and not trouble:
            log.info("The store answers in time again, and this worker has read the %s.", self.subject)


V = TypeVar("V", bound=View)


class ViewMiddleware(Middleware, Generic[V]):
    """Decides by a view whether a job may start. Until that has been read, none may."""

    always = True
    checks_start = True
    view: type[V]

    def around_run(self, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        assert execution.store
        view = self.view.of(execution.store)
        view.look()
        reason = view.why_unknown()
        if reason and not execution.adapter.in_caller:  # an inline job is new, so nothing is stored about it
            return waiting_for_the_store(execution, StoreError(reason))
        return self.run(view, execution, proceed)

    def run(self, view: V, execution: Execution, proceed: Callable[[], Outcome]) -> Outcome:
        """This is `around_run`, with the view."""
        return proceed()

    def unpaused(self, queues: Sequence[str]) -> Sequence[str]:
        view = self.view.current()
        if not view:
            return queues
        view.look()
        return self.unpaused_in(view, queues) if view.known else ()

    def unpaused_in(self, view: V, queues: Sequence[str]) -> Sequence[str]:
        """This is `unpaused`, with a view that has been read."""
        return queues

    def why_not_ready(self) -> str | None:
        view = self.view.current()
        return view.why_unknown() if view else None

    def in_worker(self, role: Role) -> AbstractContextManager[object]:
        """A worker that forks for each job hands its view down, so that no job has to ask."""
        view = self.view.current()
        if view and role.adapter:
            view.start_reading()
        return nullcontext()


class _Reader:
    """What each process has for itself, since threads and locks do not outlive a fork."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self.reading = threading.Lock()
        self.changed = threading.Condition()


class _Latest:
    def __init__(self) -> None:
        self.views: dict[type, Any] = {}


_making = PerProcess(threading.Lock)

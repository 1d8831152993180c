"""What a process knows of the store, so that a job need not ask."""

import logging
import math
import threading
import time
from abc import ABC, abstractmethod
from typing import Any, Self

from unijob._config.settings import settings
from unijob._fork import PerProcess
from unijob._runtime import runtime
from unijob._threads import Periodic
from unijob.errors import ConfigurationError, StoreError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

log = logging.getLogger("unijob")

_LOOK_EVERY = 1.0


class View(ABC):
    def __init__(self, store: Store) -> None:
        self.store = store
        self._next_look = -math.inf
        self._lock = PerProcess(threading.Lock)
        self.shared = not isinstance(store, MemoryStore)
        """Whether other processes write to the store too."""

    @classmethod
    def of(cls, store: Store) -> Self:
        latest = runtime[_Latest].views
        view: Self | None = latest.get(cls)
        if not view or view.store is not store:
            view = latest[cls] = cls(store)
        return view

    @classmethod
    def current(cls) -> Self | None:
        """None without a store, and then nobody can have written to one."""
        try:
            store = settings().opened_store
        except ConfigurationError:
            return None
        return cls.of(store) if store else None

    @abstractmethod
    def _read(self) -> None: ...

    def look(self) -> None:
        """Ask the store, unless that was done within the last second. While it is down, the last view stays."""
        if time.monotonic() < self._next_look:
            return
        with self._lock.get():
            if (began := time.monotonic()) < self._next_look:
                return
            try:
                self._read()
                self._next_look = began + _LOOK_EVERY * self.shared
            except StoreError as error:  # also while nothing has made its tables
                log.debug("The store cannot be read. %s", error)
                self._next_look = began + max(_LOOK_EVERY, 10 * (time.monotonic() - began))

    def expire(self) -> None:
        self._next_look = -math.inf

    def fresh(self) -> Self:
        self.expire()
        self.look()
        return self

    def keep_looking(self) -> Periodic:
        """A worker that forks for each job hands its view down, so that no job has to ask."""
        return Periodic("Reading the store", self.look, _LOOK_EVERY / 4).start(at_once=True)


class _Latest:
    def __init__(self) -> None:
        self.views: dict[type, Any] = {}

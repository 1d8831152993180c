"""Doing an action once, however often its form is sent, and keeping what came of it.

An action runs in a thread, since retrying 100,000 jobs outlasts any proxy's patience. Its receipt is in the store,
where the other processes of a site see it, and also in memory, for a backend without a store and for an outage.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import msgspec
from flask import current_app

from unijob._config.settings import settings
from unijob._serialization.envelope import is_own_id
from unijob._threads import Periodic, in_the_background
from unijob._timings import timings
from unijob.errors import UnijobError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

log = logging.getLogger("unijob")

KEPT = 86_400.0
"""A receipt lasts so many seconds, and so a form is good for no longer."""

PATIENCE = 1.5
"""A request waits so many seconds for its action."""

_REPORT_EVERY = 1.0
_POLL = 0.02


class Receipt(msgspec.Struct, frozen=True):
    """What an action has done, or is doing. "warn" is for one that did less than was asked."""

    kind: Literal["good", "warn", "bad", "working"]
    text: str
    at: float = msgspec.field(default_factory=time.time)

    @staticmethod
    def of_failure(error: UnijobError) -> "Receipt":
        return Receipt("bad", f"That has failed. {error}")


class Receipts:
    """The receipts of one dashboard, by ticket."""

    def __init__(self) -> None:
        self._memory = MemoryStore()

    def once(self, ticket: str, act: Callable[[], Receipt], progress: Callable[[], str]) -> Receipt:
        """Start the action, unless one with that ticket has been started. Wait a moment, and return how it stands."""
        begun = Receipt("working", progress())
        if self._claim(ticket, begun):
            name = "unijob: An action of the dashboard"
            threading.Thread(target=self._run, args=(ticket, act, progress), name=name, daemon=True).start()
        give_up = time.monotonic() + PATIENCE
        while True:
            receipt = self.get(ticket) or begun
            if receipt.kind != "working" or time.monotonic() > give_up:
                return receipt
            time.sleep(_POLL)

    def get(self, ticket: str) -> Receipt | None:
        if not is_own_id(ticket):  # it comes from a link or a cookie
            return None
        stored = self._memory.read(_name(ticket))
        if not stored:
            with suppress(UnijobError):
                store = settings().opened_store
                stored = store.read(_name(ticket)) if store and store.exists() else None
        if not stored:
            return None
        receipt = msgspec.json.decode(stored, type=Receipt)
        if receipt.kind == "working" and time.time() > receipt.at + 2 * timings.lease:
            return Receipt("bad", f"This was cut off, as by a restart. {receipt.text}")
        return receipt

    def _claim(self, ticket: str, begun: Receipt) -> bool:
        def claim(old: bytes | None) -> tuple[bytes, float, bool]:
            return old or msgspec.json.encode(begun), KEPT, old is None

        if not self._memory.change(_name(ticket), claim):
            return False
        with suppress(UnijobError):
            store = settings().opened_store
            if store and not store.change(_name(ticket), claim):
                # Another process acts, so only the store will have its receipt.
                self._memory.change(_name(ticket), lambda old: (b"", 0, None))
                return False
        return True

    def _run(self, ticket: str, act: Callable[[], Receipt], progress: Callable[[], str]) -> None:
        def report() -> None:
            self._write(ticket, Receipt("working", progress()))

        with in_the_background():
            try:
                with Periodic("Reporting an action's progress", report, _REPORT_EVERY):
                    receipt = act()
            except UnijobError as error:
                receipt = Receipt.of_failure(error)
            except Exception as error:  # such as from a hook of the application's
                log.exception("An action of the dashboard has failed.")
                receipt = Receipt("bad", f"That has failed with {type(error).__name__}. The dashboard's log says more.")
            self._write(ticket, receipt)

    def _write(self, ticket: str, receipt: Receipt) -> None:
        def write(store: Store | None) -> None:
            if store:
                store.change(_name(ticket), lambda old: (msgspec.json.encode(receipt), KEPT, None))

        write(self._memory)
        with suppress(UnijobError):
            write(settings().opened_store)


def receipts() -> Receipts:
    found: Receipts = current_app.extensions["receipts"]
    return found


def _name(ticket: str) -> str:
    return f"action:{ticket}"

"""Telling a process that is alive, but cannot renew its leases, from one that has died.

On a stock worker, the thread that renews a lease shares the GIL with the job, and one long call into C stops it. So the
process also holds something that the operating system keeps for it until it dies: a connection, or a lock on a file.
That is looked at only once a lease has run out.
"""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

from unijob._fork import PerProcess
from unijob._timings import timings

log = logging.getLogger("unijob")

NAME_LENGTH = 12

_own_name = PerProcess(lambda: os.urandom(NAME_LENGTH // 2).hex())


class Presence:
    """This base class holds nothing, and vouches for nobody. No public method raises: without it, leases decide."""

    def __init__(self) -> None:
        self._signs = PerProcess(_Sign)

    def show(self) -> str:
        """Show that this process lives, and return its name. Call it with each renewal, since connections break."""
        name, sign = _own_name.get(), self._signs.get()
        with sign.lock:
            if time.monotonic() - sign.checked_at >= timings.grace:
                try:
                    if sign.held is None or not self._is_held(name):
                        sign.held = self._hold(name)
                except Exception as error:  # each driver has errors of its own
                    log.debug("Only its leases show that this process lives: %s", type(error).__name__)
                sign.checked_at = time.monotonic()
        return name

    def vouches_for(self, name: str, silent_for: float) -> bool:
        """Return whether that process lives, although its lease ran out so many seconds ago.

        A server keeps the connections of a machine that has vanished, so this is believed only for a while.
        """
        if silent_for >= timings.silence:
            return False
        try:
            return self._is_held(name)
        except Exception:
            return False

    def _hold(self, name: str) -> object:
        """Take what stands for the name, and return the object that has to be kept."""
        return None

    def _is_held(self, name: str) -> bool:
        return False


class _Sign:
    def __init__(self) -> None:
        self.held: object = None
        self.checked_at = -math.inf
        self.lock = threading.Lock()


class RollCall:
    """Remembers for how long each process has been silent, for a caller whose records do not say."""

    def __init__(self, presence: Presence) -> None:
        self._presence = presence
        self._silent_since: dict[str, float] = {}

    def absent(self, silent: Collection[str]) -> list[str]:
        """Take the tokens of all leases that have run out, and return those whose process is not known to live.

        A token starts with its process's name.
        """
        now = time.monotonic()
        self._silent_since = {token: self._silent_since.get(token, now) for token in silent}
        return [
            token
            for token, since in self._silent_since.items()
            if not self._presence.vouches_for(token[:NAME_LENGTH], now - since)
        ]


class RedisPresence(Presence):
    """A process subscribes to a channel with its name. Redis never closes such a connection for being idle."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        super().__init__()
        self._connect = connect

    def _hold(self, name: str) -> object:
        subscription = self._connect().pubsub()
        subscription.subscribe(self._channel(name))
        subscription.get_message(timeout=timings.renew)  # it raises if this user may have no channels
        return subscription

    def _is_held(self, name: str) -> bool:
        [(_, subscribers)] = self._connect().pubsub_numsub(self._channel(name))
        return bool(subscribers)

    def _channel(self, name: str) -> str:
        return f"unijob-store:present:{name}"


class FilePresence(Presence):
    """A process locks one byte of an empty file beside the database. A forked child inherits no such lock."""

    def __init__(self, database: Path) -> None:
        super().__init__()
        self._path = f"{database.absolute()}-presence"

    def _hold(self, name: str) -> object:
        if sys.platform == "win32":
            return None
        import fcntl

        fcntl.lockf(_opened(self._path), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(name, 16))
        return True

    def _is_held(self, name: str) -> bool:
        if name == _own_name.get():  # its own lock would not stand in its way, and testing it would release it
            return True
        if sys.platform == "win32":
            return False
        import fcntl

        file = _opened(self._path)
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, int(name, 16))
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(file, fcntl.LOCK_UN, 1, int(name, 16))
        return False


@cache
def _opened(path: str) -> int:
    """The file is never closed, since that would release all of this process's locks on it."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


class SqlPresence(Presence):
    """A process takes an advisory lock on PostgreSQL or MySQL, on a connection of its own."""

    def __init__(self, dialect: str, run: Callable[[Callable[[Any], Any]], Any]) -> None:
        """`run` calls a function with a SQLAlchemy connection."""
        super().__init__()
        self._dialect, self._run = dialect, run

    def _hold(self, name: str) -> object:
        def hold(db: Any) -> object:
            if self._dialect == "postgresql" and not _is_behind_a_pooler(db):
                statement = f"select pg_try_advisory_lock({int(name, 16)})"
            elif self._dialect in ("mysql", "mariadb"):
                statement = f"select get_lock('unijob-{int(name, 16)}', 0)"
            else:
                return None
            own = db.engine.connect()
            own.detach()
            own.exec_driver_sql(statement)
            return own

        return self._run(hold)

    def _is_held(self, name: str) -> bool:
        if self._dialect == "postgresql":
            high, low = divmod(int(name, 16), 2**32)
            query = f"select 1 from pg_locks where locktype = 'advisory' and classid = {high} and objid = {low}"
        else:
            query = f"select is_used_lock('unijob-{int(name, 16)}')"
        return bool(self._run(lambda db: db.exec_driver_sql(query).scalar()))


def _is_behind_a_pooler(db: Any) -> bool:
    """PgBouncer would keep the lock after the process has died. It tells its clients a process id of its own."""
    told = db.connection.driver_connection.info.backend_pid
    return bool(db.exec_driver_sql("select pg_backend_pid()").scalar() != told)

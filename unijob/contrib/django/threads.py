"""Django keeps its connections by thread. This knows which thread has which, and gives unijob's threads their own."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections
from django.db.backends.signals import connection_created

from unijob._runtime import runtime
from unijob._threads import Scopes


class _Connections:
    def __init__(self) -> None:
        self.by_thread: weakref.WeakKeyDictionary[threading.Thread, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def install() -> None:
    runtime[Scopes].of_background_threads["django"] = _outside_the_pools
    watch_connections()
    for connection in connections.all(initialized_only=True):
        note_connection(connection)


def watch_connections() -> None:
    connection_created.connect(note_connection)


def note_connection(connection: Any, **details: Any) -> None:
    runtime[_Connections].by_thread.setdefault(threading.current_thread(), weakref.WeakSet()).add(connection)


def connections_of(thread: threading.Thread | None) -> list[Any]:
    if thread is None:
        return []
    return list(runtime[_Connections].by_thread.get(thread, ()))


@contextmanager
def _outside_the_pools() -> Iterator[None]:
    """A pool belongs to the whole process. Opened in a worker's parent, its sockets would be shared by every child.

    The connections are replaced for the thread, and not only for the outbox, since the application's hooks and
    Django's own signal handlers run on it too.
    """
    for alias in connections:
        given = connections.settings[alias]
        options = dict(given.get("OPTIONS", {}))
        if options.pop("pool", None):
            connection = connections.create_connection(alias)
            connection.settings_dict = given | {"OPTIONS": options}
            connections[alias] = connection
    try:
        yield
    finally:
        connections.close_all()

"""A host's Huey on Redis. Only such a Huey has redis-py installed, so this module is imported late."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from typing import Any

from unijob._redis_rights import missing_rights
from unijob.adapter import BackendURL, Waiting
from unijob_engine import cursors
from unijob_engine.cursors import MessageCursor
from unijob_engine.redis import client
from unijob_engine.redis.cursor import Entry, RedisCursor
from unijob_huey.host import FAILED, HALF_A_STEP, HostOnAnyStorage

_STAMP = 8  # the bytes of time before a message in a queue with priorities


class HostOnRedis(HostOnAnyStorage):
    def store(self) -> Callable[[], object]:
        theirs = self._huey.storage.conn
        return lambda: client.borrow("huey", theirs)[1]

    def place(self) -> Hashable:
        with self._storage() as storage:
            return client.place_of(storage.conn), storage.queue_key

    def risks(self, queues: Sequence[str]) -> list[str]:
        with self._storage() as storage:
            durability = client.durability_risks(storage.conn)
        return [*durability, *super().risks(queues)]

    def missing_rights(self, queues: Sequence[str]) -> list[str]:
        with self._storage() as storage:
            keys = [storage.queue_key, storage.schedule_key, f"{self._stem}moving"]
            return missing_rights(client.borrow("huey", storage.conn)[1], keys)

    def _push_to_front(self, storage: Any, data: bytes, priority: Any) -> None:
        if storage.priority:
            storage.enqueue(data, priority + HALF_A_STEP)
        else:
            storage.conn.rpush(storage.queue_key, data)

    def _count_due_later(self) -> int:
        return cursors.due_later(self._cursors())

    def _count_set_aside(self) -> int:
        with self._connection() as connection:
            return int(connection.zcard(f"{self._stem}moving"))

    def _failed_keys(self) -> Iterator[str]:
        if not isinstance(self._huey.storage.result_key, str):  # RedisExpireHuey has a key for each result
            yield from super()._failed_keys()
            return
        with self._storage() as storage:
            yield from client.fields_of(storage.conn, storage.result_key, f"{FAILED}*")

    def _cursors(self) -> Sequence[MessageCursor]:
        storage = self._huey.storage
        stamp = _STAMP if storage.priority else 0

        def read_queue(entries: list[Entry]) -> list[Waiting]:
            return [self._read_waiting(item[stamp:], scheduled=False) for item, _ in entries]

        def read_schedule(entries: list[Entry]) -> list[Waiting]:
            return [self._read_waiting(item, scheduled=True) for item, _ in entries]

        return [
            RedisCursor(self._connection, storage.queue_key, "Z" if storage.priority else "R", self._stem, read_queue),
            RedisCursor(self._connection, storage.schedule_key, "Z", self._stem, read_schedule, timed=True),
        ]

    @property
    def _stem(self) -> str:
        """This starts the keys that a migration adds."""
        return f"unijob-attached.huey.{self._huey.name}:"

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        with self._storage(draining=True) as storage:
            yield storage.conn

    @contextmanager
    def _storage(self, *, draining: bool = False) -> Iterator[Any]:
        with super()._storage() as theirs:
            storage = theirs
            if draining:
                storage = copy(theirs)
                storage.conn = client.draining(storage.conn)
            try:
                yield storage
            except Exception as error:
                if client.is_read_only(error):  # after a failover, only a new connection finds the new primary
                    storage.conn.connection_pool.disconnect(inuse_connections=False)
                raise

    @cached_property
    def _url(self) -> BackendURL:
        return client.url_for("huey", self._huey.storage.conn)

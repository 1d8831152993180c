"""Sending to Redis and operating on it, the same for every backend, from a URL or attached.

Ready jobs stand in the backend's own lists, in its own format. Delayed and parked jobs have keys of their own beside
them: no backend holds a long delay safely, or keeps a failed job for good.
"""

import time
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import Any, Literal, NamedTuple

from redis import Redis, RedisError, ResponseError
from redis.client import Pipeline
from redis.exceptions import NoPermissionError

from unijob._redis import DrainingRedis, flatten
from unijob._redis_rights import missing_rights
from unijob.adapter import (
    JOB_ID,
    PRIORITIES,
    Adapter,
    BackendURL,
    Choose,
    Counts,
    Envelope,
    Move,
    Parked,
    Waiting,
    offset,
)
from unijob.errors import BrokerError, ConfigurationError, SendRefused, UnreadableMessage
from unijob_engine import cursors
from unijob_engine.cursors import BATCH_BYTES
from unijob_engine.parking import key_of, oldest_first
from unijob_engine.redis import failed_index, scripts
from unijob_engine.redis.client import durability_risks, fields_of, place_of
from unijob_engine.redis.cursor import PUT_BACK, Entry, RedisCursor

_MOVED_AT_ONCE = 200


class Part(NamedTuple):
    """Some jobs of a send, and the places of their commands in its pipeline."""

    envelopes: Sequence[Envelope]
    commands: slice


def _is_about_a_key(error: ResponseError) -> bool:
    return isinstance(error, NoPermissionError) or "WRONGTYPE" in str(error)


class RedisQueues(Adapter):
    url: BackendURL
    namespace: str
    client: Redis
    _vetted = False
    """Whether the server is known to be no cluster."""

    # What each backend says about its own format.

    front: Literal["L", "R"]
    """The end of a list from which the backend pops."""

    body_size = "0"
    """A Lua expression for the bytes that the backend stores of `item` outside the list `key`."""

    @abstractmethod
    def ready_key(self, queue: str, priority: int) -> str: ...

    @abstractmethod
    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        """Add the commands that enqueue the job, as the backend would."""

    @abstractmethod
    def read(self, queue: str, key: str, entries: list[Entry]) -> Sequence[Waiting | None]:
        """What these entries of one of the backend's lists hold. None stands for one that is gone."""

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        """Add the commands that delete what the backend stores of an item outside its list."""

    def cursors(self, queue: str) -> list[RedisCursor]:
        """Where the queue's jobs wait, in the order in which they would run."""

        def read_delayed(entries: list[Entry]) -> list[Waiting]:
            return [Waiting(queue, payload, delayed=due > time.time()) for payload, due in entries]

        delayed = RedisCursor(
            self.talking, self.key(queue, "delayed"), "Z", self.key(queue, ""), read_delayed, timed=True
        )
        return [*(self.cursor(queue, key, self.front) for key in self._ready_keys(queue)), delayed]

    def hold(self, pipe: Pipeline, envelope: Envelope, due: float) -> None:
        """Add the commands that keep the job until it is due."""
        pipe.zadd(self.key(envelope.queue, "delayed"), {envelope.dumps(): due})

    def on_park(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        """Add the commands that show a parked job in the backend's monitoring."""

    def on_unpark(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        """Add the commands that undo `on_park`."""

    def keys_in_use(self, queue: str) -> list[str]:
        """One key of each kind that a worker of this queue writes."""
        ours = [self.key(queue, kind) for kind in ("delayed", "moving", "failed")]
        return [*ours, failed_index.index_of(self.key(queue, "failed")), *self._ready_keys(queue)]

    # Sending and operating.

    def send(self, envelopes: Sequence[Envelope]) -> None:
        with self.talking(), self.client.pipeline() as pipe:  # not the draining client: a full Redis refuses new jobs
            pipe.multi()
            parts = self._add(pipe, envelopes)
            self._require_taken(parts, pipe.execute(raise_on_error=False))

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        with self.talking() as client, client.pipeline() as pipe:
            pipe.multi()
            parts = self._add(pipe, envelopes)
            if front:
                self._push_to_the_front(pipe)
            self._require_taken(parts, pipe.execute(raise_on_error=False))

    def _push_to_the_front(self, pipe: Any) -> None:
        """Turn the pushes that the backend has queued on the pipeline to the end that it pops."""
        for place, ((name, *arguments), options) in enumerate(pipe.command_stack):
            if name in ("LPUSH", "RPUSH", b"LPUSH", b"RPUSH"):
                pipe.command_stack[place] = (f"{self.front}PUSH", *arguments), options

    def _add(self, pipe: Pipeline, envelopes: Sequence[Envelope]) -> list[Part]:
        now, parts = time.time(), []
        pipe.sadd(self._queues_key, *{envelope.queue for envelope in envelopes})
        for envelope in envelopes:
            start = len(pipe.command_stack)
            due = envelope.run_at.timestamp() if envelope.run_at else now
            if due > now:
                self.hold(pipe, envelope, due)
            else:
                self.push(pipe, envelope)
            parts.append(Part([envelope], slice(start, len(pipe.command_stack))))
        return parts

    def _require_taken(self, parts: Sequence[Part], replies: Sequence[Any]) -> None:
        """Redis runs the other commands when one fails, as on a key of another type. So say which jobs it took."""
        errors = [reply for reply in replies if isinstance(reply, ResponseError)]
        if not errors:
            return
        confirmed, refused = set[str](), set[str]()
        for envelopes, commands in parts:
            failed = any(isinstance(reply, ResponseError) for reply in replies[commands])
            ids = refused if failed else confirmed
            ids.update(envelope.id for envelope in envelopes)
        if refused and all(map(_is_about_a_key, errors)):
            queue = next(part.envelopes[0].queue for part in parts if part.envelopes[0].id in refused)
            message = f"{self.url} refused a job on the queue {queue!r}: {self.url.scrub(str(errors[0]))}."
            raise SendRefused(message, refused=refused, confirmed=confirmed)
        try:
            with self.url.translating(RedisError):
                raise errors[0]
        except BrokerError as outage:  # a full Redis is one
            outage.confirmed = frozenset(confirmed)
            raise

    def park(self, parked: Parked) -> None:
        with self.transaction() as pipe:
            self._park(pipe, parked)

    def queues(self) -> list[str]:
        return self._sent_to()

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        with self.talking() as client, client.pipeline() as pipe:
            for queue in queues:
                pipe.zcount(self.key(queue, "delayed"), "-inf", time.time())
                pipe.zcard(self.key(queue, "delayed"))
                pipe.hlen(self.key(queue, "failed"))
                pipe.zcard(self.key(queue, "leases"))
                pipe.zcard(self.key(queue, "moving"))
                for key in self._ready_keys(queue):
                    pipe.llen(key)
            replies = iter(pipe.execute())
        counts = {}
        for queue in queues:
            due, delayed, failed, running, moving = islice(replies, 5)
            listed = sum(islice(replies, len(self._ready_keys(queue))))
            counts[queue] = Counts(ready=listed + moving + due, delayed=delayed - due, running=running, failed=failed)
        return counts

    def risks(self, queues: Sequence[str]) -> list[str]:
        with self.talking() as client:
            return durability_risks(client)

    def missing_rights(self, queues: Sequence[str]) -> list[str]:
        keys = [self._queues_key, *(key for queue in queues for key in self.keys_in_use(queue))]
        with self.talking():
            return missing_rights(self.client, list(dict.fromkeys(keys)))

    def store(self) -> Callable[[], object]:
        return lambda: self.client

    def place(self) -> Hashable:
        with self.talking() as client:
            return place_of(client), self.namespace

    def sweep_waiting(self, queues: Sequence[str], choose: Choose, move: Move) -> None:
        for queue in queues:
            cursors.sweep(self.cursors(queue), choose, move)

    def browse(self, queue: str, *, delayed: bool) -> Iterator[Waiting]:
        return cursors.browse(self.cursors(queue), delayed=delayed)

    def heads(self, queue: str) -> list[Waiting]:
        return cursors.heads(self.cursors(queue))

    def cursor(self, queue: str, key: str, kind: Literal["L", "R", "Z"]) -> RedisCursor:
        return RedisCursor(
            self.talking,
            key,
            kind,
            stem=self.key(queue, ""),
            read=partial(self.read, queue, key),
            forget=partial(self.forget, key),
            body_size=self.body_size,
            timed=key not in self._ready_keys(queue),
        )

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        def scan() -> Iterator[tuple[str, str]]:
            with self.talking() as client:
                for queue in self._sent_to():
                    yield from ((field, queue) for field in fields_of(client, self.key(queue, "failed")))

        for field, queue in oldest_first(scan):
            self.visit_parked(queue, field, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        """`after` is HSCAN's cursor, and the queue that it is in."""
        position, _, first_queue = after.partition(" ")
        found: list[Parked] = []
        for queue in sorted(queue for queue in self._sent_to() if queue >= first_queue):
            cursor = offset(position) if queue == first_queue else 0
            while True:
                if len(found) >= most:
                    return found, f"{cursor} {queue}"
                with self.talking() as client:
                    cursor, records = client.hscan(self.key(queue, "failed"), cursor, count=most - len(found))
                found += [Parked.loads(record, queue) for record in records.values()]
                if cursor == 0:
                    break
        return found, ""

    def find_parked(self, id: str, visit: Callable[[Parked], bool]) -> None:
        if not JOB_ID.match(id):
            return
        queues = self._sent_to()
        with self.talking() as client:
            found = failed_index.find(client, [self.key(queue, "failed") for queue in queues], id)
        for queue, fields in zip(queues, found, strict=True):
            for field in fields:
                self.visit_parked(queue, field, visit)

    def visit_parked(self, queue: str, field: str, visit: Callable[[Parked], bool]) -> None:
        with self.talking() as client:
            record = client.hget(self.key(queue, "failed"), field)
        if record is None:  # another command has removed it
            return
        parked = Parked.loads(record, queue)
        if visit(parked):
            with self.transaction() as pipe:
                pipe.hdel(self.key(queue, "failed"), field)
                failed_index.remove(pipe, self.key(queue, "failed"), field)
                self.on_unpark(pipe, field, parked)

    def promote_due(self) -> None:
        """Move the delayed jobs that are due, on every queue."""
        for queue in self._sent_to():
            with self.talking() as client:
                client.eval(PUT_BACK, 1, self.key(queue, "moving"), time.time())
                self._promote(queue)

    def _promote(self, queue: str) -> None:
        delayed = self.key(queue, "delayed")
        client: Any = self.draining
        while payloads := client.eval(scripts.DUE, 1, delayed, time.time(), _MOVED_AT_ONCE, BATCH_BYTES):
            arguments = []
            for payload in payloads:
                commands = self._commands_when_due(queue, payload)
                arguments += [payload, len(commands), *commands]
            client.eval(scripts.PROMOTE, 1, delayed, *arguments)

    def _commands_when_due(self, queue: str, payload: bytes) -> list[Any]:
        """The commands that enqueue a delayed job, or park an unreadable one. The pipeline only collects them."""
        with self.draining.pipeline() as pipe:
            pipe.multi()
            try:
                self.push(pipe, Envelope.loads(payload))
            except UnreadableMessage as error:
                self._park(pipe, Parked.unreadable(payload, queue, str(error)))
            return flatten([command for command, _ in pipe.command_stack])

    # Keys and connections.

    def key(self, queue: str, kind: str | int) -> str:
        return f"{self.namespace}:{queue}:{kind}"

    @contextmanager
    def talking(self) -> Iterator[Any]:
        """Gives the client for jobs that were accepted earlier, and turns its errors into `BrokerError`."""
        with self.url.translating(RedisError, OSError):
            if not self._vetted:
                self._refuse_cluster()
            yield self.draining

    @cached_property
    def draining(self) -> Redis:
        return DrainingRedis(connection_pool=self.client.connection_pool)

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        with self.talking() as client, client.pipeline() as pipe:
            pipe.multi()  # or RQ would try to start the transaction itself
            yield pipe
            pipe.execute()

    @property
    def _queues_key(self) -> str:
        return f"{self.namespace}:queues"

    def _sent_to(self) -> list[str]:
        with self.talking() as client:
            return [name.decode() for name in client.smembers(self._queues_key)]

    def _ready_keys(self, queue: str) -> list[str]:
        return list(dict.fromkeys(self.ready_key(queue, priority) for priority in PRIORITIES))

    def _park(self, pipe: Pipeline, parked: Parked) -> None:
        field = key_of(parked)
        pipe.sadd(self._queues_key, parked.queue)
        pipe.hset(self.key(parked.queue, "failed"), mapping={field: parked.dumps()})
        failed_index.add(pipe, self.key(parked.queue, "failed"), field)
        self.on_park(pipe, field, parked)

    def _refuse_cluster(self) -> None:
        try:
            info: Any = self.client.info("cluster")
        except ResponseError as error:
            # Some servers hide INFO. A cluster also shows itself by refusing any database but 0.
            info = {"cluster_enabled": "cluster mode" in str(error)}
        if info.get("cluster_enabled"):
            raise ConfigurationError(f"{self.url} is a Redis Cluster, which unijob cannot use; give a single server.")
        self._vetted = True

"""The engine on Redis: ten lists for each queue, from which a worker takes jobs under leases."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import islice
from typing import Any

from msgspec import Raw
from redis import RedisError
from redis.client import Pipeline
from redis.exceptions import NoScriptError

from unijob._leases import digest
from unijob._raw_pipeline import Command, RawPipeline, pack, pack_parts
from unijob._timings import timings
from unijob.adapter import BackendURL, Capabilities, Envelope, Parked, Waiting, Worker
from unijob.errors import BrokerError
from unijob_engine.consumer import Delivery
from unijob_engine.managed import CAPABILITIES, namespace_of
from unijob_engine.redis import failed_index, scripts
from unijob_engine.redis.client import connect
from unijob_engine.redis.cursor import PUT_BACK, Entry
from unijob_engine.redis.format import RedisFormat
from unijob_engine.redis.leases import RedisLeases
from unijob_engine.redis.queues import Part, RedisQueues
from unijob_engine.redis.quiet import QuietQueues

_LISTEN = b"4"  # seconds, which have to be fewer than a request may take
_FEW = 20
"""A worker looks at so many queues for each job. With more, it passes over those that it has found empty."""


class RedisEngine(RedisQueues):
    skips_paused_queues = True

    def __init__(
        self,
        url: BackendURL,
        prefix: str | None,
        format: type[RedisFormat],
        work: "Callable[[RedisEngine, Worker], None]",
    ) -> None:
        self.url = url
        self.name = str(url)
        self.namespace = namespace_of(url, prefix)
        self.client = connect(url)
        self.format = format(self.namespace, self.draining)
        self.front = format.front
        self.body_size = format.body_size
        self._work = work
        self._translating = url.translating(RedisError, OSError)
        self._raw = RawPipeline(self.client)
        self._fetching = scripts.ack_and_fetch(format.front, format.body)
        self._without_ready_jobs = QuietQueues()
        self._with_nothing_due = QuietQueues()
        self._next_survey = 0.0
        # What is the same for every job of a queue is built once.
        self._packed_queue = cache(self._pack_queue)
        self._leases = cache(self._leases_of)
        self._listening = lru_cache(2)(self._listen_to)
        self._noting = lru_cache(1000)(lambda queue: pack([b"SADD", self._queues_key.encode(), queue.encode()]))
        self._ringing = lru_cache(1000)(lambda queue: pack(self._ring(queue)))

    def capabilities(self, queue: str) -> Capabilities:
        return CAPABILITIES

    def work(self, worker: Worker) -> None:
        self._work(self, worker)

    def ready_key(self, queue: str, priority: int) -> str:
        return self.format.ready_key(queue, priority)

    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        for command in self.format.pushes(self.ready_key(envelope.queue, envelope.priority), [envelope]):
            pipe.execute_command(*command)
        pipe.execute_command(*self._ring(envelope.queue))

    def hold(self, pipe: Pipeline, envelope: Envelope, due: float) -> None:
        super().hold(pipe, envelope, due)
        pipe.execute_command(*self._ring(envelope.queue))

    def forget(self, key: str, pipe: Pipeline, item: bytes) -> None:
        for command in self.format.deletes(key, item):
            pipe.execute_command(*command)

    def on_park(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        self.format.on_park(pipe, field, parked)

    def on_unpark(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        self.format.on_unpark(pipe, field, parked)

    def keys_in_use(self, queue: str) -> list[str]:
        sample = Envelope(
            v=1, id="0", job="check", queue=queue, priority=0, enqueued_at=datetime.now(UTC), arguments=Raw(b"{}")
        )
        the_formats = [command[1].decode() for command in self.format.pushes(self.ready_key(queue, 0), [sample])]
        ours = [self.key(queue, kind) for kind in ("leases", "held", "crashes", "bell")]
        return [*super().keys_in_use(queue), *ours, *the_formats]

    def send(self, envelopes: Sequence[Envelope]) -> None:
        """It needs no transaction, since each command leaves the keys in a state that workers can use."""
        if not envelopes:
            return
        queues = {envelope.queue for envelope in envelopes}
        packed, parts = list(map(self._noting, queues)), []
        for group, commands in self._commands_for(envelopes):
            parts.append(Part(group, slice(len(packed), len(packed) + len(commands))))
            packed += map(pack, commands)
        packed += map(self._ringing, queues)
        with self._talking_raw():
            replies = self._raw.replies(packed)
        self._require_taken(parts, replies)

    def _commands_for(self, envelopes: Sequence[Envelope]) -> Iterator[tuple[list[Envelope], Sequence[Command]]]:
        """The jobs that go to one key share their commands."""
        ready: dict[tuple[str, int], list[Envelope]] = defaultdict(list)
        delayed: dict[str, list[tuple[float, Envelope]]] = defaultdict(list)
        for envelope in envelopes:
            if envelope.run_at and envelope.run_at.timestamp() > time.time():
                delayed[envelope.queue].append((envelope.run_at.timestamp(), envelope))
            else:
                ready[envelope.queue, envelope.priority].append(envelope)
        for (queue, priority), group in ready.items():
            yield group, self.format.pushes(self.ready_key(queue, priority), group)
        for queue, timed in delayed.items():
            command = [b"ZADD", self.key(queue, "delayed").encode()]
            for due, envelope in timed:
                command += [repr(due).encode(), envelope.dumps().encode()]
            yield [envelope for _, envelope in timed], [command]

    def read(self, queue: str, key: str, entries: list[Entry]) -> Sequence[Waiting | None]:
        with self.talking():
            payloads = self.format.payloads(key, [item for item, _ in entries])
        return [None if payload is None else Waiting(queue, payload) for payload in payloads]

    def prefixes(self) -> list[str]:
        with self.talking() as client:
            keys = {key.decode() for key in client.scan_iter(f"{self.namespace}.*:queues", count=10_000)}
        return [key.removeprefix(f"{self.namespace}.").partition(":")[0] for key in keys]

    def destroy(self) -> None:
        self.sweep_parked(lambda parked: True)
        with self.talking() as client:
            # Each job is taken and acknowledged, so that what the backend stores beside its list goes too.
            for queue in self.queues():
                client.delete(self.key(queue, "delayed"), self.key(queue, "bell"))
                client.delete(failed_index.index_of(self.key(queue, "failed")))
                for token in client.zrange(self.key(queue, "leases"), 0, -1):
                    client.zadd(self.key(queue, "leases"), {token: 0})
                self.requeue_due([queue], ())
                delivery = self.ack_and_fetch(None, [queue])
                while delivery:
                    delivery = self.ack_and_fetch(delivery, [queue])
            client.delete(self._queues_key)
            self.format.destroy()

    # A worker's `LeaseStorage`.

    def message(self, delivery: Delivery) -> bytes:
        with self.talking():
            return self.format.message(self.ready_key(delivery.queue, delivery.priority), delivery.item)

    def ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        if len(queues) <= _FEW:
            return self._ack_and_fetch(done, queues)
        candidates = self._without_ready_jobs.others(queues)
        while True:
            some = list(islice(candidates, _FEW))
            if not (some or done):
                return None
            looked_at = time.monotonic()
            delivery = self._ack_and_fetch(done, some)
            empty = some[: some.index(delivery.queue)] if delivery else some
            self._without_ready_jobs.note_nothing(empty, looked_at)
            if delivery:
                return delivery
            done = None

    def _ack_and_fetch(self, done: Delivery | None, queues: Sequence[str]) -> Delivery | None:
        token = os.urandom(12).hex()
        deletes, finished = [], [b"", b"", b""]
        if done:
            deletes = list(map(pack, self.format.deletes(self.ready_key(done.queue, done.priority), done.item)))
            finished = [self.key(done.queue, "").encode(), done.token.encode(), digest(done.item).encode()]
        arguments = [*finished, token.encode(), b"%f" % timings.lease]
        reply = self._script(self._fetching, arguments, queues, before=deletes)
        if not reply:
            return None
        text, body = reply if isinstance(reply, list) else (reply, None)
        place, priority, crashes, item = text.split(b" ", 3)
        return Delivery(queues[int(place)], int(priority), token, item, int(crashes), body=body)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self.talking():
            for queue in {delivery.queue for delivery in deliveries}:
                self._leases(queue).renew([each.token for each in deliveries if each.queue == queue])

    def expire(self, delivery: Delivery) -> None:
        with self.talking():
            self._leases(delivery.queue).give_back(delivery.token)
        self._with_nothing_due.note_news([delivery.queue])

    def requeue_due(self, queues: Sequence[str], overdue: Collection[str]) -> list[str]:
        if len(queues) > _FEW:
            queues = list(self._with_nothing_due.others(queues))
        if not queues:
            return []
        expired: list[str] = []
        for place, kind in self._script(scripts.LOOK, [b"%f" % time.time(), b"%f" % timings.lease], queues):
            queue = queues[place]
            with self.talking() as client:
                if kind == b"leases":
                    expired += self._leases(queue).recover(overdue)
                elif kind == b"delayed":
                    self._promote(queue)
                else:
                    client.eval(PUT_BACK, 1, self.key(queue, "moving"), time.time())
            self._without_ready_jobs.note_news([queue])
        return expired

    # A worker's `Bell`. A queue's is a sorted set with one member at the most.

    def expects(self, queues: Sequence[str], seconds: float) -> bool:
        """A worker asks once in so many seconds, and after each ring. Among many queues, that also finds their jobs."""
        if len(queues) <= _FEW:
            ready, due = self._survey(queues, seconds)
            return bool(ready or due)
        looked_at = time.monotonic()
        if looked_at < self._next_survey:  # a ring has come, which has named its queue
            return True
        ready, due = self._survey(queues, 2 * seconds)  # the next survey can be nearly that far off
        self._next_survey = looked_at + 0.75 * seconds
        for quiet, found in ((self._without_ready_jobs, ready), (self._with_nothing_due, due)):
            quiet.note_news(found)
            quiet.note_nothing(queues, looked_at)
        return bool(ready or due)

    def _survey(self, queues: Sequence[str], seconds: float) -> tuple[list[str], list[str]]:
        """The queues that have a ready job, and those that have something to requeue within that time."""
        ready, due = self._script(scripts.SURVEY, [b"%f" % (time.time() + seconds), b"%f" % timings.lease], queues)
        return [queues[place] for place in ready], [queues[place] for place in due]

    def wait_for_ring(self, queues: Sequence[str]) -> str | None:
        bells, command = self._listening(tuple(queues))
        rung = self._run([command])
        if not rung:
            return None
        queue = bells[rung[0]]
        self._without_ready_jobs.note_news([queue])
        self._with_nothing_due.note_news([queue])
        return queue

    def _listen_to(self, queues: tuple[str, ...]) -> tuple[dict[bytes, str], bytes]:
        """The queue of each bell, and the command that waits for them."""
        bells = {self.key(queue, "bell").encode(): queue for queue in queues}
        return bells, pack([b"BZPOPMIN", *bells, _LISTEN])

    def ring(self, queue: str) -> None:
        with self.talking() as client:
            client.execute_command(*self._ring(queue))

    def _ring(self, queue: str) -> Command:
        return [b"ZADD", self.key(queue, "bell").encode(), b"0", b"ring"]

    def ask(self, command: Command) -> Any:
        return self._run([pack(command)])

    def _leases_of(self, queue: str) -> RedisLeases:
        keys = [self.key(queue, kind) for kind in ("leases", "held", "crashes")] + self._ready_keys(queue)
        # What is held is the priority's digit and then the item.
        push = f"redis.call('{self.front}PUSH', KEYS[4 + string.sub(held, 1, 1)], string.sub(held, 2))"
        return RedisLeases(self.draining, keys, f"{push} return string.sub(held, 2)")

    def _pack_queue(self, queue: str) -> bytes:
        """Its three arguments to a script."""
        stem, first_list, other_lists = self.key(queue, ""), self.ready_key(queue, 0), self.ready_key(queue, 1)[:-1]
        return pack_parts([stem.encode(), first_list.encode(), other_lists.encode()])

    def _script(self, script: str, arguments: list[bytes], queues: Sequence[str], before: Sequence[bytes] = ()) -> Any:
        header = b"*%d\r\n" % (3 + len(arguments) + 3 * len(queues))
        rest = pack_parts([b"0", *arguments]) + b"".join(map(self._packed_queue, queues))
        try:
            return self._run([*before, header + _by_digest(script) + rest])
        except BrokerError as error:
            if not isinstance(error.__context__, NoScriptError):
                raise
        return self._run([header + pack_parts([b"EVAL", script.encode()]) + rest])

    def _run(self, packed: list[bytes]) -> Any:
        with self._talking_raw():
            return self._raw.run(packed)

    def _talking_raw(self) -> AbstractContextManager[Any]:
        """`talking`, without the cost of a generator for each job."""
        return self._translating if self._vetted else self.talking()


@cache
def _by_digest(script: str) -> bytes:
    return pack_parts([b"EVALSHA", digest(script.encode()).encode()])

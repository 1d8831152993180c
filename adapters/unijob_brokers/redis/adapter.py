"""The part of an adapter that is the same for every backend on Redis.

Ready jobs stand in the backend's own lists, ten for a queue, in its own format. Delayed jobs, leases and parked jobs
have keys of their own beside them: no backend holds a long delay safely, or keeps a failed job for good.
"""

import os
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal

from redis import RedisError, ResponseError, WatchError
from redis.client import Pipeline

from unijob.adapter import PRIORITIES, BackendURL, Counts, Envelope, Parked
from unijob.errors import ConfigurationError, UnreadableMessage
from unijob_brokers.inbox import LEASE, Claim
from unijob_brokers.owned import OwnedAdapter, translated
from unijob_brokers.redis import scripts
from unijob_brokers.redis.client import connect

_MOVED_AT_ONCE = 200


class RedisAdapter(OwnedAdapter):
    front: ClassVar[Literal["L", "R"]]
    """The end of its lists that the backend pops."""

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self.client = connect(url)
        self._vetted = False
        self._claim, self._renew, self._look, self._recover = map(
            self.client.register_script, (scripts.CLAIM, scripts.RENEW, scripts.LOOK, scripts.RECOVER)
        )

    # What each backend says about its own format.

    @abstractmethod
    def ready_key(self, queue: str, priority: int) -> str: ...

    @abstractmethod
    def push(self, pipe: Pipeline, envelope: Envelope) -> None:
        """Add the commands that enqueue it, as the backend would."""

    def forget(self, pipe: Pipeline, claim: Claim) -> None:
        """Add the commands that delete what the backend stores outside its list."""

    def message(self, claim: Claim) -> bytes:
        return claim.item

    def on_park(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        """Add the commands that show a parked job in the backend's monitoring."""

    def on_unpark(self, pipe: Pipeline, field: str, parked: Parked) -> None:
        """Add the commands that undo `on_park`."""

    # Sending and operating.

    def send(self, envelopes: Sequence[Envelope]) -> None:
        now = time.time()
        with self.transaction() as pipe:
            pipe.sadd(self._queues_key, *{envelope.queue for envelope in envelopes})
            for envelope in envelopes:
                if envelope.run_at and (due := envelope.run_at.timestamp()) > now:
                    pipe.zadd(self.key(envelope.queue, "delayed"), {envelope.dumps(): due})
                else:
                    self.push(pipe, envelope)

    def park(self, parked: Parked) -> None:
        with self.transaction() as pipe:
            self._park(pipe, parked)

    def queues(self) -> list[str]:
        with self.talking() as client:
            return [name.decode() for name in client.smembers(self._queues_key)]

    def counts(self, queues: Sequence[str]) -> dict[str, Counts]:
        with self.talking() as client, client.pipeline() as pipe:
            for queue in queues:
                for priority in PRIORITIES:
                    pipe.llen(self.ready_key(queue, priority))
                pipe.zcount(self.key(queue, "delayed"), "-inf", time.time()).zcard(self.key(queue, "delayed"))
                pipe.zcard(self.key(queue, "leases")).hlen(self.key(queue, "failed"))
            replies = iter(pipe.execute())
        counts = {}
        for queue in queues:
            *ready, due, delayed, running, failed = (next(replies) for _ in range(len(PRIORITIES) + 4))
            counts[queue] = Counts(sum(ready) + due, delayed - due, running, failed)
        return counts

    def sweep_parked(self, visit: Callable[[Parked], bool]) -> None:
        with self.talking() as client:
            # The fields are listed first, so that a job which is retried and fails again is not met twice.
            listed = [(queue, sorted(client.hkeys(self.key(queue, "failed")))) for queue in self.queues()]
        for queue, fields in listed:
            for field in fields:
                self.visit_parked(queue, field.decode(), visit)

    def visit_parked(self, queue: str, field: str, visit: Callable[[Parked], bool]) -> None:
        with self.talking() as client:
            record = client.hget(self.key(queue, "failed"), field)
        if record is not None and visit(parked := Parked.loads(record, queue)):
            with self.transaction() as pipe:
                pipe.hdel(self.key(queue, "failed"), field)
                self.on_unpark(pipe, field, parked)

    # The store of a worker's inbox.

    def claim(self, queues: Sequence[str]) -> Claim | None:
        token = os.urandom(12).hex()
        keys = [key for queue in queues for key in self._twelve_keys(queue)]
        with self.talking():
            reply: Any = self._claim(keys, [f"{self.front}POP", token, LEASE])
        return Claim(queues[reply[0]], reply[1], token, reply[2]) if reply else None

    def renew(self, claims: Sequence[Claim]) -> None:
        with self.talking():
            self._renew([self.key(each.queue, "leases") for each in claims], [LEASE, *(each.token for each in claims)])

    def finish(self, claim: Claim) -> None:
        with self.transaction() as pipe:
            pipe.zrem(self.key(claim.queue, "leases"), claim.token).hdel(self.key(claim.queue, "held"), claim.token)
            self.forget(pipe, claim)

    def expire(self, claim: Claim) -> None:
        with self.talking() as client:
            client.zadd(self.key(claim.queue, "leases"), {claim.token: 0}, xx=True)

    def tend(self, queues: Sequence[str]) -> None:
        keys = [self.key(queue, kind) for queue in queues for kind in ("leases", "delayed")]
        with self.talking():
            while due := self._look(keys, [time.time()]):
                for place in due:
                    if place % 2:
                        self._promote(queues[place // 2])
                    else:
                        self._recover(self._twelve_keys(queues[place // 2]), [f"{self.front}PUSH"])

    def _promote(self, queue: str) -> None:
        # Watching the set itself would let every new delayed job abort the move, so movers touch a key of their own.
        delayed, mover = self.key(queue, "delayed"), self.key(queue, "mover")
        with self.client.pipeline() as pipe, suppress(WatchError):
            pipe.watch(mover)
            payloads: Any = pipe.zrangebyscore(delayed, "-inf", time.time(), start=0, num=_MOVED_AT_ONCE)
            pipe.multi()
            for payload in payloads:
                try:
                    self.push(pipe, Envelope.loads(payload))
                except UnreadableMessage as error:
                    self._park(pipe, Parked.unreadable(payload, queue, str(error)))
                pipe.zrem(delayed, payload)
            pipe.set(mover, 1)
            pipe.delete(mover)
            pipe.execute()

    # Keys and connections.

    def key(self, queue: str, kind: str | int) -> str:
        return f"{self.namespace}:{queue}:{kind}"

    @contextmanager
    def talking(self) -> Iterator[Any]:
        with translated(self.url, RedisError, OSError):
            if not self._vetted:
                self._refuse_cluster()
            yield self.client

    @contextmanager
    def transaction(self) -> Iterator[Any]:
        with self.talking() as client, client.pipeline() as pipe:
            pipe.multi()  # or RQ would try to start the transaction itself
            yield pipe
            pipe.execute()

    @property
    def _queues_key(self) -> str:
        return f"{self.namespace}:queues"

    def _twelve_keys(self, queue: str) -> list[str]:
        return [self.key(queue, "leases"), self.key(queue, "held"), *(self.ready_key(queue, p) for p in PRIORITIES)]

    def _park(self, pipe: Pipeline, parked: Parked) -> None:
        # Its own field for each failure, so that removing one never removes a later one of the same job.
        field = f"{time.time_ns():016x}-{parked.id}"
        pipe.sadd(self._queues_key, parked.queue)
        pipe.hset(self.key(parked.queue, "failed"), mapping={field: parked.dumps()})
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

"""A Redis set-up from a URL: ten lists for each queue, which a worker's inbox claims from under leases."""

import os
import time
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from redis.client import Pipeline

from unijob.adapter import PRIORITIES, BackendURL
from unijob_brokers.inbox import LEASE, Claim, digest
from unijob_brokers.owned import OwnedAdapter
from unijob_brokers.redis import scripts
from unijob_brokers.redis.client import connect
from unijob_brokers.redis.queues import RedisQueues


class RedisAdapter(OwnedAdapter, RedisQueues):
    front: ClassVar[Literal["L", "R"]]
    """The end of its lists that the backend pops."""

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        super().__init__(url, prefix)
        self.client = connect(url)
        self._claim, self._renew, self._look, self._recover = map(
            self.client.register_script, (scripts.CLAIM, scripts.RENEW, scripts.LOOK, scripts.RECOVER)
        )

    def destroy(self) -> None:
        self.sweep_parked(lambda parked: True)
        with self.talking() as client:
            for queue in self.queues():
                client.delete(self.key(queue, "delayed"))
                for token in client.zrange(self.key(queue, "leases"), 0, -1):
                    client.zadd(self.key(queue, "leases"), {token: 0})
                self.tend([queue])
                while claim := self.claim([queue]):
                    self.finish(claim)
            client.delete(self._queues_key)

    def forget(self, pipe: Pipeline, claim: Claim) -> None:
        """Add the commands that delete what the backend stores outside its list."""

    def message(self, claim: Claim) -> bytes:
        return claim.item

    # The store of a worker's inbox.

    def claim(self, queues: Sequence[str]) -> Claim | None:
        token = os.urandom(12).hex()
        keys = [key for queue in queues for key in self._script_keys(queue)]
        with self.talking():
            reply: Any = self._claim(keys, [f"{self.front}POP", token, LEASE])
        return Claim(queues[reply[0]], reply[1], token, reply[2], int(reply[3])) if reply else None

    def renew(self, claims: Sequence[Claim]) -> None:
        with self.talking():
            self._renew([self.key(each.queue, "leases") for each in claims], [LEASE, *(each.token for each in claims)])

    def finish(self, claim: Claim) -> None:
        with self.transaction() as pipe:
            pipe.zrem(self.key(claim.queue, "leases"), claim.token).hdel(self.key(claim.queue, "held"), claim.token)
            pipe.hdel(self.key(claim.queue, "crashes"), digest(claim.item))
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
                        self._recover(self._script_keys(queues[place // 2]), [f"{self.front}PUSH"])

    def _script_keys(self, queue: str) -> list[str]:
        lists = [self.ready_key(queue, priority) for priority in PRIORITIES]
        return [self.key(queue, "leases"), self.key(queue, "held"), *lists, self.key(queue, "crashes")]

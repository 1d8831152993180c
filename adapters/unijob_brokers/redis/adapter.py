"""A Redis set-up from a URL: ten lists for each queue, which a worker's inbox claims from under leases."""

import os
import time
from collections.abc import Sequence
from typing import Any

from unijob.adapter import PRIORITIES, BackendURL, Waiting
from unijob_brokers.inbox import LEASE, Claim, digest
from unijob_brokers.owned import OwnedAdapter
from unijob_brokers.peeking import envelope_in
from unijob_brokers.redis import scripts
from unijob_brokers.redis.client import connect
from unijob_brokers.redis.queues import RedisQueues
from unijob_brokers.redis.shelf import PUT_BACK, Entry


class RedisAdapter(OwnedAdapter, RedisQueues):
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

    def read(self, queue: str, key: str, entries: list[Entry]) -> Sequence[Waiting | None]:
        return [Waiting(queue, envelope_in(item) or item) for item, _ in entries]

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
            self.forget(self.ready_key(claim.queue, claim.priority), pipe, claim.item)

    def expire(self, claim: Claim) -> None:
        with self.talking() as client:
            client.zadd(self.key(claim.queue, "leases"), {claim.token: 0}, xx=True)

    def tend(self, queues: Sequence[str]) -> None:
        keys = [self.key(queue, kind) for queue in queues for kind in ("leases", "delayed", "moving")]
        with self.talking() as client:
            while due := self._look(keys, [time.time()]):
                for place in due:
                    queue = queues[place // 3]
                    if place % 3 == 0:
                        self._recover(self._script_keys(queue), [f"{self.front}PUSH"])
                    elif place % 3 == 1:
                        self._promote(queue)
                    else:
                        client.eval(PUT_BACK, 1, keys[place], time.time())

    def _script_keys(self, queue: str) -> list[str]:
        lists = [self.ready_key(queue, priority) for priority in PRIORITIES]
        return [self.key(queue, "leases"), self.key(queue, "held"), *lists, self.key(queue, "crashes")]

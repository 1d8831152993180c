"""The broker and the store, as processes reach them over a network that can fail."""

import inspect
import math
import threading
from dataclasses import dataclass
from functools import partial
from itertools import count

import msgspec

from simulation.scheduler import EPOCH, scheduler
from unijob._config import registry
from unijob._features.flows.starting import MISSING_OR_REFUSED
from unijob._serialization.envelope import Envelope
from unijob.adapter import Adapter, Capabilities
from unijob.errors import BrokerError, StoreError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

SLOW = 0.5
"""The seconds that a request to a slow store takes, each way."""


def travel():
    scheduler.sleep(scheduler.chance.uniform(0.0002, 0.002))


@dataclass(eq=False)
class Message:
    payload: str
    name: str
    life: object
    """None for a control message."""
    queue: str
    rank: tuple
    due: float
    crashes: int = 0
    holder: object = None


class Broker:
    """It keeps its data, and hands each message to one process at a time."""

    def __init__(self, history, step):
        self.messages = []
        self.parked = []
        self.reader = None
        """The process that is reading the failed set."""
        self.down_until = 0
        self.full_until = {}
        self.confirms_to_lose = 0
        self.sends = []
        """Which thread sent which call, and when."""
        self.changed = threading.Condition()
        self._history, self._step, self._order = history, step, count()

    def request(self, action):
        travel()
        self._step()
        if scheduler.now < self.down_until:
            raise BrokerError("The broker is down.")
        answer = action()
        self._step()
        travel()
        return answer

    def life_of(self, envelope):
        if envelope.job.startswith("unijob."):
            return None
        args, kwargs = msgspec.json.decode(envelope.arguments)
        return self._history.lives[args[0] if args else kwargs["label"]]

    def publish(self, envelopes, front):
        for envelope in envelopes:
            if scheduler.now < self.full_until.get(envelope.queue, 0):
                raise BrokerError(f"The queue {envelope.queue} is full.")
        lives = [self._add(envelope, front) for envelope in envelopes]
        self.announce()
        if self.confirms_to_lose:
            self.confirms_to_lose -= 1
            self._history.note("hears no confirmation of that")
            for life in filter(None, lives):
                life.cut_offs.append(scheduler.now)
            raise BrokerError("The broker did not answer.")

    def _add(self, envelope, front):
        life = self.life_of(envelope)
        due = max(envelope.run_at.timestamp() - EPOCH + 0.001, scheduler.now) if envelope.run_at else scheduler.now
        rank = envelope.priority, 0 if front else due, next(self._order)
        message = Message(envelope.dumps(), str(life or envelope.job), life, envelope.queue, rank, due)
        self.messages.append(message)
        self._history.note(f"sends {message.name}" + (f", due at {due:.3f}" if due > scheduler.now else ""))
        if life:
            life.id = envelope.id
            if life.is_parked and scheduler.process.name == "operator":
                life.revivals.append(scheduler.now)
            self.sends.append((scheduler.thread, life, scheduler.now))
            if life.sent is None:
                life.sent = scheduler.now
                life.sender_knew_it = registry.find(envelope.job) is not None
                life.expires = envelope.expires_at.timestamp() - EPOCH if envelope.expires_at else math.inf
        return life

    def take(self, queues, patience):
        """The most urgent message that is due. Without one, wait for a change and return None."""
        free = [message for message in self.messages if not message.holder and message.queue in queues]
        ready = [message for message in free if max(message.due, self.down_until) <= scheduler.now]
        if ready:
            message = min(ready, key=lambda message: message.rank)
            message.holder = scheduler.process
            return message
        waits = [max(message.due, self.down_until) - scheduler.now for message in free]
        with self.changed:
            self.changed.wait(min([patience, *waits]))
        return None

    def give_back(self, message, after):
        message.holder, message.due = None, scheduler.now + after
        self.announce()

    def announce(self):
        with self.changed:
            self.changed.notify_all()

    def park(self, parked):
        self.parked.append(parked)
        life = self.life_of(Envelope.loads(parked.payload))
        self._history.note(f"parks {life or parked.job}: {parked.error}")
        if life:
            life.parkings.append((scheduler.now, parked.error.type))
        elif not self._is_of_a_refused_flow(parked):
            self._history.errors.append(f"The control message {parked.job} was parked: {parked.error}")

    def _is_of_a_refused_flow(self, parked):
        """After a day, nothing in the store tells its first message from one that has come to the wrong store."""
        return parked.error.message == MISSING_OR_REFUSED and "refused" in self._history.flow_answers.values()


class SimulatedAdapter(Adapter):
    name = "the simulated broker"

    def __init__(self, broker, *, stock):
        self._broker = broker
        self.skips_paused_queues = not stock

    def capabilities(self, queue):
        return Capabilities()

    def send(self, envelopes):
        self.resend(envelopes)

    def resend(self, envelopes, *, front=False):
        self._broker.request(lambda: self._broker.publish(envelopes, front))

    def park(self, parked):
        self._broker.request(lambda: self._broker.park(parked))

    def sweep_parked(self, visit):
        """A broker that has no store of its own must keep the readers of its failed set apart."""
        while self._broker.reader and self._broker.reader.alive:
            scheduler.sleep(0.1)
        self._broker.reader = scheduler.process
        try:
            for parked in self._broker.request(self._broker.parked.copy):
                if visit(parked):
                    self._broker.request(partial(self._remove, parked))
        finally:
            self._broker.reader = None

    def _remove(self, parked):
        self._broker.parked[:] = [other for other in self._broker.parked if other is not parked]


class StoreServer:
    """A `MemoryStore` that all processes share."""

    def __init__(self, step):
        self.data = MemoryStore()
        self.down_until = self.slow_until = 0
        self._step = step
        self._names = set()

    def request(self, method, *args, **kwargs):
        self._cross()
        answer = getattr(self.data, method)(*args, **kwargs)
        if args and isinstance(args[0], str):
            self._names.add(args[0])
        self._cross()  # so an outage may also begin after a write, and before its answer
        return answer

    def _cross(self):
        if scheduler.now < self.slow_until:
            scheduler.sleep(SLOW)
        elif scheduler.thread.busy_since is not None or scheduler.chance.random() < 0.2:
            travel()  # not each time for the threads that poll, which would take most of the simulation's time
        if scheduler.thread.busy_since is not None:
            self._step()
        if scheduler.now < self.down_until:
            raise StoreError("The store is down.")

    def contents(self):
        """By name, the data of each record and of each map's entries."""
        found = {}
        for name in sorted(self._names):
            values = [data for _, data in self.data.entries(name)]
            if (record := self.data.peek(name)) is not None:
                values.append(record)
            if values:
                found[name] = values
        return found


def _remote(method):
    return lambda store, *args, **kwargs: store.server.request(method, *args, **kwargs)


# All that `MemoryStore` implements is one request. What `Store` builds on that runs in the client, as on any store.
_REQUESTS = {
    name: _remote(name) for name, value in vars(MemoryStore).items() if inspect.isfunction(value) and name != "__init__"
}


class StoreClient(type("Requests", (Store,), _REQUESTS)):
    name = "the simulated store"

    def __init__(self, server):
        self.server = server

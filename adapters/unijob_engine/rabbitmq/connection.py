"""Connections for sending and operating.

The backends' own producers don't wait for confirms, block without limit on a frozen broker, and break after a fork
or leak a connection for each thread.
"""

import logging
import re
import select
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import amqp

from unijob._fork import PerProcess
from unijob.adapter import BackendURL
from unijob.errors import BrokerError
from unijob_engine.rabbitmq import frames
from unijob_engine.rabbitmq.address import Address
from unijob_engine.rabbitmq.compat import BufferedTransport, ConnectionWithContext
from unijob_engine.timeouts import ANSWER_TIMEOUT, CONNECT_TIMEOUT

log = logging.getLogger("unijob")

ERRORS = (amqp.exceptions.AMQPError, OSError)
_LONGEST_REST = 60.0  # firewalls forget a silent connection without telling either end
_MOMENT = 0.02  # how long a reader waits for the rest of a frame
_WARM = 0.01  # a connection that was used this recently is not checked
_KEPT = 8  # idle connections
_ALARM = "has a memory or disk alarm, and takes no messages. Free some of either, or let workers drain its queues."


Addressed = tuple[str, Any]
"""The name of a queue, and a py-amqp message for it."""


class Nacked(OSError):
    """RabbitMQ has answered for all messages of a publish, and has not taken some."""

    def __init__(self, nacked: list[Addressed], returned: list[Addressed]) -> None:
        super().__init__("the broker refused the message; a queue may be full")
        self.nacked = nacked
        self.returned = returned
        """Those whose queue is missing."""


class Connection:
    """One connection with one channel in confirm mode, for one thread at a time."""

    def __init__(self, address: Address, heartbeat: int = 0) -> None:
        host = f"[{address.host}]" if ":" in address.host else address.host
        self._connection = ConnectionWithContext(
            host=f"{host}:{address.port}",
            userid=address.user,
            password=address.password,
            login_method=address.login_method,
            authentication=_by_password(address),
            virtual_host=address.vhost,
            ssl=address.tls,
            connect_timeout=CONNECT_TIMEOUT,
            heartbeat=heartbeat,
            on_blocked=lambda *reason: self._on_alarm(True),
            on_unblocked=lambda: self._on_alarm(False),
        )
        self.blocked = False
        """Whether the broker has stopped reading from it, for a memory or disk alarm."""
        self.patient = False
        """Whether a publish waits without limit. One that is given up may still land, and must not be repeated."""
        self.channel: Any = None
        self.rested_since = 0.0
        """When it went back to the pool, by `time.monotonic`."""

    def open(self) -> None:
        self._connection.connect()
        self._transport = self._connection.transport
        self.renew_channel()

    def renew_channel(self) -> None:
        """Call it after a refusal. py-amqp opens a closed channel again by itself, but does not ask for confirms."""
        self._connection.sock.settimeout(ANSWER_TIMEOUT)
        if self.channel:
            self.channel.close()
        self.channel = self._connection.channel()
        self.channel.confirm_select()
        self.channel.events["basic_ack"].add(self._on_ack)
        self.channel.events["basic_nack"].add(self._on_nack)
        self.channel.events["basic_return"].add(self._on_return)
        self._published = 0
        self._published_before = 0
        """The count when the latest `publish` began."""
        self._unconfirmed: dict[int, Addressed] = {}
        self._nacked: list[Addressed] = []
        self._returned: list[Addressed] = []

    @property
    def server_version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._connection.server_properties.get("version", ""))[:3]))

    @contextmanager
    def side_channel(self) -> Iterator[Any]:
        """A channel for requests that may be refused, since a refusal closes the channel."""
        channel = self._connection.channel()
        try:
            yield channel
        except amqp.exceptions.ChannelError:  # after any other error, the whole connection is closed
            channel.close()
            raise
        channel.close()

    def publish(self, messages: Iterable[Addressed]) -> list[Addressed]:
        """Send each message to its queue and wait for the confirms. Returns those whose queue is missing."""
        if self.patient:
            self._connection.sock.settimeout(None)
        self._published_before = self._published
        for queue, message in messages:
            self._published += 1
            self._unconfirmed[self._published] = queue, message
            # `basic_publish` would first look for news from the broker, for each message.
            self.channel.send_method(amqp.spec.Basic.Publish, "Bssbb", (0, "", queue, True, False), message)
        while self._unconfirmed:
            self._connection.drain_events()
        if self.patient:
            self._connection.sock.settimeout(ANSWER_TIMEOUT)
        returned, self._returned = self._returned, []
        nacked, self._nacked = self._nacked, []
        if nacked:
            raise Nacked(nacked, returned)
        return returned

    def taken(self, messages: list[Addressed]) -> list[Addressed]:
        """Of the messages of a `publish` that was cut short, those that RabbitMQ had confirmed."""
        published = messages[: self._published - self._published_before]
        others = [*self._unconfirmed.values(), *self._nacked, *self._returned]
        other_ids = {message.properties.get("message_id") for _, message in others}
        return [(queue, message) for queue, message in published if message.properties["message_id"] not in other_ids]

    def has_buffered(self) -> bool:
        """Whether there is something to read that the socket does not show."""
        if isinstance(self._transport, BufferedTransport):
            return self._transport.has_a_frame()
        return bool(self._connection.sock.pending())

    def read(self) -> bool:
        """Handle one thing that the broker has said, without waiting. Returns whether there was one."""
        if not (self.has_buffered() or readable(self.fileno(), 0)):
            return False
        try:
            self._connection.drain_events(timeout=_MOMENT)  # with none, py-amqp spins on half a frame
        except TimeoutError:
            return False
        return True

    def read_all(self, on_delivery: Callable[[frames.Received], None]) -> None:
        """Handle all that the broker has said to a consumer, without waiting.

        A delivery goes to `on_delivery`, or else to its consumer's callback.
        """
        transport = self._transport
        if not isinstance(transport, BufferedTransport):
            while self.read():
                pass
            return
        transport.fill()
        while unread := transport.unread:
            found = frames.delivery_in(unread, self.channel)
            if found and found[0].consumer_tag in self.channel.callbacks:
                transport.skip(found[1])
                self._connection.bytes_recv += 1  # any traffic counts as a heartbeat
                on_delivery(found[0])
            elif not self.read():
                return

    def ack(self, delivery_tag: int) -> None:
        self._transport.write(frames.ack(self.channel.channel_id, delivery_tag))

    def beat(self) -> None:
        self._connection.heartbeat_tick()

    def fileno(self) -> int:
        return int(self._connection.sock.fileno())

    def usable(self) -> bool:
        """Whether an idle connection can be used again. It can if the broker has said nothing, not even goodbye."""
        rested = time.monotonic() - self.rested_since
        if rested < _WARM:
            return True
        if rested >= _LONGEST_REST:
            return False
        try:
            return not self.read()
        except ERRORS:
            return False

    def close(self, patience: float) -> None:
        with suppress(*ERRORS):
            if self._connection.connected:
                self._connection.sock.settimeout(patience)
                self._connection.close()
        self._connection.collect()

    def is_blocked(self) -> bool:
        """Whether an alarm is on, by all that the broker has said so far."""
        try:
            while self._connection.connected and self.read():
                pass
        except ERRORS:
            return False
        return self.blocked

    def _on_alarm(self, blocked: bool) -> None:
        self.blocked = blocked
        if blocked and self.patient:
            log.warning("RabbitMQ has a memory or disk alarm. A job waits to be stored until that ends.")

    def _on_ack(self, tag: int, multiple: bool) -> None:
        self._answered(tag, multiple)

    def _answered(self, tag: int, multiple: bool) -> list[Addressed]:
        """Stop waiting for that message, or for all up to it, and return them."""
        tags = [each for each in self._unconfirmed if each <= tag] if multiple else [tag]
        return [self._unconfirmed.pop(each) for each in tags if each in self._unconfirmed]

    def _on_nack(self, tag: int, multiple: bool) -> None:
        self._nacked += self._answered(tag, multiple)

    def _on_return(self, error: Exception, exchange: str, queue: str, message: Any) -> None:
        self._returned.append((queue, message))


class ConnectionPool:
    """The connections of one adapter. Nobody waits for one: when none is idle, another is opened."""

    def __init__(self, url: BackendURL, addresses: Sequence[Address], on_lost_touch: Callable[[], None]) -> None:
        """`on_lost_touch` is called whenever the broker may have restarted unseen, and so may have come back empty."""

        def none_yet() -> deque[Connection]:
            on_lost_touch()  # what a forked child knows of the broker may be old
            return deque()

        self._url = url
        self._addresses = deque(addresses)
        self._on_lost_touch = on_lost_touch
        self._idle = PerProcess(none_yet)
        self._blocked = PerProcess[deque[Connection]](deque)
        weakref.finalize(self, _close_all, self._idle)

    def require_no_alarm(self) -> None:
        """Refuse a send at once during an alarm, in which it would time out and yet land afterwards."""
        blocked = self._blocked.get()
        while connection := _pop(blocked):
            if connection.is_blocked():
                blocked.append(connection)
                raise BrokerError(f"{self._url} {_ALARM}")
            connection.close(patience=0.05)

    @contextmanager
    def acquire(self, *, patient: bool = False) -> Iterator[Connection]:
        idle = self._idle.get()
        with self._url.translating(*ERRORS):
            connection = self._first_usable(idle) or self._open()
            connection.patient = patient
            try:
                yield connection
            except BaseException as error:
                if isinstance(error, TimeoutError) and connection.is_blocked():
                    self._blocked.get().append(connection)  # it will hear when the alarm ends
                    raise BrokerError(f"{self._url} {_ALARM}") from None
                connection.close(patience=0.05)
                self._on_lost_touch()
                raise
        if len(idle) < _KEPT:
            connection.rested_since = time.monotonic()
            idle.append(connection)
        else:
            connection.close(patience=0.5)

    def _first_usable(self, idle: deque[Connection]) -> Connection | None:
        while connection := _pop(idle):
            if connection.usable():
                return connection
            connection.close(patience=0.05)
            self._on_lost_touch()
        return None

    def _open(self) -> Connection:
        """A host may name several nodes. The one that answers stays first."""
        untried = len(self._addresses)
        while True:
            untried -= 1
            connection = Connection(self._addresses[0])
            try:
                connection.open()
                return connection
            except BaseException as error:
                connection.close(patience=0.05)
                self._addresses.rotate(-1)
                if untried == 0 or not isinstance(error, ERRORS):
                    raise


def _by_password(address: Address) -> list[Any] | None:
    """Left to choose, py-amqp picks EXTERNAL wherever the server offers it, even with no certificate to show."""
    has_certificate = isinstance(address.tls, dict) and address.tls.get("certfile")
    if address.login_method or has_certificate:
        return None
    return [amqp.sasl.PLAIN(address.user, address.password), amqp.sasl.AMQPLAIN(address.user, address.password)]


def readable(descriptor: int, seconds: float) -> bool:
    if sys.platform == "win32":  # elsewhere, select refuses high descriptors
        return bool(select.select([descriptor], [], [], seconds)[0])
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _pop(connections: deque[Connection]) -> Connection | None:
    try:
        return connections.pop()
    except IndexError:  # asking first would race with other threads
        return None


def _close_all(idle: PerProcess[deque[Connection]]) -> None:
    for connection in idle.peek() or ():
        connection.close(patience=0.2)

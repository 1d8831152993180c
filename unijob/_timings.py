"""The waits that recovery depends on. They are one object, so that a test can scale them together."""

from dataclasses import dataclass, fields


@dataclass
class Timings:
    """All are in seconds."""

    lease: float = 15.0
    """How long a running job, a limit's slot or a lock is held after its last renewal."""
    renew: float = 2.0
    """How often a holder renews its lease."""
    grace: float = 6.0
    """How long the holder of an expired lease has to renew it. An outage, a pause or a clock step expires them all."""
    slot_grace: float = 3.5
    """The same for a limit's slot. It is shorter, since a killed worker's job may wait for both."""
    silence: float = 300.0
    """How long a process that is seen to live may fail to renew its leases, as when its job holds the GIL."""
    wake: float = 4.0
    """How often jobs that wait for a limit are looked after."""
    redelivery: float = 4.0
    """How long a message that RabbitMQ redelivered waits for word from the worker that had it."""
    store_retry: float = 5.0
    """How long a job or a result waits on the broker while the store is down."""
    reconnect: float = 1.0
    """The pause after a failed request."""
    settle: float = 30.0
    """How long a stopping worker keeps trying to store an outcome."""

    def scale(self, factor: float) -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(self, field.name) * factor)


timings = Timings()

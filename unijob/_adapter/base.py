"""The class that every adapter extends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from unijob._adapter.capabilities import Capabilities
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked

T = TypeVar("T")


class Adapter(ABC):
    """An adapter moves envelopes for one backend, and decides nothing.

    Three methods make one. The others here are hints with a default, and optional protocols say what else it may do.
    An adapter that is chosen by URL is built as `cls(url, prefix)`, and must not touch the network there.
    """

    name: str
    """It is shown in messages, so it holds no password."""

    in_caller = False
    """Whether `send` runs the job."""

    in_process = False
    """Whether its jobs live and die with this process."""

    shares_callers_state = False
    """Whether its jobs run on a thread whose connections belong to somebody else."""

    skips_paused_queues = False
    """Whether its `work` takes messages only from `Worker.unpaused()`. Otherwise a paused job waits in the store."""

    batch_size = 500
    """The most envelopes that `send` gets at once."""

    store_scope = ""
    """What tells this application from others that imply the same store, such as a host's key prefix."""

    @abstractmethod
    def capabilities(self, queue: str) -> Capabilities:
        """Say which options are honoured on that queue."""

    @abstractmethod
    def send(self, envelopes: Sequence[Envelope]) -> None:
        """Hand the jobs to the broker, in order, and return once it has confirmed them all.

        It is called from any thread, and after a fork. It raises `BrokerError` within 10 s when the broker doesn't
        answer, and `SendRefused` when the broker says no.
        """

    @abstractmethod
    def park(self, parked: Parked) -> None:
        """Add a record to the failed set."""

    def around_call(self, envelope: Envelope, accept: Callable[[Envelope], T]) -> T:
        """Let a host's own code see the call of a job, in the caller's context, and return what `accept` returns.

        Call `accept` once, with `envelope.with_headers(...)` for whatever the host adds to its messages. It may send
        the job now, later or never. Every message for the job then has to hold `envelope.host_headers()`. To
        refuse the job, raise instead. The envelope is not encrypted yet, so show others only `sealed(envelope)`.
        """
        return accept(envelope)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        """Send jobs that were accepted earlier, such as retries. With `front`, they go ahead of their queue.

        A job that goes to the front also passes those that went there before it. A full broker should still take
        these, and one that is slow to confirm should be waited for.
        """
        self.send(envelopes)

    def worker_command(self, queues: Sequence[str]) -> str | None:
        """Give the stock command that serves these queues, for an adapter whose jobs don't run by `unijob worker`."""
        return None

    def risks(self, queues: Sequence[str]) -> list[str]:
        """List each way in which this set-up can lose a job, with the setting that mends it. It may ask the broker."""
        return []

    def store(self) -> str | Callable[[], object] | None:
        """Say where the store is by default, as a SQLAlchemy URL or a function that gives a Redis client.

        A broker that lives in this process, as a test's does, says "memory://".
        """
        return None

    def store_key_prefix(self) -> str:
        """Give what the keys of a store on that Redis client start with. It may ask the broker."""
        return ""

    def full_name(self) -> str:
        """Give `name` with whatever that leaves out of the broker's address. It does not touch the network."""
        return self.name

    def place(self) -> Hashable:
        """Give a value that is equal for two adapters that hold the same jobs. It may look a host's name up."""
        return self.name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

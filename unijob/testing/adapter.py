"""The adapter behind `JobQueue`."""

from collections.abc import Sequence

from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import Capabilities
from unijob._execute.deliver import deliver
from unijob._middleware import handler_for
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked


class TestAdapter(Adapter):
    """A broker in two lists. The features use it as they use any other, with their own control messages."""

    __test__ = False  # pytest would collect it for its name
    name = "the test's job queue"
    in_process = True
    shares_callers_state = True

    def __init__(self) -> None:
        self.can = Capabilities()
        self.waiting: list[Envelope] = []
        self.parked: list[Parked] = []

    @property
    def jobs(self) -> list[Envelope]:
        """The waiting messages, without the features' control messages."""
        return [message for message in self.waiting if not handler_for(message)]

    def capabilities(self, queue: str) -> Capabilities:
        return self.can

    def send(self, envelopes: Sequence[Envelope]) -> None:
        for envelope in envelopes:
            if handler_for(envelope) and not envelope.run_at:
                # This starts a flow. A test expects to see its first members without a `drain`.
                deliver(self, envelope.dumps(), envelope.queue)
            else:
                self.resend([envelope])

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        for envelope in envelopes:
            self.waiting.append(Envelope.loads(envelope.dumps()))

    def park(self, parked: Parked) -> None:
        self.parked.append(parked)

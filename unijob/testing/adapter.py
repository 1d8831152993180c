"""The adapter behind `JobQueue`."""

from collections.abc import Sequence

from unijob._adapter.base import Adapter
from unijob._adapter.capabilities import Capabilities
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked


class TestAdapter(Adapter):
    __test__ = False
    name = "the test's job queue"
    shares_callers_state = True

    def __init__(self) -> None:
        self.can = Capabilities()
        self.waiting: list[Envelope] = []
        self.parked: list[Parked] = []

    def capabilities(self, queue: str) -> Capabilities:
        return self.can

    def send(self, envelopes: Sequence[Envelope]) -> None:
        self.waiting += [Envelope.loads(envelope.dumps()) for envelope in envelopes]

    def park(self, parked: Parked) -> None:
        self.parked.append(parked)

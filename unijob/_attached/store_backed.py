"""The base of an adapter for a broker that can only publish and deliver."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property

from unijob._adapter.base import Adapter
from unijob._adapter.protocols import Visit
from unijob._attached.holding import Holding
from unijob._serialization.envelope import Envelope
from unijob._serialization.parked import Parked
from unijob.errors import BrokerError, ConfigurationError


class StoreBackedAdapter(Adapter):
    """The configured store keeps its delayed and parked jobs. Its workers have to call `start_background`."""

    batch_size = 1

    host: str
    """This name is the same in all processes of one application, and differs from other applications'."""

    @abstractmethod
    def publish(self, envelope: Envelope) -> None:
        """Put a job that is due on its queue."""

    @cached_property
    def holding(self) -> Holding:
        holding = Holding.of(self, self.host, lambda envelope, front: self.publish(envelope))
        if holding:
            return holding
        raise ConfigurationError(
            f"{self.name} cannot keep delayed and failed jobs, so they need a store; give configure(store=URL), of a "
            "Redis or a database. In tests, use the job_queue fixture or inline://."
        )

    def send(self, envelopes: Sequence[Envelope]) -> None:
        _one_by_one(envelopes, self._send)

    def _send(self, envelope: Envelope) -> None:
        if not self.holding.delay(envelope):
            self.publish(envelope)

    def resend(self, envelopes: Sequence[Envelope], *, front: bool = False) -> None:
        _one_by_one(envelopes, self.holding.resend)

    def park(self, parked: Parked) -> None:
        self.holding.park(parked)

    def sweep_parked(self, visit: Visit) -> None:
        self.holding.sweep_parked(visit)

    def find_parked(self, id: str, visit: Visit) -> None:
        self.holding.find_parked(id, visit)

    def parked_page(self, after: str, most: int) -> tuple[list[Parked], str]:
        return self.holding.parked_page(after, most)

    def promote_due(self) -> None:
        self.holding.promote_due()


def _one_by_one(envelopes: Sequence[Envelope], send: Callable[[Envelope], None]) -> None:
    for position, envelope in enumerate(envelopes):
        try:
            send(envelope)
        except BrokerError as error:
            error.confirmed = frozenset(sent.id for sent in envelopes[:position])
            raise

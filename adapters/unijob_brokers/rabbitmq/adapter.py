"""A RabbitMQ set-up from a URL."""

from dataclasses import replace

from unijob.adapter import BackendURL
from unijob_brokers.owned import OwnedAdapter
from unijob_brokers.rabbitmq.address import Address
from unijob_brokers.rabbitmq.queues import RabbitMQQueues
from unijob_brokers.rabbitmq.topology import Topology


class RabbitMQAdapter(OwnedAdapter, RabbitMQQueues):
    can = replace(OwnedAdapter.can, supplied=OwnedAdapter.can.supplied - {"priority"})

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        OwnedAdapter.__init__(self, url, prefix)
        RabbitMQQueues.__init__(self, url, Address.of(url), Topology(self.namespace))

    def shares_prefetch(self) -> bool:
        """Whether one prefetch limit can cover all of a channel's consumers."""
        with self._links.lend() as link:
            return link.server_version < (4,)

    def destroy(self) -> None:
        with self._alone() as link:
            self.topology.delete(link, self._directory(link))

"""Running a Dramatiq application's own actors on any backend."""

from dramatiq import Broker
from dramatiq.brokers.stub import StubBroker

from unijob.adapter import Bridging, require_version
from unijob.errors import ConfigurationError
from unijob_dramatiq.bridging import publishing
from unijob_dramatiq.bridging.mapping import DramatiqBridge


def bridge(broker: Broker) -> None:
    """Send this broker's messages to unijob's backend, and run them there. Actors and callers stay as they are.

        unijob.configure("rq+redis://localhost:6379/0")
        unijob_dramatiq.bridge(broker)

    Call it in every process. Results stay in their backend. A `StubBroker` is left alone, so that tests work as before.
    """
    if not isinstance(broker, Broker):
        raise ConfigurationError(f"bridge takes a Dramatiq broker, and was given a {type(broker).__name__}.")
    require_version("unijob_dramatiq.bridge", dramatiq="1.17")
    if not isinstance(broker, StubBroker):
        publishing.intercept(broker, Bridging(DramatiqBridge(broker)))

"""What an adapter may need of the settings in force."""

from unijob._config.settings import settings
from unijob._serialization.envelope import Envelope


def sealed(envelope: Envelope) -> Envelope:
    """The envelope as a broker gets it, which is encrypted if there are keys."""
    return settings().keys.seal(envelope)


def queue_prefix() -> str | None:
    """The `queue_prefix` of `configure`. An adapter that is chosen by URL is given it instead."""
    return settings().queue_prefix

import unijob
from unijob.adapter import Adapter, Capabilities


class Recording(Adapter):
    """Keeps what the core hands it, for tests of the core alone."""

    name = "recording"

    def __init__(self, **capabilities):
        self.can = Capabilities(**capabilities)
        self.sent = []
        self.parked = []

    def capabilities(self, queue):
        return self.can

    def send(self, envelopes):
        self.sent += envelopes

    def park(self, parked):
        self.parked.append(parked)


def record(settings=(), **capabilities):
    adapter = Recording(**capabilities)
    unijob.configure(adapter, **dict(settings))
    return adapter

"""What holds for every set-up that unijob builds from a URL."""

from unijob.adapter import Adapter, BackendURL, Capabilities


class ManagedAdapter(Adapter):
    """unijob owns the settings, so every option is available, in a namespace that nothing else uses."""

    can = Capabilities(queue_order="fair", supplied=frozenset({"priority", "delay", "timeout", "retry"}))

    def __init__(self, url: BackendURL, prefix: str | None) -> None:
        self.url = url
        self.name = str(url)
        # A prefix has no colon, and one follows the namespace in every name, so no two namespaces overlap.
        self.namespace = ".".join(filter(None, ["unijob", url.backend, prefix]))

    def capabilities(self, queue: str) -> Capabilities:
        return self.can

"""What holds for every set-up from a URL. unijob owns its settings, so it has every option."""

from unijob.adapter import BackendURL, Capabilities

CAPABILITIES = Capabilities(queue_order="fair", supplied=frozenset({"priority", "delay", "timeout", "retry"}))


def namespace_of(url: BackendURL, prefix: str | None) -> str:
    """A prefix has no colon, and one follows the namespace in every name, so no two namespaces overlap."""
    return ".".join(filter(None, ["unijob", url.backend, prefix]))

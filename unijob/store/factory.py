"""Opening a store. Nothing here touches the network."""

from unijob._adapter.base import Adapter
from unijob._adapter.url import BackendURL
from unijob.errors import ConfigurationError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore


def implied_by(adapter: Adapter, prefix: str | None) -> Store | None:
    """Return the store on the backend's own server or file, if it can have one there."""
    store: Store
    where = adapter.store()
    if callable(where):
        from unijob.store.redis import RedisStore

        store = RedisStore(adapter.name, BackendURL("redis://"), _namespace(prefix), where, adapter.store_key_prefix)
    elif where == "memory://":
        store = MemoryStore()
    elif where:
        store = from_url(where, prefix)
    else:
        return MemoryStore() if adapter.in_process else None
    store.scope = adapter.store_scope
    return store


def _namespace(prefix: str | None) -> str:
    return ".".join(filter(None, ["unijob-store", prefix]))


def from_url(text: object, prefix: str | None) -> Store:
    if not isinstance(text, str) or "://" not in text:
        raise ConfigurationError("store is a URL, such as redis://localhost:6379/0 or sqlite:///store.db.")
    url, namespace = BackendURL(text), _namespace(prefix)
    try:
        if url.scheme in ("redis", "rediss", "unix", "redis+socket"):
            from unijob.store.redis import RedisStore

            return RedisStore.at(url, namespace)
        if url.scheme in ("sqlite", "sqlite+pysqlite"):
            from unijob.store.sqlite import SqliteStore

            return SqliteStore(url, namespace)
        from unijob.store.sql import SqlStore

        return SqlStore(url, namespace)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f'A store on {url.scheme}:// needs the package {error.name!r}. Run: pip install "unijob[store]"'
        ) from error

"""Which store the settings lead to."""

from weakref import WeakKeyDictionary

from unijob._adapter.base import Adapter
from unijob._adapter.url import BackendURL
from unijob._config.settings import Settings, settings
from unijob.errors import ConfigurationError
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

_opened: WeakKeyDictionary[Settings, Store | None] = WeakKeyDictionary()


def find(current: Settings | None = None) -> Store | None:
    """It touches no network."""
    current = current or settings()
    return _opened[current] if current in _opened else _opened.setdefault(current, _open(current))


def required(who: str) -> Store:
    if not (store := find()):
        raise ConfigurationError(f"{who} needs a store. {why_none()}")
    return store


def why_none() -> str:
    lacks = "With several backends, none is implied" if settings().backends else f"{settings().adapter.name} has none"
    return f'{lacks}; give configure(store="redis://..."), or a SQLAlchemy URL.'


def implied_by(adapter: Adapter, prefix: str | None) -> Store | None:
    store: Store
    if callable(where := adapter.store()):
        from unijob.store.redis import RedisStore

        store = RedisStore(adapter.name, BackendURL("redis://"), _namespace(prefix), where)
    elif where:
        store = _from_url(where, _namespace(prefix))
    else:
        return MemoryStore() if adapter.in_process else None
    store.scope = adapter.store_scope
    return store


def _open(current: Settings) -> Store | None:
    if current.in_a_test:
        return MemoryStore()
    if current.store is not None:
        return _from_url(current.store, _namespace(current.queue_prefix))
    return None if current.backends else implied_by(current.adapter, current.queue_prefix)


def _namespace(prefix: str | None) -> str:
    return ".".join(filter(None, ["unijob-store", prefix]))


def _from_url(text: object, namespace: str) -> Store:
    if not isinstance(text, str) or "://" not in text:
        raise ConfigurationError("store is a URL, such as redis://localhost:6379/0 or sqlite:///store.db.")
    url = BackendURL(text)
    try:
        if url.scheme in ("redis", "rediss", "unix", "redis+socket"):
            from unijob.store.redis import from_url

            return from_url(url, namespace)
        from unijob.store.sql import SqlStore

        return SqlStore(url, namespace)
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f'A store on {url.scheme}:// needs the package {error.name!r}. Run: pip install "unijob[store]"'
        ) from error

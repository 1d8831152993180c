"""Finding the adapter for a URL, through the `unijob.adapters` entry points."""

from collections.abc import Collection
from difflib import get_close_matches

from unijob._adapter.base import Adapter
from unijob._adapter.url import BackendURL
from unijob._adapter.versions import require_version
from unijob.errors import ConfigurationError, suggestion

# The same as attaching needs. The engine writes Dramatiq's and Huey's messages without those packages.
_FROM_A_URL = {"celery": {"celery": "5.3"}, "rq": {"rq": "1.16"}}

_OTHER_NAMES = {
    "postgres": "postgresql",
    "psql": "postgresql",
    "mariadb": "mysql",
    "rabbitmq": "amqp",
    "pyamqp": "amqp",
    "valkey": "redis",
    "valkeys": "rediss",
    "sqlite3": "sqlite",
}
_WITHOUT_THAT_URL = {
    "postgresql": 'For PostgreSQL, write procrastinate+postgresql://, and run: pip install "unijob[procrastinate]"',
    "sqs": "For Amazon SQS, attach to a Celery app on it, and name a Redis or a database for delayed and failed jobs: "
    "configure(unijob_celery.CeleryAdapter(app), store=URL).",
    "sentinel": "For Redis Sentinel, attach to a queue that uses it: configure(unijob_celery.CeleryAdapter(app)).",
    "mysql": "MySQL can be the store=, but not the queue. With no other server, use huey+sqlite:///jobs.db.",
    "memory": "Use thread:// to run jobs in this process, or the job_queue fixture in tests.",
}
_ATTACHING = {
    "celery": "unijob_celery.CeleryAdapter(app)",
    "dramatiq": "unijob_dramatiq.DramatiqAdapter(broker)",
    "huey": "unijob_huey.HueyAdapter(huey)",
}
_USUAL = (
    "A URL names a backend and its broker, such as celery+redis://, dramatiq+amqp://, procrastinate+postgresql:// "
    "or huey+sqlite:///jobs.db."
)
_A_TYPO = 0.85  # how alike two schemes are, from 0 to 1, when one is a misspelling of the other


def open_url(text: str, prefix: str | None) -> Adapter:
    from importlib.metadata import entry_points

    url = BackendURL(text)
    found = {entry.name: entry for entry in entry_points(group="unijob.adapters")}
    if url.scheme not in found:
        raise ConfigurationError(_unknown_scheme(url.scheme, found))
    entry = found[url.scheme]
    try:
        if entry.module.startswith("unijob_") and url.backend in _FROM_A_URL:
            require_version(f"{url.scheme}://", **_FROM_A_URL[url.backend])
        adapter: Adapter = entry.load()(url, prefix)
    except ModuleNotFoundError as error:
        is_our_adapter = entry.dist is not None and entry.dist.name == "unijob"
        package = f"unijob[{url.backend}]" if is_our_adapter else error.name
        raise ConfigurationError(
            f'{url.scheme}:// needs the package {error.name!r}, which is not installed. Run: pip install "{package}"'
        ) from error
    return adapter


def _unknown_scheme(scheme: str, known: Collection[str]) -> str:
    """Say what to do, for the backend and the broker that the scheme seems to mean."""
    words = [_OTHER_NAMES.get(word, word) for word in scheme.split("+")]
    missing = f"No backend has the scheme {scheme}://."
    for word in words:
        if word in _WITHOUT_THAT_URL:
            return f"{missing} {_WITHOUT_THAT_URL[word]}"
    if "+".join(words) in known:
        return f"{missing} Write {'+'.join(words)}://."
    if len(words) == 1 and (completions := _schemes_with(words[0], known)):
        return f"{scheme}:// is half of a scheme: name both backend and broker. Use one of {completions}"
    is_a_typo = bool(get_close_matches(scheme, known, cutoff=_A_TYPO))
    if len(words) == 2 and _schemes_with(words[0], known):
        backend, broker = words
        if on_that_broker := _schemes_with(broker, known):
            return f"{missing} On that broker, use one of {on_that_broker}"
        if backend in _ATTACHING and not is_a_typo:
            return (
                f"{missing} Use one of {_schemes_with(backend, known)}. For another broker, attach to your own "
                f"queue: configure({_ATTACHING[backend]}, store=URL)."
            )
    return f"{missing}{suggestion(scheme, known)} {_USUAL}"


def _schemes_with(word: str, known: Collection[str]) -> str:
    return ", ".join(sorted(f"{name}://" for name in known if word in name.split("+", 1)))

"""`configure`, and the settings in force."""

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Never

from unijob._adapter.base import Adapter
from unijob._config.adapters import open_url
from unijob._job import checks, options
from unijob._job.options import DEFAULT_BACKEND, GivenOptions, Options
from unijob._runtime import runtime
from unijob._serialization.encryption import Keys
from unijob.errors import ConfigurationError, suggestion
from unijob.store import factory
from unijob.store.base import Store
from unijob.store.memory import MemoryStore

log = logging.getLogger("unijob")

_MIB = 1024 * 1024


@dataclass(eq=False)
class Settings:
    backend: str | Adapter | None = field(default=None, repr=False)
    backends: Mapping[str, str | Adapter] = field(default_factory=dict, repr=False)
    store: str | None = field(default=None, repr=False)
    queue_prefix: str | None = None
    overrides: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    queues: Sequence[str] = ()
    max_size: int = _MIB
    keys: Keys = field(default_factory=Keys, repr=False)
    log_arguments: bool = False
    _max_size_is_given: bool = False
    _opened: dict[str, Adapter] = field(default_factory=dict, init=False, repr=False)

    @property
    def given(self) -> str | Adapter | None:
        """The default backend as it was named: by `--url`, else `configure`, else UNIJOB_URL."""
        for named in (runtime[Config].overridden, self.backend):
            if named is not None:
                return named
        return os.environ.get("UNIJOB_URL", "").strip() or None

    @property
    def chosen(self) -> str | Adapter | None:
        """The default backend: the one that was named, or else the queue that a framework finds in its project."""
        find_host = runtime[Config].find_host
        if self.given is None and find_host:
            return find_host()
        return self.given

    @property
    def has_a_backend(self) -> bool:
        return self.backend is not None or self.chosen is not None or bool(self.backends)

    @property
    def in_a_test(self) -> bool:
        """Whether a test's queue stands in for every backend, and for the store."""
        return isinstance(runtime[Config].overridden, Adapter)

    @property
    def names(self) -> list[str]:
        """These are the names of the configured backends."""
        if self.chosen is None:
            return list(self.backends)
        return [DEFAULT_BACKEND, *self.backends]

    @property
    def adapter(self) -> Adapter:
        return self.named(DEFAULT_BACKEND)

    def named(self, name: str) -> Adapter:
        """Return the adapter of a backend, which is made at its first use."""
        if name not in self._opened:
            self.require_backend(name)
            if self.backend is None and runtime[Config].overridden is None:
                _require_djangos_app()
            given = self.chosen if name == DEFAULT_BACKEND or self.in_a_test else self.backends[name]
            adapter = given if isinstance(given, Adapter) else self.open("inline://" if given is None else given)
            # setdefault is atomic: of two threads that race here, both go on with the same adapter.
            if self._opened.setdefault(name, adapter) is adapter and given is None:
                log.warning("No backend is configured, so jobs run inline. Call unijob.configure or set UNIJOB_URL.")
        return self._opened[name]

    @cached_property
    def opened_store(self) -> Store | None:
        if self.in_a_test:
            return MemoryStore()
        if self.store is not None:
            return factory.from_url(self.store, self.queue_prefix)
        return None if self.backends else factory.implied_by(self.adapter, self.queue_prefix)

    def store_if_any(self) -> Store | None:
        """For what works without a store too. One that is wrongly configured is left to those who need it."""
        try:
            return self.opened_store
        except ConfigurationError:
            return None

    def require_store(self, who: str) -> Store:
        if not self.opened_store:
            raise ConfigurationError(f"{who} needs a store. {self.why_no_store()}")
        return self.opened_store

    def why_no_store(self) -> str:
        lacks = "With several backends, none is implied" if self.backends else f"{self.adapter.name} has none"
        return f'{lacks}; give configure(store="redis://..."), or a SQLAlchemy URL.'

    def open(self, url: str) -> Adapter:
        return open_url(url, self.queue_prefix)

    def require_backend(self, name: str) -> None:
        known = [DEFAULT_BACKEND, *self.backends]
        if name not in known:
            shown = "that URL" if "://" in name else repr(name)
            raise ConfigurationError(
                f"No backend is named {shown}.{suggestion(name, known)} Configured: {', '.join(known)}. "
                "Name a new one in configure(backends={...})."
            )

    def largest_envelope(self, *, bridged: bool) -> float:
        """The default limit does not hold for a host's own messages, which its old broker took."""
        return self.max_size if self._max_size_is_given or not bridged else math.inf

    def overridden_options(self, job: str) -> list[str]:
        return [
            option for pattern, changes in self.overrides.items() if fnmatchcase(job, pattern) for option in changes
        ]

    def names_queue(self, queue: str, job: str) -> bool:
        """Whether `queues` or an override names the queue. So does an override's function that computes the job's."""
        if queue in self._overridden_queues or any(fnmatchcase(queue, pattern) for pattern in self.queues):
            return True
        return any(
            callable(changes.get("queue")) and fnmatchcase(job, pattern) for pattern, changes in self.overrides.items()
        )

    @cached_property
    def _overridden_queues(self) -> set[str]:
        return {queue for changes in self.overrides.values() for queue in Options(**changes).named_queues()}

    def override(self, job: str, declared: Options) -> Options:
        for pattern, changes in self.overrides.items():
            if fnmatchcase(job, pattern):
                declared = replace(declared, **changes)
        return declared


@dataclass
class Config:
    settings: Settings = field(default_factory=Settings)
    overridden: str | Adapter | None = field(default=None, repr=False)
    find_host: Callable[[], Adapter | None] | None = None


def settings() -> Settings:
    return runtime[Config].settings


def override_backend(backend: str | Adapter | None) -> str | Adapter | None:
    """Use this backend whatever `configure` says, for `--url` or a test. Returns the one before."""
    config = runtime[Config]
    earlier, config.overridden, config.settings = config.overridden, backend, replace(config.settings)
    return earlier


def find_host_with(find: Callable[[], Adapter | None]) -> None:
    """Let a framework give the backend where none is named. If it raises a ConfigurationError, so does `enqueue`."""
    config = runtime[Config]
    config.find_host = find
    if config.settings.given is None:  # it may have settled on running jobs inline
        config.settings = replace(config.settings)


def configure(
    backend: str | Adapter | None = None,
    *,
    backends: Mapping[str, str | Adapter] | None = None,
    store: str | None = None,
    queue_prefix: str | None = None,
    queues: Sequence[str] = (),
    overrides: Mapping[str, GivenOptions] | None = None,
    max_size: int | None = None,
    keys: Sequence[str | bytes] = (),
    log_arguments: bool = False,
    **misspelt: Never,
) -> None:
    """Choose the backend and the host's settings. Each call replaces the last, and none touches the network.

        unijob.configure("celery+redis://localhost:6379/0", overrides={"thumbs.*": {"queue": "images"}})

    Without `backend`, the URL comes from UNIJOB_URL. `backends` names further ones, for the `backend` option.
    `store` is a Redis or SQLAlchemy URL, for limits, schedules and results. `queue_prefix` keeps applications on one
    broker apart. `queues` names further queues, or globs for computed ones. `overrides` sets the options of the jobs
    whose names match each glob. `max_size` is the limit for one envelope, in bytes, and 1 MiB unless given. `keys`
    are Fernet keys, newest first, to encrypt jobs with.
    """
    checks.known(misspelt, [each.name for each in fields(Settings) if not each.name.startswith("_")], "configure")
    if not isinstance(backend, str | Adapter | None):
        raise ConfigurationError(f"configure takes a URL or an adapter, and was given a {type(backend).__name__}.")
    if max_size is not None and (type(max_size) is not int or max_size < 1):
        raise ConfigurationError(f"max_size={max_size!r} is not a size; give a number of bytes.")
    if keys is None:  # an unset variable must not switch encryption off
        raise ConfigurationError("keys=None is not a Fernet key; is a variable unset? For no encryption, leave it out.")
    others = _backends(backends)
    places = [backend, *others.values()]
    if store:
        places.append(store)
    new = Settings(
        backend=backend,
        backends=others,
        store=store,
        queue_prefix=_prefix(queue_prefix, places),
        overrides=_overrides(overrides),
        queues=_queues(queues or ()),
        max_size=max_size or _MIB,
        _max_size_is_given=max_size is not None,
        keys=Keys([keys] if isinstance(keys, str | bytes) else keys),
        log_arguments=checks.flag("log_arguments", log_arguments),
    )
    # A bad URL fails here, and not at the first enqueue.
    if new.given is not None:
        new.named(DEFAULT_BACKEND)
    for name in others:
        new.named(name)
    for changes in new.overrides.values():
        if isinstance(changes.get("backend"), str):
            new.require_backend(changes["backend"])
    if store is not None:
        new.require_store("store=")
    runtime[Config].settings = new


def _require_djangos_app() -> None:
    """Without the app, nothing would read the setting, and jobs would run inside the request."""
    if runtime[Config].find_host:  # a library has installed the integration
        return
    theirs = getattr(sys.modules.get("django.conf"), "settings", None)
    if theirs is None or not (theirs.configured and getattr(theirs, "UNIJOB", None)):
        return
    if not any(app.startswith("unijob.contrib.django") for app in theirs.INSTALLED_APPS):
        raise ConfigurationError(
            'The UNIJOB setting is read only with "unijob.contrib.django" in INSTALLED_APPS; add it.'
        )


def _backends(backends: object) -> dict[str, str | Adapter]:
    backends = {} if backends is None else backends
    if not isinstance(backends, Mapping) or not all(
        isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) and isinstance(given, str | Adapter)
        for name, given in backends.items()
    ):
        raise ConfigurationError('backends maps plain names to URLs or adapters: {"new": "rq+redis://localhost"}.')
    if DEFAULT_BACKEND in backends:
        raise ConfigurationError('The backend "default" is configure\'s first argument; give the others new names.')
    return dict(backends)


def _prefix(prefix: object, given: Sequence[object]) -> str | None:
    if prefix is None or prefix == "":
        return None
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", prefix):
        raise ConfigurationError(f"queue_prefix={prefix!r} is not a prefix; use up to 64 letters, digits and _ - .")
    if all(isinstance(each, Adapter) for each in given):
        raise ConfigurationError("queue_prefix needs a URL: an adapter that you build has its own queue names.")
    return prefix


def _queues(queues: object) -> list[str]:
    return [
        entry if isinstance(entry, str) and is_glob(entry) else checks.queue(entry) for entry in checks.several(queues)
    ]


def _overrides(overrides: object) -> dict[str, dict[str, Any]]:
    overrides = {} if overrides is None else overrides
    if not isinstance(overrides, Mapping) or not all(
        isinstance(pattern, str) and isinstance(given, Mapping) for pattern, given in overrides.items()
    ):
        raise ConfigurationError('overrides maps globs of job names to options: {"thumbs.*": {"queue": "images"}}.')
    return {pattern: options.read(given, f"overrides[{pattern!r}]") for pattern, given in overrides.items()}


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")

"""`configure`, and the settings in force."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Never

from unijob._config import checks, options
from unijob._config.adapters import open_url
from unijob._config.options import GivenOptions, Options
from unijob._seam.base import Adapter
from unijob._wire.sealing import Keys
from unijob.errors import ConfigurationError

log = logging.getLogger("unijob")

_MIB = 1024 * 1024


@dataclass(eq=False)
class Settings:
    backend: str | Adapter | None = field(default=None, repr=False)
    queue_prefix: str | None = None
    overrides: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    queues: Sequence[str] = ()
    max_size: int = _MIB
    keys: Keys = field(default_factory=Keys, repr=False)
    log_arguments: bool = False
    _opened: dict[str, Adapter] = field(default_factory=dict, init=False, repr=False)

    @property
    def chosen(self) -> str | Adapter | None:
        """The backend as it was named: by `--url`, else `configure`, else UNIJOB_URL."""
        for named in (_imposed, self.backend):
            if named is not None:
                return named
        return os.environ.get("UNIJOB_URL", "").strip() or None

    @property
    def adapter(self) -> Adapter:
        if not self._opened:
            adapter = self._open()
            # setdefault is atomic: of two threads that race here, both go on with the same adapter.
            if self._opened.setdefault("default", adapter) is adapter and self.chosen is None:
                log.warning("No backend is configured, so jobs run inline. Call unijob.configure or set UNIJOB_URL.")
        return self._opened["default"]

    def _open(self) -> Adapter:
        chosen = self.chosen
        if isinstance(chosen, Adapter):
            return chosen
        return open_url("inline://" if chosen is None else chosen, self.queue_prefix)

    def override(self, job: str, declared: Options) -> Options:
        for pattern, changes in self.overrides.items():
            if fnmatchcase(job, pattern):
                declared = replace(declared, **changes)
        return declared


_settings = Settings()
_imposed: str | Adapter | None = None


def settings() -> Settings:
    return _settings


def impose(backend: str | Adapter | None) -> str | Adapter | None:
    """Use this backend whatever `configure` says, for `--url` or a test. Returns the one imposed before."""
    global _imposed, _settings
    earlier, _imposed, _settings = _imposed, backend, replace(_settings)
    return earlier


def configure(
    backend: str | Adapter | None = None,
    *,
    queue_prefix: str | None = None,
    queues: Sequence[str] = (),
    overrides: Mapping[str, GivenOptions] | None = None,
    max_size: int = _MIB,
    keys: Sequence[str | bytes] = (),
    log_arguments: bool = False,
    **misspelt: Never,
) -> None:
    """Choose the backend and the host's settings. Each call replaces the last, and none touches the network.

        unijob.configure("celery+redis://localhost:6379/0", overrides={"thumbs.*": {"queue": "images"}})

    Without `backend`, the URL comes from UNIJOB_URL. `queue_prefix` keeps applications on one broker apart.
    `queues` names further queues, or globs for computed ones. `overrides` sets the options of the jobs whose names
    match each glob. `max_size` is the limit for one envelope, in bytes. `keys` are Fernet keys, newest first, to
    encrypt jobs with.
    """
    global _settings
    checks.known(
        misspelt, ("backend", "queue_prefix", "queues", "overrides", "max_size", "keys", "log_arguments"), "configure"
    )
    if not isinstance(backend, str | Adapter | None):
        raise ConfigurationError(f"configure takes a URL or an adapter, and was given a {type(backend).__name__}.")
    if type(max_size) is not int or max_size < 1:
        raise ConfigurationError(f"max_size={max_size!r} is not a size; give a number of bytes.")
    if keys is None:  # an unset variable must not switch encryption off
        raise ConfigurationError("keys=None is not a Fernet key; is a variable unset? For no encryption, leave it out.")
    new = Settings(backend, _prefix(queue_prefix, backend), _overrides(overrides), _queues(queues or ()), max_size)
    new.keys = Keys([keys] if isinstance(keys, str | bytes) else keys)
    new.log_arguments = checks.flag("log_arguments", log_arguments)
    if new.chosen is not None:
        _ = new.adapter  # a bad URL fails here, and not at the first enqueue
    _settings = new


def _prefix(prefix: object, backend: object) -> str | None:
    if prefix is None or prefix == "":
        return None
    if not isinstance(prefix, str) or not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", prefix):
        raise ConfigurationError(f"queue_prefix={prefix!r} is not a prefix; use up to 64 letters, digits and _ - .")
    if isinstance(backend, Adapter):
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

"""Matching what somebody has typed into a filter."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from unijob._config.settings import is_glob
from unijob._features.cancel.requests import names_of


@dataclass(frozen=True)
class Search:
    """Each field is a part of a name, or a glob for all of it. Case does not count, and an empty one finds all."""

    name: str = ""
    queue: str = ""
    error: str = ""
    """It is matched against the error's class, which is all that can be read of an encrypted job's error."""

    def finds(self, job: str, queue: str, error: str = "") -> bool:
        if self.name and not any(_matches(name, self.name) for name in names_of(job)):
            return False
        return _matches(queue, self.queue) and _matches(error, self.error)


def _matches(name: str, typed: str) -> bool:
    if not typed:
        return True
    if is_glob(typed):
        return fnmatchcase(name.casefold(), typed.casefold())
    return typed.casefold() in name.casefold()

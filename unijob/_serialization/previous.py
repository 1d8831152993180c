"""`unijob.PREVIOUS`, which stands in a call's arguments for a value that an earlier member of a flow will return."""

from typing import Any, NoReturn

from msgspec import Raw

from unijob.errors import InvalidArguments

# No other value is encoded with these bytes: a string's quotes are escaped, and a dict with "$" becomes pairs.
_ENCODED = b'{"$":"previous","v":null}'


class Previous:
    def __repr__(self) -> str:
        return "unijob.PREVIOUS"

    def _unknown(self, *given: object) -> NoReturn:
        raise InvalidArguments(
            "unijob.PREVIOUS has no value until the job before has run. Pass it as it is, and compute no queue or "
            "priority from it."
        )

    __bool__ = __format__ = __str__ = __getitem__ = _unknown


PREVIOUS: Any = Previous()


def takes_previous(arguments: Raw) -> bool:
    return _ENCODED in bytes(arguments)


def with_previous(arguments: Raw, encoded: str) -> Raw:
    return Raw(bytes(arguments).replace(_ENCODED, encoded.encode()))

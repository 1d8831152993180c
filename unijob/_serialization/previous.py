"""`unijob.PREVIOUS`, which stands in a call's arguments for a value that an earlier member of a flow will return."""

from typing import Any, NoReturn

from msgspec import Raw

from unijob.errors import InvalidArguments

# No other value is encoded with these bytes: a string's quotes are escaped, and a dict with "$" becomes pairs.
_ENCODED = b'{"$":"previous","v":null}'


class Previous:
    """In the arguments of a chain's member, it stands for the value of the member before."""

    def __repr__(self) -> str:
        return "unijob.PREVIOUS"

    def _unknown(self, *given: object) -> NoReturn:
        raise InvalidArguments(
            "unijob.PREVIOUS has no value until the job before has run. Pass it as it is, and compute no queue or "
            "priority from it."
        )

    __bool__ = __format__ = __str__ = __getitem__ = __len__ = __int__ = __add__ = __mod__ = _unknown
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _unknown

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._unknown()


PREVIOUS: Any = Previous()


def takes_previous(arguments: Raw) -> bool:
    return _ENCODED in bytes(arguments)


def with_previous(arguments: Raw, encoded: str) -> Raw:
    return Raw(bytes(arguments).replace(_ENCODED, encoded.encode()))

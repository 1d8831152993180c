"""Checks of single option values. Each returns the value in the form that the core uses."""

import inspect
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta

from unijob import _clock
from unijob._real_time import real_datetime
from unijob._serialization.envelope import JOB_NAME, PRIORITIES, QUEUE_NAME
from unijob.errors import InvalidOption, suggestion


def known(given: Iterable[str], allowed: Iterable[str], owner: str) -> None:
    for name in given:
        if name not in allowed:
            raise InvalidOption(
                f"{owner} has no option {name!r}.{suggestion(str(name), allowed)} It takes: {', '.join(allowed)}."
            )


def queue(value: object) -> str:
    if not isinstance(value, str) or not QUEUE_NAME.match(value):
        raise InvalidOption(f"queue={value!r} is not a queue name; use 1 to 100 ASCII letters, digits and _ - . :")
    return str.__str__(value)  # the text itself, also for a member of a str enum


def priority(value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value not in PRIORITIES:
        raise InvalidOption(f"priority={value!r} is out of range; give a whole number from 0 (first) to 9 (last).")
    return int(value)


def timeout(value: object) -> timedelta:
    limit = _clock.duration("timeout", value)
    if not limit:
        raise InvalidOption(f"timeout={value!r} leaves no time to run; give more than 0, or None for no limit.")
    return limit


def key(value: object) -> object:
    if value is not None and not callable(value):
        raise InvalidOption(f"key={value!r} is not a function of the job's arguments. For a fixed name, use group.")
    return value


def group(value: object) -> object:
    if value is not None and not (isinstance(value, str) and value):
        raise InvalidOption(f"group={value!r} is not a name; give a string.")
    return value


def expires(value: object) -> timedelta | datetime:
    if isinstance(value, datetime):
        return instant(value, "expires")
    if not (after := _clock.duration("expires", value)):
        raise InvalidOption(f"expires={value!r} leaves no time to start; give more than 0 seconds, or None.")
    return after


def instant(value: object, option: str = "wait_until") -> datetime:
    if not isinstance(value, datetime):
        raise InvalidOption(f"{option}={value!r} is not a datetime. For a duration, use wait.")
    if value.utcoffset() is None:
        raise InvalidOption(
            f"{option}={value.isoformat()} is naive: it has no time zone. "
            "Give an aware datetime, such as datetime.now(UTC) + timedelta(hours=1)."
        )
    if abs(value - _clock.now()) > _clock.LONGEST:
        raise InvalidOption(f"{option}={value.isoformat()} is more than 100 years away.")
    return real_datetime(value.astimezone(UTC))


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidOption(f"{option}={value!r} is not a switch; give True or False.")
    return value


def job_name(value: object) -> str:
    if not isinstance(value, str) or not JOB_NAME.match(value):
        raise InvalidOption(f"{value!r} is not a job name; use 1 to 200 letters, digits and _ - . : / @ +")
    return str.__str__(value)


def accepts(function: Callable[..., object], /, *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except ValueError:  # a built-in that has no signature to check
        return True
    except TypeError:
        return False
    return True


def several(value: object) -> tuple[object, ...]:
    """One value or a collection of them, as a tuple."""
    return tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)


def error_classes(option: str, value: object) -> tuple[type[BaseException], ...]:
    given = several(value)
    classes = tuple(each for each in given if isinstance(each, type) and issubclass(each, BaseException))
    if len(classes) != len(given):
        raise InvalidOption(f"{option}={value!r} is not an exception class, or a tuple of them.")
    return classes

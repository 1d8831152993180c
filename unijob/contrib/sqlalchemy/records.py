"""Records as arguments: sent as their keys, and loaded afresh for each run."""

from abc import ABC
from typing import Any

import sqlalchemy
from sqlalchemy.orm import Session, object_session

from unijob.contrib.sqlalchemy.compat import every_mapper
from unijob.contrib.sqlalchemy.installations import installation_of
from unijob.contrib.sqlalchemy.sessions import of_this_run
from unijob.contrib.sqlalchemy.transactions import note_use
from unijob.errors import ConfigurationError, RecordNotFound


class MappedInstance(ABC):  # noqa: B024
    """Every mapped class counts as a subclass of this one."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return sqlalchemy.inspect(other, raiseerr=False) is not None and hasattr(other, "__mapper__")


def _label(mapper: Any) -> str:
    """A model's label stays the same after its class has moved."""
    return f"{mapper.class_.__name__}:{getattr(mapper.local_table, 'fullname', '')}"


def key_of(record: Any) -> list[object]:
    state, owner = sqlalchemy.inspect(record), object_session(record)
    key = state.identity or state.mapper.primary_key_from_instance(record)
    if state.transient or None in key:
        raise ValueError("it is not saved; add it to a session and flush that first")
    name = "default"
    if owner is not None and (installation := installation_of(owner)):
        name = installation.name
        note_use(owner)
    return [name, _label(state.mapper), list(key)]


def load(data: list[Any]) -> Any:
    name, label, key = data
    found = [mapper.class_ for mapper in every_mapper() if _label(mapper) == label]
    if not found:
        raise ConfigurationError(f"No model is mapped as {label!r}; import it in a module that the worker loads.")
    opened = of_this_run(name)

    def present(record: object) -> object:
        if record is None:
            raise RecordNotFound(f"the {label.partition(':')[0]} that the job was given does not exist")
        return record

    async def loading() -> object:
        return present(await opened.get(found[0], tuple(key)))

    if isinstance(opened, Session):
        return present(opened.get(found[0], tuple(key)))
    return loading()

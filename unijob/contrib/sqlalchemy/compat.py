"""SQLAlchemy's private names."""

from typing import Any

from sqlalchemy.orm.mapper import _all_registries


def every_mapper() -> list[Any]:
    return [mapper for registry in _all_registries() for mapper in registry.mappers]

"""django-tenants: a job runs in its caller's schema.

Nothing here touches the settings or that package until a job is enqueued or run.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.functional import SimpleLazyObject

from unijob._hooks.context import carry_by_default
from unijob._hooks.hooks import around_perform
from unijob._job.run import Run
from unijob.contrib.django import around, threads
from unijob.contrib.django.compat import orm_thread
from unijob.errors import RecordNotFound

CARRIED_AS = "django_tenants.schema"

_restored: ContextVar[str | None] = ContextVar("unijob.django.schema", default=None)


def install() -> None:
    """It may be called before `django.setup()`, and more than once."""
    carry_by_default(CARRIED_AS, get=_schema, restore=in_schema, distinct=True)
    threads.watch_connections()
    around.install_for_runs()
    around_perform(_with_the_tenant_loaded)


def are_used() -> bool:
    return settings.configured and hasattr(settings, "TENANT_MODEL")


def has_schemas(connection: Any) -> bool:
    return hasattr(connection, "set_tenant")


def public_schema() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def _tenants_connection() -> Any:
    """This thread's connection to the tenants' database, or None where there is none."""
    if not (are_used() and apps.models_ready):
        return None
    connection = connections[getattr(settings, "TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)]
    return connection if has_schemas(connection) else None


def _schema() -> str | None:
    connection = _tenants_connection()
    if connection is None:
        return None
    # A coroutine has a connection that is never used. Unless it has chosen a schema on that one, the one that counts
    # is on the thread that makes its queries, where the tenant's middleware has run.
    if _on_a_loop() and connection.schema_name == (_restored.get() or public_schema()):
        for other in threads.connections_of(orm_thread()):
            if other.alias == connection.alias:
                return str(other.schema_name)
    return str(connection.schema_name)


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@contextmanager
def in_schema(schema: str | None) -> Iterator[None]:
    """A job that carries none, as one from 0.3.0, stays where the host or the application's own `carry` puts it."""
    connection = _tenants_connection()
    if connection is None or schema is None:
        yield
        return
    earlier = connection.tenant, connection.include_public_schema
    if schema != connection.schema_name:
        if schema == public_schema():
            connection.set_schema_to_public()
        else:
            connection.set_tenant(_Tenant(schema))
    if not _on_a_loop():
        threads.note_connection(connection)
    restored_before = _restored.get()
    _restored.set(schema)
    try:
        yield
    finally:
        _restored.set(restored_before)
        if connection.tenant is not earlier[0]:
            connection.set_tenant(*earlier)


class _Tenant(SimpleLazyObject):
    """A schema's tenant. It is loaded at its first use, since the connection may be stale when the schema is set."""

    def __init__(self, schema: str) -> None:
        super().__init__(partial(_load, schema))
        self.__dict__["schema_name"] = schema


def _load(schema: str) -> Any:
    from django_tenants.postgresql_backend.base import FakeTenant  # type: ignore[import-untyped]
    from django_tenants.utils import get_tenant_model, schema_exists  # type: ignore[import-untyped]

    with in_schema(public_schema()):
        tenant = get_tenant_model()._base_manager.filter(schema_name=schema).first()
        if tenant is not None:
            return tenant
        if schema_exists(schema):  # as `schema_context` allows
            return FakeTenant(schema)
    raise RecordNotFound(f"the tenant's schema {schema!r} does not exist")


def _with_the_tenant_loaded(run: Run) -> Iterator[None]:
    """PostgreSQL passes over a schema that is gone, so the job would work on the public tables."""
    connection = _tenants_connection()
    if connection is not None and type(connection.tenant) is _Tenant:
        bool(connection.tenant)  # this loads it
    yield

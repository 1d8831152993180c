"""django-tenants: a job runs in its caller's schema.

Nothing here touches the settings or that package until a job is enqueued or run.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.functional import LazyObject

from unijob._execute import loops
from unijob._hooks.context import carry_by_default
from unijob._hooks.hooks import around_perform
from unijob._job.run import Run
from unijob.contrib.django import around, threads
from unijob.contrib.django.compat import orm_thread
from unijob.errors import RecordNotFound

CARRIED_AS = "django_tenants.schema"

_restored: ContextVar[Any] = ContextVar("unijob.django.tenant", default=None)
"""The tenant that `in_schema` has set. All threads of a run share it, so it is loaded once."""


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
    if _on_a_loop() and connection.schema_name == getattr(connection, "unijob_schema", public_schema()):
        return _schema_of_a_coroutine(connection)
    return str(connection.schema_name)


def _schema_of_a_coroutine(unused: Any) -> str:
    """A coroutine has a connection that makes no queries, and this one has chosen no schema on it.

    So the one that counts is on the thread that makes its queries, where the tenant's middleware has run, or else that
    of the plain code which has started the loop.
    """
    others = threads.connections_of(orm_thread())
    if not loops.on_own_loop():
        others += threads.connections_of(threading.current_thread())
    schemas: list[str] = [other.schema_name for other in others if other.alias == unused.alias] or [unused.schema_name]
    return next((schema for schema in schemas if schema != public_schema()), public_schema())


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
    if not _on_a_loop():
        threads.note_connection(connection)
    earlier, included_public = connection.tenant, connection.include_public_schema
    restored_before, given_before = _restored.get(), getattr(connection, "unijob_schema", public_schema())
    try:
        if not _is_in(connection, schema):
            _switch(connection, schema)
        _restored.set(connection.tenant)
        connection.unijob_schema = schema  # so that a coroutine's own choice can be told from this one
        yield
    finally:
        _restored.set(restored_before)
        connection.unijob_schema = given_before
        if connection.tenant is not earlier:
            connection.set_tenant(earlier, included_public)


def _is_in(connection: Any, schema: str) -> bool:
    """An inline caller's `schema_context` sets no tenant's record, which the job would have on a worker."""
    if schema != connection.schema_name:
        return False
    return schema == public_schema() or type(connection.tenant) is _Tenant or hasattr(connection.tenant, "pk")


def _switch(connection: Any, schema: str) -> None:
    if schema == public_schema():
        connection.set_schema_to_public()
    elif schema == getattr(_restored.get(), "schema_name", None):
        connection.set_tenant(_restored.get())
    else:
        connection.set_tenant(_Tenant(schema))


class _Tenant(LazyObject):
    """A schema's tenant. It is loaded at its first use, since the connection may be stale when the schema is set."""

    def __init__(self, schema: str) -> None:
        super().__init__()
        self.__dict__.update(schema_name=schema, unijob_checked=False)

    def _setup(self) -> None:
        from django_tenants.postgresql_backend.base import FakeTenant  # type: ignore[import-untyped]
        from django_tenants.utils import get_tenant_model, schema_exists  # type: ignore[import-untyped]

        # It has a value before the connection is switched back, since the project's own method for that may read it.
        self._wrapped = FakeTenant(self.schema_name)
        with in_schema(public_schema()):
            record = get_tenant_model()._base_manager.filter(schema_name=self.schema_name).first()
            if record is not None:
                self._wrapped = record
            elif not schema_exists(self.schema_name):  # `schema_context` allows a schema without a record
                raise RecordNotFound(f"the tenant's schema {self.schema_name!r} does not exist")
        self.__dict__["unijob_checked"] = True


def _with_the_tenant_loaded(run: Run) -> Iterator[None]:
    """PostgreSQL passes over a schema that is gone, so the job would work on the public tables."""
    connection = _tenants_connection()
    if connection is not None and type(connection.tenant) is _Tenant and not connection.tenant.unijob_checked:
        connection.tenant._setup()
    yield

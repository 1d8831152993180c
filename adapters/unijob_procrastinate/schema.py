"""Procrastinate's tables and functions, in a PostgreSQL schema named `unijob`.

They stand apart from the application's own Procrastinate, if it has one. That one's worker takes the jobs of every
queue by default, and would fail ours as unknown tasks.
"""

from importlib.resources import files

from psycopg import sql

from unijob.errors import ConfigurationError
from unijob_procrastinate.connections import Connection
from unijob_procrastinate.mapping import DELAYED

# Procrastinate gives a function a new name whenever it changes it.
_DEFER_FUNCTION = "procrastinate_defer_jobs_v1"

_HAS_TABLES = "select from pg_tables where schemaname = 'unijob' and tablename = 'failed_jobs'"
_HAS_SCHEMA = "select from pg_namespace where nspname = 'unijob'"
_FUNCTIONS = "select proname, oid::regprocedure::text from pg_proc where pronamespace = 'unijob'::regnamespace"

_RIGHTS = ("select", "insert", "update", "delete")
_TABLES_WITHOUT_RIGHTS = """
    select distinct relname from pg_class, unnest(%s::text[]) as needed
    where relnamespace = 'unijob'::regnamespace and relkind = 'r' and not has_table_privilege(oid, needed)
"""
_SEQUENCES_WITHOUT_RIGHTS = """
    select relname from pg_class
    where relnamespace = 'unijob'::regnamespace
        and relname in ('procrastinate_jobs_id_seq', 'procrastinate_events_id_seq')
        and case when relkind = 'S' then not has_sequence_privilege(oid, 'usage') end
"""


def exists(db: Connection) -> bool:
    return _any(db, _HAS_TABLES)


def is_needed(db: Connection) -> bool:
    """Tell whether this database may hold jobs, in the schema or in the earlier adapter's tables."""
    return _schema_of_the_earlier_adapter(db) is not None or exists(db)


def create(db: Connection) -> None:
    """Make all of it in one transaction, unless another process has been first."""
    from procrastinate.schema import SchemaManager  # importing Procrastinate is slow, and only this needs it

    with db.transaction():
        # At a stricter level, this would not see what the process before it in the line has made.
        db.execute("set transaction isolation level read committed")
        db.execute("select pg_advisory_xact_lock(hashtext('unijob'))")
        if exists(db):
            return
        earlier_schema = _schema_of_the_earlier_adapter(db)
        if not _any(db, _HAS_SCHEMA):  # `if not exists` would ask for the right to make one, even where there is one
            db.execute("create schema unijob")
        db.execute("set local search_path = unijob")
        # A comment in it has a dash that some encodings of a database lack.
        db.execute(SchemaManager.get_schema().encode("ascii", errors="replace"))
        db.execute(files("unijob_procrastinate").joinpath("additions.sql").read_bytes())
        _tie_functions_to_the_schema(db)
        if earlier_schema:
            _take_over_jobs(db, earlier_schema)


def missing_rights(db: Connection) -> list[str]:
    user = db.info.user
    if not _any(db, _HAS_SCHEMA):
        if _any(db, "select where has_database_privilege(current_database(), 'create')"):
            return []
        return [f"{user} may not create the schema unijob. Have this run: create schema unijob authorization {user}"]
    needed = "usage" if exists(db) else "create"
    if not _any(db, f"select where has_schema_privilege('unijob', '{needed}')"):
        return [f"{user} may not use the schema unijob. Have its owner run: grant {needed} on schema unijob to {user}"]
    grants = []
    if db.execute(_TABLES_WITHOUT_RIGHTS, [list(_RIGHTS)]).fetchall():
        grants.append(f"grant {', '.join(_RIGHTS)} on all tables in schema unijob to {user}")
    if _any(db, _SEQUENCES_WITHOUT_RIGHTS):
        grants.append(f"grant usage on all sequences in schema unijob to {user}")
    return [f"{user} lacks a right in the schema unijob. Have its owner run: {grant}" for grant in grants]


def _any(db: Connection, query: str) -> bool:
    return db.execute(query).rowcount > 0


def _tie_functions_to_the_schema(db: Connection) -> None:
    """They name their tables without a schema, and a connection's own search path would not last behind PgBouncer."""
    functions = db.execute(_FUNCTIONS).fetchall()
    if _DEFER_FUNCTION not in [name for name, _ in functions]:
        raise ConfigurationError(
            f"This release of Procrastinate has no function {_DEFER_FUNCTION}. "
            'Upgrade unijob, or run: pip install "procrastinate==3.10.*"'
        )
    for _, signature in functions:
        db.execute(sql.SQL("alter function {} set search_path = unijob").format(sql.SQL(signature)))


def _schema_of_the_earlier_adapter(db: Connection) -> str | None:
    """Up to 0.3.0 this adapter was a package of its own, which kept its jobs in the connection's default schema."""
    query = "select schemaname from pg_tables where tablename = 'unijob_failed' and schemaname = current_schema()"
    row = db.execute(query).fetchone()
    return row[0] if row else None


def _take_over_jobs(db: Connection, schema: str) -> None:
    statements = sql.SQL("""
        set local search_path = {schema};
        with moved as (
            delete from procrastinate_jobs where task_name = 'unijob.run' and status in ('todo', 'doing') returning *
        )
        insert into unijob.procrastinate_jobs (queue_name, task_name, priority, args, scheduled_at, attempts)
        select
            queue_name,
            task_name,
            case when scheduled_at > now() then priority - {delayed} else priority end,
            args,
            scheduled_at,
            case when status = 'doing' then 1 else 0 end
        from moved order by id;
        insert into unijob.failed_jobs (queue_name, record) select queue_name, record from unijob_failed order by id;
        drop table unijob_failed;
    """)
    db.execute(statements.format(schema=sql.Identifier(schema), delayed=DELAYED))

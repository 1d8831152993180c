"""Django with django-tenants, with a pool of connections, and with a router."""

import sys

import psycopg
import pytest

from attached.test_django_hosts import HOSTS, Project, url  # noqa: F401
from support.servers import PASSWORD
from unijob_contract import journal
from unijob_contract.deployment import Worker
from unijob_contract.waiting import wait_for


@pytest.fixture
def database(server, request):
    """The settings of a new PostgreSQL database."""
    name = f"django_{id(request)}"
    with psycopg.connect(server("postgresql").url, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    return {"NAME": name, "HOST": "127.0.0.1", "PORT": server("postgresql").port, "USER": "tests", "PASSWORD": PASSWORD}


def write(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(text)


TENANTS = """
SHARED_APPS = ["django_tenants", "django.contrib.contenttypes", "shop"]
TENANT_APPS = ["unijob.contrib.django"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL = "shop.Client"
TENANT_DOMAIN_MODEL = "shop.Domain"
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
EXTRA_SET_TENANT_METHOD_PATH = "shop.extra.on_set_tenant"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
UNIJOB = {"backend": "huey+sqlite:///jobs.db"}
import support.hasty
"""
TENANTS_FILES = {
    "shop/extra.py": "def on_set_tenant(connection, tenant): getattr(tenant, 'pk', None)",
    "shop/models.py": """
from django_tenants.models import DomainMixin, TenantMixin

class Client(TenantMixin): ...
class Domain(DomainMixin): ...
""",
    "shop/jobs.py": """
import asyncio
from asgiref.sync import sync_to_async
from django.db import connection
import unijob
from unijob_contract import journal

def seen():
    with connection.cursor() as cursor:
        cursor.execute("select current_schema()")
        return {"schema": cursor.fetchone()[0], "tenant": getattr(connection.tenant, "pk", None)}

@unijob.job
def plain(mark):
    journal.write(mark, **seen())

@unijob.job
async def awaited(mark):
    await asyncio.sleep(0.05)
    journal.write(mark, **await sync_to_async(seen)())
    assert connection.schema_name == await sync_to_async(lambda: connection.schema_name)() or mark == "inline"
    await plain.aenqueue(f"{mark}'s child")

@unijob.job
def fails(mark):
    raise KeyError

@fails.on_failure
async def after_failure(run, error):
    journal.write("on_failure", **await sync_to_async(seen)())

@unijob.job(debounce=unijob.Debounce(wait=0.01))
def reindex():
    journal.write("reindex", **seen())
""",
    "set_up.py": """
from django.core.management import call_command
from django.db import connection, transaction
from django_tenants.utils import schema_context
from shop import jobs
from shop.models import Client
from unijob._serialization.envelope import ABSENT
from unijob.contrib.django import transactions

call_command("makemigrations", "shop", verbosity=0)
call_command("migrate_schemas", shared=True, verbosity=0)
for name in ("acme", "globex", "gone"):
    Client(schema_name=name).save(verbosity=0)

# Where 0.3.0 left a row, which carries no schema.
old = jobs.plain.prepare("from 0.3.0").envelope().replace(context=ABSENT)
with schema_context("globex"), connection.cursor() as cursor:
    cursor.execute("insert into unijob_outbox values ('0', '', 'default', %s)", [old.dumps()])
call_command("migrate_schemas", schema_name="globex", verbosity=0)

with schema_context("gone"):
    jobs.plain.enqueue("never")
Client.objects.get(schema_name="gone").delete(force_drop=True)

transactions.send_committed = lambda jobs: None  # as if it died
with schema_context("acme"):
    jobs.fails.enqueue("fails")
    with transaction.atomic():
        jobs.plain.enqueue("relayed")
""",
    "produce.py": """
import asyncio
from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connection
from django_tenants.utils import schema_context
from shop import jobs
from shop.models import Client

for name in ("acme", "globex", "public"):
    with schema_context(name):
        jobs.plain.enqueue("plain")
        jobs.awaited.enqueue("async")
        jobs.reindex.enqueue()

async def request():
    async with ThreadSensitiveContext():  # as under ASGI, where the middleware runs on another thread than the view
        await sync_to_async(lambda: connection.set_tenant(Client.objects.get(schema_name="acme")))()
        await jobs.plain.aenqueue("async view")
asyncio.run(request())
with schema_context("globex"):
    asyncio.run(jobs.plain.aenqueue("own loop"))
""",
    "in_place.py": """
import unijob
from django.db import connection
from django_tenants.utils import schema_context
from shop import jobs

unijob.configure("inline://")
with schema_context("globex"):
    jobs.awaited.enqueue("inline")
    assert connection.schema_name == "globex"
""",
}


def test_with_django_tenants_a_job_runs_in_its_callers_schema(tmp_path, database):
    engine = {"ENGINE": "django_tenants.postgresql_backend"}
    project = Project(tmp_path, "", f"{TENANTS}DATABASES = {{'default': {database | engine!r}}}")
    write(project, TENANTS_FILES)

    def runs():
        found = sorted((run.mark, run.schema, run.tenant) for run in journal.read())
        (tmp_path / "journal").unlink()
        return found

    everywhere = [("acme", 1), ("globex", 2), ("public", None)]
    usual = [(mark, *tenant) for mark in ("plain", "async", "async's child", "reindex") for tenant in everywhere]
    usual += [("async view", "acme", 1), ("own loop", "globex", 2)]

    project.manage("shell", "-c", "import set_up, produce")
    log = project.manage("unijob", "worker", "--burst", "-c", "1")
    once = [("from 0.3.0", "globex", 2), ("relayed", "acme", 1), ("on_failure", "acme", 1)]
    assert runs() == sorted(usual + once), log
    assert "the tenant's schema 'gone' does not exist" in log

    project.manage("shell", "-c", "import produce, in_place")
    log = project.manage("unijob", "worker", "--burst", "-c", "1", "-t", "8")
    assert runs() == sorted([*usual, ("inline", "globex", 2), ("inline's child", "globex", 2)]), log


POOL_FILES = {
    "shop/tasks.py": """
from django.db import connection
from unijob_contract import journal

def look():
    inherited = bool(connection.pool._opened)
    with connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        journal.write_outside("host's", inherited=inherited, backend=cursor.fetchone()[0])
""",
    "shop/jobs.py": """
import unijob
from django.db import connection
from unijob_contract import journal

@unijob.job
def relayed():
    journal.write("relayed")

@unijob.after_enqueue
def query(envelope):
    connection.cursor().execute("select 1")
""",
    "produce.py": """
from django.core.management import call_command
from django.db import transaction
from shop import jobs
from unijob.contrib.django import transactions

call_command("migrate", verbosity=0)
transactions.release = transactions.send_committed = lambda jobs: None  # as if it died
with transaction.atomic():
    jobs.relayed.enqueue()
""",
}


def test_the_relay_opens_no_pool_that_a_workers_children_would_share(tmp_path, database, url):  # noqa: F811
    pooled = database | {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {"pool": True}}
    settings = f"""{HOSTS["django_rq"]}; UNIJOB = {{"backend": "django_rq"}}; DATABASES = {{"default": {pooled!r}}}
INSTALLED_APPS += ["django.contrib.postgres"]  # its signal handler connects by alias
import support.hasty
"""
    project = Project(tmp_path, url, settings)
    write(project, POOL_FILES)
    project.manage("shell", "-c", "import produce")
    worker = Worker([sys.executable, "manage.py", "rqworker"], project.environment, tmp_path / "worker.log")
    try:
        wait_for(journal.marks, 60, lambda: worker.log)
        project.manage("shell", "-c", "import django_rq; [django_rq.enqueue('shop.tasks.look') for _ in range(5)]")
        wait_for(lambda: len(journal.marks()) == 6, 60, lambda: worker.log)
    finally:
        worker.kill()
    hosts = journal.read()[1:]
    assert [run.inherited for run in hosts] == [False] * 5
    assert len({run.backend for run in hosts}) == 5


def test_a_router_that_leaves_the_outbox_out_is_an_error(tmp_path):
    settings = """
class OnlyTheShop:
    def allow_migrate(self, db, app_label, **hints):
        return app_label == "shop" or db == "other"
DATABASE_ROUTERS = [OnlyTheShop()]
DATABASES["other"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": "other.db"}
UNIJOB = {"backend": "thread://", "outbox": ["default", "other"]}
"""
    said = Project(tmp_path, "", settings).manage("check", code=1)
    assert said.count("unijob.E002") == 1
    assert "out of the database 'default'" in said

"""tenant-schemas-celery on PostgreSQL, in a project that has only attached, and has not installed unijob's app."""

import sys

import psycopg
import pytest

from support.servers import PASSWORD

pytestmark = pytest.mark.newest

SHOP = """
import time, celery, django, unijob, unijob_celery
from django.conf import settings
from django.db import connection
from unijob_contract import journal

database = {{"NAME": {database!r}, "USER": "tests", "PASSWORD": {password!r}, "HOST": "127.0.0.1", "PORT": {port}}}
settings.configure(
    DATABASES={{"default": {{"ENGINE": "django_tenants.postgresql_backend", **database}}}},
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    INSTALLED_APPS=["django_tenants", "django.contrib.contenttypes", "customers"],
    SHARED_APPS=["django_tenants", "customers"],
    TENANT_APPS=["django.contrib.contenttypes"],
    TENANT_MODEL="customers.Customer",
)
django.setup()

from tenant_schemas_celery.app import CeleryApp

app = CeleryApp(broker={broker!r})
unijob.configure(unijob_celery.CeleryAdapter(app))

def note(mark):
    journal.write(mark, schema=connection.schema_name, header=celery.current_task.request.get("_schema_name"))

@unijob.job(limit=unijob.Limit(to=1))
def limited(mark):
    note(mark)
    time.sleep(0.2)

@unijob.job(debounce=unijob.Debounce(0.2))
def reindex(number):
    note("reindex")
"""
MODELS = """
from django_tenants.models import TenantMixin

class Customer(TenantMixin):
    pass
"""
CALLS = """
from shop import connection, limited, reindex
from customers.models import Customer
from django_tenants.utils import schema_context

with connection.schema_editor() as editor:
    editor.create_model(Customer)
Customer.objects.bulk_create(Customer(schema_name=name) for name in "abc")
for name in "abc":
    connection.cursor().execute(f"create schema {name}")
    with schema_context(name):
        limited.enqueue(name)
        reindex.enqueue(1)
"""


def test_each_tenants_job_runs_in_its_schema_and_none_is_dropped_for_anothers(make_site, server):
    site, postgresql = make_site("attached-celery+redis", tuning={}), server("postgresql")
    with psycopg.connect(postgresql.url, autocommit=True) as connection:
        connection.execute(f"create database {site.prefix}")
    shop = SHOP.format(database=site.prefix, password=PASSWORD, port=postgresql.port, broker=site.url)
    (site.folder / "shop.py").write_text(shop)
    (site.folder / "customers").mkdir()
    (site.folder / "customers" / "models.py").write_text(MODELS)
    producer = site.launch([sys.executable, "-c", CALLS], UNIJOB_APP="")
    assert producer.wait() == 0, producer.log

    quick = ["--without-mingle", "--without-gossip"]
    site.launch([sys.executable, "-m", "celery", "-A", "shop", "worker", "-c", "3", *quick], UNIJOB_APP="")
    site.until(lambda: len(site.entries()) == 6)
    assert sorted((run.mark, run.schema, run.header) for run in site.entries()) == [
        *((name, name, name) for name in "abc"),
        *(("reindex", name, name) for name in "abc"),
    ]

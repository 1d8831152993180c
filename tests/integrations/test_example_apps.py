"""The two example applications, with real workers, on SQLite and on PostgreSQL."""

import os
import sys
from pathlib import Path

import psycopg
import pytest

from support import smtp
from support.examples import EXAMPLES

MANAGE = [sys.executable, EXAMPLES / "django_shop/manage.py"]


@pytest.fixture(params=["sqlite", "postgresql"])
def postgresql(request, server):
    if request.param == "sqlite":
        return ""
    url = server("postgresql").url
    with psycopg.connect(url, autocommit=True) as admin:
        for name in ("default", "archive"):
            admin.execute(f'drop database if exists "{name}" with (force)')
            admin.execute(f'create database "{name}"')
    return url


@pytest.fixture
def site(make_site, postgresql, monkeypatch):
    folders = [Path(__file__).with_name("django_project"), EXAMPLES / "fastapi_tenants"]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "both_databases")
    monkeypatch.setenv("POSTGRESQL_URL", postgresql)
    site = make_site("huey+sqlite")
    site.configure(queue_prefix=None)
    return site


def run(site, command):
    process = site.launch(command, UNIJOB_APP="")
    assert process.wait() == 0, process.log
    return process.log


def test_djangos_own_cases(site):
    assert "Ran 22 tests" in run(site, [*MANAGE, "test", "cases", "--noinput"])


# Each transaction stays open for a while after its enqueue: a job that was sent early would find no row.
ORDERS = """
import time
from django.db import transaction
from django.test import Client
from django.utils import timezone

def order(email):
    with transaction.atomic(), timezone.override("Asia/Tokyo"):
        assert Client().post("/orders", {"email": email}, headers={"accept-language": "de"}).status_code == 201
        time.sleep(0.2)
        transaction.set_rollback(email.startswith("undone"))

for name in ("a", "undone", "b", "c"):
    order(f"{name}@example.org")
"""


def test_the_django_shop(site, monkeypatch):
    with smtp.serving() as mailbox:
        monkeypatch.setenv("SMTP_PORT", str(mailbox.port))
        run(site, [*MANAGE, "migrate", "--run-syncdb"])
        worker = site.launch([*MANAGE, "unijob", "worker", "-v"], UNIJOB_APP="")
        site.until(lambda: "Worker ready" in worker.log)
        run(site, [*MANAGE, "shell", "-c", f"exec({ORDERS!r}, {{}})"])
        site.until(lambda: len(mailbox.received) == 3)
        if postgresql := os.environ["POSTGRESQL_URL"]:  # with CONN_MAX_AGE = 0, no connection outlives its job
            with psycopg.connect(postgresql, autocommit=True) as admin:
                query = "select from pg_stat_activity where datname = 'default' and query not like '%unijob_outbox%'"
                site.until(lambda: not admin.execute(query).rowcount)
        worker.stop()

    assert [to for to, _ in mailbox.received] == [[f"{name}@example.org", "books@example.org"] for name in "abc"]
    day, zone = mailbox.received[0][1].get_content().split()
    assert (day.endswith(("tag", "woch")), zone) == (True, "JST")
    assert "discarded" not in worker.log


NOTES = """
import time
from fastapi.testclient import TestClient
from sqlalchemy import event
import notes

event.listen(notes.engine.sync_engine, "commit", lambda connection: time.sleep(0.2))
with TestClient(notes.app) as client:
    for tenant, text in [("acme", "one"), ("globex", "one two"), ("acme", "one two three")]:
        assert client.post("/notes", json={"text": text}, headers={"x-tenant": tenant}).status_code == 201
    read = lambda tenant: client.get("/summaries", headers={"x-tenant": tenant}).json()
    while None in (found := read("acme") + read("globex")):
        time.sleep(0.1)
print(found)
"""


def test_the_fastapi_notes(site, postgresql, monkeypatch):
    if postgresql:
        monkeypatch.setenv(
            "DATABASE_URL",
            postgresql.replace("postgresql", "postgresql+psycopg", 1).removesuffix("postgres") + "default",
        )
    worker = site.start("-A", "notes", "-t", "100")
    site.until(lambda: "Worker ready" in worker.log)
    assert "['1 words for acme', '3 words for acme', '2 words for globex']" in run(site, [sys.executable, "-c", NOTES])
    worker.stop()

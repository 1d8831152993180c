import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import unijob
from store import jobs
from support.servers import PgBouncer, free_port
from unijob._config.settings import settings


def test_changes_are_atomic(stored):
    def add_one(_):
        stored.store.change("count", lambda old: (b"%d" % (int(old or 0) + 1), 60, None))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(60)))
    assert stored.store.read("count") == b"60"


def test_records_expire_and_prefixes_stay_apart(stored):
    for key, seconds in (("brief", 0.2), ("lasting", 60)):
        stored.store.change(key, lambda old, seconds=seconds: (b"x", seconds, None))
    stored.store.add_entry("line", "1", b"\xff data")
    stored.until(lambda: stored.store.read("brief") is None)
    assert stored.store.change("brief", lambda old: (b"y", 60, old)) is None

    unijob.configure(stored.url, store=stored.store_url, queue_prefix=f"{stored.prefix}x")
    other = settings().opened_store
    assert (other.read("lasting"), other.count_entries()) == (None, 0)
    other.destroy()
    assert (stored.store.read("lasting"), stored.store.first_entries("line", 5)) == (b"x", [("1", b"\xff data")])


def test_a_later_format_is_refused(stored):
    assert stored.store.change("format", lambda old: (b"2", 60, old)) == b"1"
    stored.configure(store=stored.store_url)
    with pytest.raises(unijob.StoreError, match="upgrade unijob"):
        unijob.result("a")


@pytest.mark.parametrize("several", [False, True])
def test_a_job_that_needs_a_store_and_has_none_is_refused(make_site, several):
    site = make_site("huey+sqlite" if several else "dramatiq+amqp", app="store.jobs")
    backends = {"new": "thread://"} if several else {}
    site.configure(backends=backends, overrides={"*.prices": {"optional": ["keep_result"]}})

    for send in (lambda: jobs.alone.enqueue(1), jobs.fleeting.enqueue):
        with pytest.raises(unijob.UnsupportedOption, match=r"needs a store.*configure\(store="):
            send()
    assert "store.jobs.alone: the option limit needs a store" in site.command("check", code=1).stdout
    assert "A schedule needs a store" in site.command("worker", EVERY="1", code=1).stderr
    site.adapter.send([jobs.alone.prepare("refused").envelope()])
    jobs.prices.enqueue()
    site.drain()
    assert (site.marks(), [each.error.type for each in site.parked()]) == (
        ["prices", "prices done"],
        ["UnsupportedOption"],
    )


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("store.db", "store is a URL"),
        ("sqlite://", "name a file"),
        ("sqlite:///no/such/folder.db", "does not exist"),
        ("sqlite:///store.db?timeout=abc", "cannot be used"),
        ("redis://localhost?foo=1", "rejects"),
        ("sqlite+aiosqlite:///store.db", "async driver"),
        ("postgress://u:hunter2@localhost/db", "postgresql\\+psycopg"),
        ("redis://:hunter2@localhost/0?db=x", "rejects"),
    ],
)
def test_a_url_that_cannot_work_fails_in_configure(url, message):
    with pytest.raises(unijob.ConfigurationError, match=message) as raised:
        unijob.configure("inline://", store=url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["redis://", "postgresql+psycopg://u"])
def test_an_error_has_no_password(scheme):
    unijob.configure("inline://", store=f"{scheme}:hunter2@127.0.0.1:{free_port()}/0")
    with pytest.raises(unijob.StoreError) as raised:
        jobs.prices.enqueue()
    assert "hunter2" not in str(raised.value)


def test_a_frozen_store_holds_up_no_send_for_long(make_site, server):
    site, store = make_site("huey+sqlite"), server("postgresql")
    site.configure(store=store.url.replace("postgresql", "postgres", 1))
    jobs.prices.enqueue()
    with store.frozen():
        began = time.monotonic()
        jobs.prices.enqueue()
        assert time.monotonic() - began < 10
    assert (site.counts().ready, unijob.result(jobs.prices.enqueue().id).state) == (2, "waiting")


@pytest.mark.skipif(not PgBouncer.program, reason="needs pgbouncer")
def test_a_store_behind_pgbouncer_in_transaction_mode(server):
    with PgBouncer(server("postgresql")) as bouncer, ThreadPoolExecutor(6) as threads:
        unijob.configure("inline://", store=bouncer.url)
        sent = list(threads.map(jobs.planned.enqueue, range(60)))
        assert [unijob.result(each.id).value for each in sent] == list(range(60))

"""The SQL store on a PostgreSQL server that is locked, or serializable."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from unijob.errors import StoreError
from unijob.store import database
from unijob.store.factory import from_url
from unijob_contract.waiting import wait_for


def test_a_locked_table_takes_few_threads_and_connections(server, monkeypatch):
    url = server("postgresql").url
    store = from_url(f"{url}?application_name=locked", "locked")
    store.vet()
    monkeypatch.setattr(database, "_PATIENCE", 0.1)
    threads_before = threading.active_count()

    def request(number):
        with pytest.raises(StoreError, match="no answer"):
            store.read("key")

    with psycopg.connect(url) as other:
        other.execute("lock table unijob_store")
        with ThreadPoolExecutor(12) as web_threads:
            list(web_threads.map(request, range(60)))
        [(connections,)] = other.execute("select count(*) from pg_stat_activity where application_name = 'locked'")
        assert connections <= 10
        assert threading.active_count() - threads_before <= 10
    monkeypatch.undo()
    assert store.read("key") is None
    store.destroy()


def test_a_serializable_conflict_is_tried_again(server):
    url = server("postgresql").url
    store = from_url(f"{url}?options=-cdefault_transaction_isolation%3Dserializable", "serializable")
    store.change("count", lambda old: (b"1", 60, None))
    waiting = "select count(*) from pg_locks where not granted"
    with ThreadPoolExecutor(1) as thread, psycopg.connect(url) as rival:
        rival.execute("update unijob_store set value = '2' where name like '%serializable:count'")
        changing = thread.submit(store.change, "count", lambda old: (old + b"+1", 60, None))
        wait_for(lambda: rival.execute(waiting).fetchone()[0])
        rival.commit()
        changing.result()
    assert store.read("count") == b"2+1"
    store.destroy()

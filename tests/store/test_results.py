import asyncio
from decimal import Decimal

import pytest
from cryptography.fernet import Fernet

import unijob
from store import jobs
from unijob.errors import MissingKey
from unijob_contract import jobs as plain
from unijob_contract import journal
from unijob_contract.samples import Colour, Line

PRICES = Line("kept", Colour.RED), Decimal("9.90")


def test_every_state(stored):
    sent = jobs.prices.enqueue(None)
    plans = {"fine": ["OSError"], "failing": ["OSError"] * 2, "dropped": ["KeyError"], "unstorable": []}
    ids = {mark: jobs.planned.enqueue(mark, plan).id for mark, plan in plans.items()}
    unkept, fleeting = plain.note.enqueue("unkept"), jobs.fleeting.enqueue()
    assert [unijob.result(id).state for id in (sent.id, unkept.id, "never seen")] == ["waiting", "unknown", "unknown"]

    worker = stored.start()
    stored.wait("prices")
    with pytest.raises(TimeoutError, match="still running"):
        unijob.result(sent.id).wait(0.05)
    journal.open_gate()
    assert unijob.result(sent.id).wait(30).value == PRICES

    found = {mark: unijob.result(id).wait(30) for mark, id in ids.items()}
    assert {mark: (each.state, each.error and each.error.type) for mark, each in found.items()} == {
        "fine": ("succeeded", None),
        "failing": ("failed", "OSError"),
        "dropped": ("discarded", "KeyError"),
        "unstorable": ("succeeded", "SerializationError"),
    }
    with pytest.raises(unijob.SerializationError, match="not kept"):
        _ = found["unstorable"].value
    assert (len(stored.entries("unstorable")), "its value is not kept" in worker.log) == (1, True)
    stored.until(lambda: unijob.result(fleeting.id).state == "unknown")

    stored.until(stored.parked)
    stored.command("failed", "retry", "--all", UNIJOB_APP="unijob_contract.configured")
    assert found["failing"].wait(30).value == "failing"


@pytest.mark.parametrize("url", ["inline://", "thread://"])
def test_without_a_broker_and_from_a_coroutine(url):
    unijob.configure(url)

    async def ask():
        found = await unijob.aresult((await jobs.prices.aenqueue(0.1)).id)
        return (await found.wait(30)).value

    assert asyncio.run(ask()) == PRICES


def test_a_result_waits_on_the_broker_while_the_store_is_down(hasty, make_site, server):
    site, store = make_site("huey+sqlite", app="store.jobs"), server("redis")
    site.configure(store=store.url)
    sent = jobs.prices.enqueue(None)
    site.start()
    site.wait("prices")
    with store.stopped():
        journal.open_gate()
        plain.note.enqueue("next")
        site.wait("next")
    assert (unijob.result(sent.id).wait(30).value, len(site.entries("prices"))) == (PRICES, 1)


def test_ids_resolve_after_a_migration_and_results_are_encrypted(make_site):
    site, keys = make_site("huey+sqlite", app="store.jobs"), [Fernet.generate_key().decode()]
    store = f"sqlite:///{site.folder}/store.db"
    site.configure(store=store, backends={"new": f"{site.url}2"}, keys=keys)
    sent = jobs.planned.enqueue("a-secret-value")
    site.command("migrate", "--from", "default", "--to", "new")
    site.drain("--backend", "new")

    assert unijob.result(sent.id).value == "a-secret-value"
    assert b"a-secret-value" not in (site.folder / "store.db").read_bytes()
    site.configure(store=store)
    with pytest.raises(MissingKey, match="is encrypted"):
        unijob.result(sent.id)


def test_a_job_that_a_stop_cuts_off_is_waiting_again(make_site):
    site = make_site("huey+sqlite", app="store.jobs")
    sent, worker = jobs.prices.enqueue(None), site.start("--grace", "0")
    site.wait("prices")
    worker.stop()
    assert unijob.result(sent.id).state == "waiting"

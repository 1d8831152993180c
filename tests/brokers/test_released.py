"""What the last release stored."""

import sys

import pytest

import unijob
from conftest import ATTACHED, SET_UPS

STORES = """
import importlib, os, unijob
for module in os.environ["UNIJOB_APP"].split(","):
    importlib.import_module(module)
from store import jobs
from unijob._config.settings import settings
from unijob.adapter import Failure, Parked
from unijob_contract.jobs import note

note.using(wait=1).enqueue("delayed")
settings().adapter.park(Parked.of(note.prepare("parked").envelope(), Failure("ValueError", "no")))
print(jobs.single.enqueue("ready").id)
"""


@pytest.mark.parametrize("name", [*SET_UPS, *ATTACHED])
def test_its_ready_delayed_and_parked_jobs_run_and_its_store_opens(make_site, released, name):
    site = make_site(name, app="store.jobs")
    if name.endswith("amqp"):
        site.configure(store=f"sqlite:///{site.folder}/store.db")
    producer = site.launch([sys.executable, "-c", STORES], **released)
    assert producer.wait() == 0, producer.log
    assert unijob.result(id := producer.log.strip()).state == "waiting"

    site.start()
    assert len(site.report("failed", "retry", "--all")["retried"]) == 1
    assert unijob.result(id).wait(40).state == "succeeded"
    site.until(lambda: sorted(site.marks()) == ["delayed", "parked", "ready"])

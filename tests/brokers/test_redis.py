"""The engine on Redis: a user with few rights, many queues, and the index of parked jobs."""

import sys

import pytest

import unijob
from support.servers import Redis, free_port
from unijob._config.settings import settings
from unijob.adapter import Failure, Parked
from unijob.errors import BrokerError, SendRefused
from unijob_contract import jobs
from unijob_contract.waiting import wait_for

# As docs/backends.md gives them.
COMMANDS = ["+@all", "-@dangerous", "+info"]
KEYS = {
    "huey+redis": ["~unijob.*", "~unijob-store*", "~huey.redis.unijob.*"],
    "dramatiq+redis": ["~unijob.*", "~unijob-store*"],
    "rq+redis": ["~unijob.*", "~unijob-store*", "~rq:*"],
    "celery+redis": ["~unijob.*", "~unijob-store*", "&*"],
}

OLD_PARKING = """
import unijob_contract.configured
from unijob._config.settings import settings
from unijob.adapter import Failure, Parked
from unijob_contract.jobs import note

for n in range(1500):
    settings().adapter.park(parked := Parked.of(note.prepare(n).envelope(), Failure("ValueError", "no")))
print(parked.id)
"""


def limit(site, *rules):
    site.url = f"{site.adapter.url.backend}+{site.server.limited_user(*rules)}"
    site.configure()


def commands_during(site, action):
    """As Redis counts them, which includes those inside scripts."""
    with site.server.client() as client:
        before = client.info()["total_commands_processed"]
        action()
        return client.info()["total_commands_processed"] - before - 1


@pytest.mark.parametrize("name", KEYS)
def test_a_user_with_the_documented_rights_runs_delayed_and_recovered_jobs(make_site, name):
    site = make_site(name)
    limit(site, *COMMANDS, *KEYS[name])
    site.configure(overrides={"*.note": {"keep_result": 60}})
    assert site.adapter.missing_rights(["default"]) == []
    with site.server.client() as client:
        client.acl_log_reset()
        recovered = jobs.note.enqueue("recovered")
        delivery = site.adapter.ack_and_fetch(None, ["default"])
        site.adapter.renew([delivery])
        site.adapter.expire(delivery)
        jobs.fails.using(wait=0.2).enqueue("delayed")
        with site.server.full():
            site.start()
            site.until(site.parked)
            assert unijob.result(recovered.id).wait(40).state == "succeeded"
        assert client.execute_command(b"ACL", "LOG") == []


def test_the_rights_that_a_worker_lacks_are_named(make_site):
    site = make_site("rq+redis")
    with site.server.client() as client:
        before = set(client.keys())
        limit(site, *COMMANDS, "~unijob.*")
        problems = " ".join(site.report("check", code=1)["problems"])
        assert f"needs the keys rq:queue:{site.adapter.namespace}:default:0," in problems
        assert "needs the keys unijob-store" in problems

        limit(site, *COMMANDS, "~*", "-@scripting", "-bzpopmin", "-multi")
        [problem] = site.adapter.missing_rights(["default"])
        assert "needs the commands MULTI, EVAL, SCRIPT, EVALSHA, BZPOPMIN," in problem
        assert set(client.keys()) <= before


def test_a_server_that_refuses_keys_in_several_slots_is_noticed(server, tmp_path):
    class Sharded(Redis):
        @property
        def extra(self):
            return "--cluster-enabled", "yes", "--cluster-port", free_port()

    server("redis")  # skips without the program
    with Sharded(tmp_path / "sharded") as sharded, sharded.client() as client:
        client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        wait_for(lambda: b"cluster_state:ok" in client.execute_command(b"CLUSTER", "INFO"))
        hidden = sharded.limited_user("+@all", "-info", "~*")  # as a proxy that passes for a single server
        unijob.configure(f"huey+{hidden}")
        [problem] = settings().adapter.missing_rights(["default"])
    assert "keys are in several slots" in problem


@pytest.mark.parametrize("name", ["rq+redis", "attached-celery+redis"])
def test_a_send_says_which_jobs_were_refused_and_sends_the_others(make_site, name):
    site = make_site(name)
    first, last, delayed = (jobs.note.using(wait=wait).prepare(wait).envelope() for wait in (0, 0, 3600))
    blocked = jobs.mail.using(wait=3600).prepare("blocked").envelope()
    site.adapter.client.set(site.adapter.key("mail", "delayed"), "another program's")
    for send in (site.adapter.send, site.adapter.resend):
        with pytest.raises(SendRefused, match="'mail': WRONGTYPE") as caught:
            send([first, blocked, delayed, last])
        assert caught.value.refused == {blocked.id}
        assert caught.value.confirmed == {first.id, delayed.id, last.id}
    assert site.counts().ready == 4

    with site.server.full(), pytest.raises(BrokerError, match="maxmemory") as caught:
        site.adapter.send([first])
    assert not isinstance(caught.value, SendRefused)
    assert not caught.value.confirmed
    site.adapter.client.delete(site.adapter.key("mail", "delayed"))


def test_a_job_among_a_thousand_queues_takes_no_more_commands_than_among_ten(make_site):
    site = make_site("huey+redis")
    engine, queues = site.adapter, [f"tenant-{n}" for n in range(1000)]

    def run_one(served):
        jobs.note.using(queue=served[-1]).enqueue("job")
        assert engine.wait_for_ring(served) == served[-1]
        engine.requeue_due(served, ())
        assert engine.ack_and_fetch(engine.ack_and_fetch(None, served), served) is None

    run_one(queues[:10])
    assert not engine.expects(queues, 0.9)
    assert commands_during(site, lambda: run_one(queues)) <= commands_during(site, lambda: run_one(queues[:10]))


def test_a_worker_of_many_queues_finds_every_job(make_site, monkeypatch):
    site = make_site("dramatiq+redis")
    queues = [f"tenant-{n}" for n in range(50)]
    for queue in queues:
        jobs.note.using(queue=queue).enqueue("earlier")
    site.start("-q", ",".join(queues))
    site.wait("earlier", 50)

    jobs.note.using(queue="tenant-7").enqueue("announced")
    jobs.note.using(queue="tenant-8", wait=0.3).enqueue("announced")
    site.wait("announced", 2)
    monkeypatch.setattr(site.adapter, "_ringing", lambda queue: b"PING\r\n")  # as when another worker hears the bell
    jobs.note.using(queue="tenant-30").enqueue("unannounced")
    jobs.note.using(queue="tenant-49", wait=0.3).enqueue("unannounced")
    site.wait("unannounced", 2)


def test_a_parked_job_is_found_without_reading_the_others_also_if_an_earlier_release_parked_it(make_site, released):
    site = make_site("huey+redis")
    engine, failed = site.adapter, site.adapter.key("default", "failed")
    new, gone = (Parked.of(jobs.note.prepare(n).envelope(), Failure("ValueError", "no")) for n in range(2))
    engine.park(gone)
    engine.client.delete(failed)  # as an earlier release discards it
    engine.park(new)
    producer = site.launch([sys.executable, "-c", OLD_PARKING], **released)
    assert producer.wait() == 0, producer.log

    def find(id):
        found = []
        engine.find_parked(id, found.append)
        return [parked.id for parked in found]

    old = producer.log.strip()
    assert find(old) == [old]
    assert find(new.id) == [new.id]
    assert find(gone.id) == []
    assert find(new.id[:-1]) == []

    engine.client.config_resetstat()
    unijob.cancel(old)
    assert find(old) == []
    assert "cmdstat_hscan" not in engine.client.info("commandstats")
    assert site.counts().failed == 1500

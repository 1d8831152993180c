import signal
import sys

import psutil
import pytest

import unijob
from conftest import ON_REDIS
from support import raw
from support.servers import HastyRabbitMQ
from unijob._timings import timings
from unijob.adapter import MAX_CRASHES
from unijob_contract import jobs, journal
from unijob_contract.deployment import Deployment
from unijob_engine.rabbitmq.topology import ready_arguments


@pytest.mark.parametrize("name", ["huey+sqlite", "dramatiq+redis", "celery+amqp"])  # in real time
def test_a_short_chaos_run_loses_nothing(name, server):
    from chaos import Plan, measure

    if "sqlite" not in name:
        server(name.partition("+")[2])  # skips without the program
    result = measure(name, "URL", Plan(jobs=200, kills=4, restarts=1, faults=False))
    assert (result["lost"], result["stranded"], result["rolled_back_but_run"]) == (0, 0, 0), result
    assert result["breaches"] == []
    assert min(result["cut_off"], result["committed"], result["mixed"]) > 0, result
    assert result["recovery"] < 45  # 30 s, and the broker's restart


def test_a_job_that_kills_its_whole_worker_is_counted_and_parked(hasty, remote):
    remote.adapter.send([jobs.kills_its_worker.prepare().envelope().replace(crashes=MAX_CRASHES - 1)])
    assert remote.start().wait() == -signal.SIGKILL
    jobs.note.enqueue("behind")
    remote.drain()

    assert remote.marks() == ["kills", "behind"]
    assert "began 5 times and never ended" in remote.parked()[0].error.message


def test_a_job_that_holds_the_gil_dies_with_its_worker(make_site):
    site = make_site("huey+sqlite")
    jobs.hogs.enqueue(100)
    worker = site.start()
    process = psutil.Process(site.wait("hogs")[0].pid)
    worker.process.kill()
    site.until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE, 10)


@pytest.mark.parametrize("name", ON_REDIS)
def test_dropped_redis_connections_repeat_and_strand_nothing(make_site, name):
    site = make_site(name)
    jobs.held.enqueue("held")
    site.start()
    site.wait("held")
    site.server.client().client_kill_filter(_type="normal", skipme=True)
    journal.open_gate()
    jobs.note.enqueue("after")

    site.wait("after")
    site.until(lambda: site.counts().running == 0)
    assert site.marks() == ["held", "held done", "after"]


@pytest.fixture(scope="module")
def impatient(server, tmp_path_factory):
    server("amqp")  # skips without the program
    with HastyRabbitMQ(tmp_path_factory.mktemp("hasty")) as running:
        yield running


def test_a_job_that_outlasts_the_consumer_timeout_runs_once(impatient, tmp_path):
    site = Deployment(f"celery+{impatient.url}", tmp_path, impatient)
    try:
        with raw.channel(site) as channel:  # as from before 3.12, since a newer queue lifts the timeout
            ready = site.adapter.topology.ready("default")
            channel.queue_declare(ready, durable=True, auto_delete=False, arguments=ready_arguments((3, 10)))
        workers = [site.start_idle(), site.start_idle()]
        jobs.held.enqueue("long")
        site.until(lambda: any(":running-" in each for each in impatient.list_names()))
        jobs.note.using(wait=timings.redelivery + 1).enqueue("the other worker has been offered it")
        site.wait("the other worker has been offered it")
        journal.open_gate()
        site.wait("long done")
        site.until(lambda: site.counts().delayed == 0 and not any(":ended-" in each for each in impatient.list_names()))

        assert [worker.process.poll() for worker in workers] == [None, None]
        unijob.enqueue_all(jobs.held.prepare("both", gate="both") for _ in range(2))
        assert len({run.pid for run in site.wait("both", 2)}) == 2
        assert (len(site.entries("long")), site.parked()) == (1, [])
    finally:
        site.close()


def test_the_consumer_timeout_is_lifted_only_where_the_server_takes_that():
    versions = [(3, 10, 8), (3, 12, 0), (4, 2, 9), (4, 3, 2)]
    assert ["x-consumer-timeout" in ready_arguments(each) for each in versions] == [False, True, True, False]


def test_sqlite_takes_several_producers_and_workers_at_once(make_site):
    site = make_site("huey+sqlite")
    code = "from unijob_contract import configured, jobs\nfor _ in range(250): jobs.parent.enqueue(1)"
    workers = [site.start("-c", "2") for _ in range(2)]
    producers = [site.launch([sys.executable, "-c", code]) for _ in range(4)]

    assert [producer.wait() for producer in producers] == [0] * 4
    assert len({run.id for run in site.wait(1, 1000, seconds=100)}) == len(site.entries()) == 1000
    assert not any("locked" in worker.log for worker in workers)

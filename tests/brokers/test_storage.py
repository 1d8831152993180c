import pickle
import socket
import time

import pytest

import unijob
from conftest import ON_RABBITMQ, ON_REDIS
from support import raw
from support.servers import Redis, free_port
from unijob.adapter import Envelope
from unijob_contract import jobs


class Touches:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_unreadable_messages_are_kept_and_the_jobs_behind_them_run(remote, monkeypatch):
    evidence = remote.folder / "unpickled"
    for junk in [b"\xff hunter2", b'{"hunter2": 1}', b"[" * 100_000, pickle.dumps(Touches(evidence))]:
        raw.put(remote, junk)
    with monkeypatch.context() as patch:
        patch.setattr(Envelope, "dumps", lambda self: '{"v": 99, "hunter2": 1}')
        jobs.note.enqueue("from the future")
    jobs.note.enqueue("behind")
    log = remote.drain("-v").log

    assert remote.marks() == ["behind"]
    assert [(parked.job, parked.error.type) for parked in remote.parked()] == [(None, "UnreadableMessage")] * 5
    assert b'{"v": 99, "hunter2": 1}' in [parked.payload for parked in remote.parked()]
    assert not evidence.exists()
    assert "hunter2" not in log

    assert "stay parked" in remote.command("failed", "retry", "--all", code=1).stderr
    assert "message:" in remote.command("failed", "show", remote.parked()[0].id).stdout
    assert len(remote.report("failed", "discard", "--all")["discarded"]) == 5


def test_finished_jobs_leave_nothing_behind(remote):
    sent = [
        jobs.note.enqueue("plain"),
        jobs.note.using(wait=0.2).enqueue("delayed"),
        jobs.ruled.enqueue("retried", ["OSError"]),
        jobs.ruled.enqueue("discarded", ["ValueError"]),
        jobs.fails.enqueue("parked"),
    ]
    worker = remote.start()
    remote.until(lambda: len(remote.marks()) == 6 and remote.parked())
    worker.stop()
    if raw.broker(remote) != "amqp":
        assert sent[-1].id.encode() in raw.everything(remote)
    remote.command("failed", "discard", "--all")

    assert not any(vars(remote.counts()).values())
    if raw.broker(remote) != "amqp":  # there, the counts are all there is
        left = raw.everything(remote)
        assert [each.job for each in sent if each.id.encode() in left] == []


@pytest.mark.parametrize("names", [ON_REDIS, ON_RABBITMQ], ids=["redis", "amqp"])
def test_backends_on_one_broker_never_see_each_others_jobs(make_site, names):
    sites = [make_site(name) for name in names]
    for site in sites:
        site.configure(queue_prefix=sites[0].prefix)
        jobs.fails.enqueue(site.adapter.url.backend)
    for done, site in enumerate(sites, 1):
        site.drain()
        assert site.marks() == [each.adapter.url.backend for each in sites[:done]]
        assert len(site.parked()) == 1


def test_a_url_as_people_paste_it_works(networked):
    scheme, _, rest = networked.url.partition("://")
    networked.url = f"  {scheme.upper()}://{rest.removesuffix('/0')} \n"
    networked.configure()
    jobs.note.enqueue("pasted")
    networked.drain()
    assert networked.marks() == ["pasted"]


def test_a_wrong_password_is_one_message_without_it(networked):
    networked.url = networked.url.replace("s3cret", "hunter2")
    networked.configure()
    with pytest.raises(unijob.EnqueueError, match=r"(?i)auth|access") as caught:
        jobs.note.enqueue("refused")
    [line] = networked.command("worker", code=1).stderr.splitlines()
    assert "hunter2" not in line + str(caught.value)


@pytest.mark.parametrize("name", [*ON_REDIS, *ON_RABBITMQ])
def test_tls_works_and_checks_the_certificate(make_site, name):
    site = make_site(name, tls=True)
    jobs.parent.enqueue("secure")
    site.drain()
    assert site.marks() == ["secure"]

    for untrusted in (site.url.partition("?")[0], site.url.replace("localhost", "127.0.0.1")):
        unijob.configure(untrusted)
        with pytest.raises(unijob.EnqueueError, match="CERTIFICATE_VERIFY_FAILED"):
            jobs.note.enqueue("refused")


def test_a_redis_cluster_is_refused(server, tmp_path):
    class Cluster(Redis):
        @property
        def extra(self):
            return "--cluster-enabled", "yes", "--cluster-port", free_port()

    server("redis")  # skips without the program
    with Cluster(tmp_path / "cluster") as cluster:
        unijob.configure(f"rq+{cluster.url}")
        with pytest.raises(unijob.ConfigurationError, match="Redis Cluster"):
            jobs.note.enqueue("refused")


@pytest.mark.parametrize("name", ON_RABBITMQ)
def test_a_deleted_rabbitmq_queue_swallows_nothing(make_site, name):
    site = make_site(name)
    site.start_idle()
    with raw.channel(site) as channel:
        for queue in (site.adapter.topology.ready("default"), site.adapter.topology.failed("default")):
            channel.queue_delete(queue)
    jobs.fails.enqueue("after")
    assert site.until(site.parked)[0].job == "unijob_contract.jobs.fails"


def test_a_locked_sqlite_file_refuses_and_then_works(make_site):
    site = make_site("huey+sqlite")
    jobs.note.enqueue("before")
    with raw.database(site) as db:
        db.execute("begin immediate")
        with pytest.raises(unijob.EnqueueError, match="locked"):
            jobs.note.enqueue("refused")
    jobs.note.enqueue("after")
    assert site.counts().ready == 2


@pytest.mark.parametrize("name", ["celery+amqp", "huey+redis", "huey+sqlite"])
def test_an_empty_message_is_counted_and_parked(make_site, name):
    site = make_site(name)
    raw.put(site, b"")
    jobs.note.enqueue("behind")
    left = site.command("migrate", "--from", "default", "--to", "huey+sqlite:///other.db", "--dry-run", code=1)
    assert "Would move 1, and left 1." in left.stdout
    site.drain()
    assert (site.marks(), [each.payload for each in site.parked()]) == (["behind"], [b""])


def test_half_a_frame_from_rabbitmq_holds_up_no_reader_and_is_not_lost(make_site):
    with make_site("dramatiq+amqp").adapter.pool.acquire() as link:
        ours, theirs = socket.socketpair()
        transport, heartbeat = link._connection.transport, b"\x08" + bytes(6) + b"\xce"
        with ours, theirs, pytest.MonkeyPatch.context() as patch:  # a real server cannot be stopped in mid-frame
            patch.setattr(transport, "sock", ours)
            patch.setattr(transport, "_quick_recv", ours.recv)
            theirs.send(heartbeat[:4])
            before = link._connection.bytes_recv
            assert (link.read(), link._connection.bytes_recv) == (False, before)
            theirs.send(heartbeat[4:])
            link.read()
            assert link._connection.bytes_recv == before + 1  # py-amqp counts frames there


def test_an_idle_worker_on_redis_is_quiet_and_still_finds_a_job_that_rings_no_bell(make_site, monkeypatch):
    site = make_site("huey+redis")
    site.start_idle("-t", "8")
    with site.server.client() as client:

        def is_quiet():
            """A read is one request. The count of commands would also have each one inside a script."""
            before, began = client.info()["total_reads_processed"], time.monotonic()
            site.until(lambda: time.monotonic() > began + 3)
            requests = client.info()["total_reads_processed"] - before - 1
            return requests / (time.monotonic() - began) <= 5

        site.until(is_quiet, 15)
        monkeypatch.setattr(site.adapter, "_ringing", lambda queue: b"PING\r\n")  # as 0.2.0 sends
        jobs.note.enqueue("unannounced")
    site.wait("unannounced")

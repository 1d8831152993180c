"""The engine on RabbitMQ: logging in, the ladder of delays, refused sends, and a broker that comes back empty."""

import sys
import time

import pytest

import unijob
from support import raw
from unijob.errors import SendRefused
from unijob_contract import jobs
from unijob_engine.rabbitmq.topology import sizes

OLD_DELAYS = """
import unijob_contract.configured
from unijob_contract.jobs import note

note.using(wait=3600).enqueue("distant")
note.using(wait=2).enqueue("near")
"""


def waiting_on(site, name):
    with site.adapter.pool.acquire() as connection:
        return sizes(connection, [name])[name]


def test_a_certificate_logs_in_without_a_password(make_site):
    site = make_site("celery+amqp", tls=True)
    anonymous = "celery+amqps://" + site.url.partition("@")[2]
    site.url = f"{anonymous}&certfile={site.server.client_certificate}&auth_mechanism=external"
    site.configure()
    jobs.note.enqueue("certified")
    site.drain()
    assert site.marks() == ["certified"]

    unijob.configure(site.url.replace("=external", "=plain"))
    with pytest.raises(unijob.EnqueueError, match="ACCESS_REFUSED"):
        jobs.note.enqueue("refused")
    for query, advice in [("external", "certfile="), ("kerberos", "one of plain, amqplain, external")]:
        with pytest.raises(unijob.ConfigurationError, match=advice):
            unijob.configure(f"{anonymous}&auth_mechanism={query}")


def test_urgent_delays_do_not_hold_up_an_earlier_one(make_site):
    """From RabbitMQ 4.0 they would on a shared rung, so `run.py newer` is where this can fail."""
    site = make_site("celery+amqp")
    for priority in (9, 0):  # declaring the rungs takes a moment
        jobs.mail.using(wait=4, priority=priority).enqueue("declares")
    jobs.note.using(wait=4, priority=9).enqueue("first")
    sent = time.monotonic()
    site.until(lambda: time.monotonic() > sent + 3)
    unijob.enqueue_all(jobs.note.using(wait=4, priority=0).prepare(n) for n in range(9))

    assert site.until(lambda: waiting_on(site, site.adapter.topology.ready("default"))) == 1
    assert time.monotonic() - sent < 4 + site.lateness


def test_the_delay_queues_of_earlier_releases_drain_and_are_seen(make_site, released):
    site = make_site("celery+amqp")
    producer = site.launch([sys.executable, "-c", OLD_DELAYS], **released)
    assert producer.wait() == 0, producer.log
    jobs.note.using(wait=2).enqueue("new")
    site.until(lambda: site.counts().ready == 2)

    assert site.counts().delayed is None
    moved = site.command("migrate", "--from", "default", "--to", "huey+sqlite:///other.db")
    assert "Moved 3" in moved.stdout
    assert site.counts().delayed == 0


def test_a_send_says_which_jobs_were_refused_and_sends_the_others(make_site):
    site = make_site("dramatiq+amqp")
    site.configure(max_size=2**25)
    topology = site.adapter.topology
    with raw.channel(site) as channel:
        full = {"x-max-length": 0, "x-overflow": "reject-publish"}
        channel.queue_declare(topology.ready("mail"), durable=True, auto_delete=False, arguments=full)
        channel.queue_declare(topology.failed("spare"), durable=True, auto_delete=False, arguments=full)
    first, last, delayed = (jobs.note.using(wait=wait).prepare(wait).envelope() for wait in (0, 0, 3600))
    on_full = jobs.mail.prepare("full").envelope()
    undeclarable = jobs.note.using(queue="spare").prepare("undeclarable").envelope()
    huge = jobs.note.prepare("x" * 2**24).envelope()

    with pytest.raises(SendRefused, match="'mail': the queue may be full") as caught:
        site.adapter.send([first, on_full, undeclarable, delayed, last])
    assert caught.value.refused == {on_full.id, undeclarable.id}
    assert caught.value.confirmed == {first.id, delayed.id, last.id}
    assert not caught.value.for_good

    with pytest.raises(SendRefused, match="larger than configured max size") as caught:
        site.adapter.resend([first, huge, last])
    assert caught.value.refused == {huge.id}
    assert caught.value.confirmed == {first.id, last.id}
    assert caught.value.for_good
    assert waiting_on(site, topology.ready("default")) == 4


def test_the_rights_that_a_worker_lacks_are_named_and_the_documented_ones_suffice(make_site):
    site = make_site("dramatiq+amqp")
    ours = f"^{site.adapter.namespace}:"
    site.url = "dramatiq+" + site.server.limited_user(f"{ours}[^w]", ours, f"{ours}[^m]")
    site.configure()
    configure, read, write = site.adapter.missing_rights(["default", "mail"])
    assert f"configure {site.adapter.namespace}:wait-250ms" in configure
    assert f"read {site.adapter.namespace}:mail:failed, {site.adapter.namespace}:mail:ready, and" in read
    assert "write to amq.default" in write

    site.url = "dramatiq+" + site.server.limited_user(ours, f"{ours}|^amq.default$", ours)
    site.configure()
    assert site.adapter.missing_rights(["default", "mail"]) == []
    assert waiting_on(site, site.adapter.topology.ready("default")) is None
    jobs.fails.using(wait=0.3).enqueue("delayed")
    site.start()
    site.until(site.parked)

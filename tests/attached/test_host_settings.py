"""A host's transport, its way of logging in, and its key prefix."""

import ssl

import pika
import pytest
from celery import Celery
from dramatiq.brokers.rabbitmq import RabbitmqBroker

import unijob
from support.released import released_0_3  # noqa: F401
from unijob._config.settings import settings
from unijob._features.pause.pauses import Pauses
from unijob_celery import CeleryAdapter
from unijob_contract import jobs
from unijob_dramatiq import DramatiqAdapter


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("gcpubsub://projects/shop", "Google Pub/Sub"),
        ("confluentkafka://localhost:9092", "Kafka"),
        ("azureservicebus://name:hunter2@shop", "Azure Service Bus"),
        ("azurestoragequeues://hunter2@shop", "Azure Storage Queues"),
        ("sqla+sqlite:///celery.db", "SQLAlchemy"),
        ("mongodb://user:hunter2@localhost/jobs", "MongoDB"),
    ],
)
def test_a_transport_without_a_confirmed_send_is_refused_by_name(url, name, tmp_path):
    app = Celery(set_as_current=False, broker=url)
    unijob.configure(CeleryAdapter(app), store=f"sqlite:///{tmp_path}/store.db")  # the host's own tasks go on
    with pytest.raises(unijob.ConfigurationError, match=f"cannot send jobs through {name}:") as refused:
        jobs.note.enqueue("refused")
    assert "hunter2" not in str(refused.value)


def test_an_unknown_transport_is_refused_and_the_file_system_takes_jobs(tmp_path):
    store = f"sqlite:///{tmp_path}/store.db"
    app = Celery(set_as_current=False, broker_transport="kombu.transport.virtual:Transport")
    unijob.configure(CeleryAdapter(app), store=store)
    with pytest.raises(unijob.ConfigurationError, match=r"the transport kombu\.transport\.virtual"):
        jobs.note.enqueue("refused")

    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    app = Celery(set_as_current=False, broker="filesystem://", broker_transport_options=folders)
    unijob.configure(CeleryAdapter(app), store=store)
    jobs.note.enqueue("filed")
    assert len(list(tmp_path.glob("*.celery.msg"))) == 1


@pytest.mark.parametrize("backend", ["celery", "dramatiq"])
def test_a_host_that_logs_in_by_certificate_sends_jobs(make_site, backend):
    site = make_site(f"attached-{backend}+amqp", tuning={})
    port, own = site.server.tls_port, str(site.server.client_certificate)
    authority = str(site.server.certificates / "ca.pem")
    if backend == "celery":
        app = Celery(set_as_current=False, broker=f"amqp://nobody:wrong@localhost:{port}//")
        app.conf.broker_login_method = "EXTERNAL"
        app.conf.broker_use_ssl = {"certfile": own, "keyfile": own, "ca_certs": authority}
        adapter = CeleryAdapter(app)
    else:
        context = ssl.create_default_context(cafile=authority)
        context.load_cert_chain(own)
        login = {"credentials": pika.credentials.ExternalCredentials(), "ssl_options": pika.SSLOptions(context)}
        adapter = DramatiqAdapter(RabbitmqBroker(host="localhost", port=port, **login))
    unijob.configure(adapter)
    jobs.note.enqueue("by certificate")
    assert site.counts().ready == 1

    if backend == "celery":  # left to itself, py-amqp would choose the certificate here too
        app.conf.broker_login_method = "PLAIN"
        unijob.configure(CeleryAdapter(app))
        with pytest.raises(unijob.EnqueueError, match="ACCESS_REFUSED"):
            jobs.note.enqueue("by a wrong password")


def with_key_prefix(site, prefix):
    site.tuning = {"conf": {"broker_transport_options": {"global_keyprefix": prefix}}}
    site.configure()
    return settings().opened_store


def keys_of(site):
    with site.server.client() as client:
        client.select(1)
        return {key.decode() for key in client.scan_iter()}


def test_the_store_is_under_celerys_key_prefix_even_beside_another_applications(make_site):
    site = make_site("attached-celery+redis", tuning={})
    unijob.pause("mail")
    theirs = keys_of(site)

    with_key_prefix(site, "shop:")
    jobs.note.enqueue("sent before the store is first used")
    with_key_prefix(site, "shop:")  # as another process would
    unijob.pause("spare")
    ours = keys_of(site) - theirs
    assert {key for key in ours if not key.startswith("shop:")} == set()
    assert "shop:unijob-store:format" in ours


@pytest.mark.newest
def test_a_store_that_0_3_made_outside_the_prefix_stays_in_use(make_site, released_0_3):  # noqa: F811
    site = make_site("attached-celery+redis", tuning={})
    with_key_prefix(site, "shop:")
    site.command("pause", "mail", **released_0_3)
    assert "unijob-store:format" in keys_of(site)

    assert Pauses(settings().opened_store).read().is_paused("mail")
    assert not any(key.startswith("shop:unijob-store") for key in keys_of(site))

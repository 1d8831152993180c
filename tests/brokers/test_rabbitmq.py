"""The engine on RabbitMQ: logging in, the ladder of delays, refused sends, and a broker that comes back empty."""

import pytest

import unijob
from unijob_contract import jobs


def test_a_certificate_logs_in_without_a_password(make_site):
    site = make_site("dramatiq+amqp", tls=True)
    anonymous = "dramatiq+amqps://" + site.url.partition("@")[2]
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

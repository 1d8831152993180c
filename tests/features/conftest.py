import pytest

from unijob._config.settings import settings

URLS = ["huey+sqlite", "rq+redis", "celery+amqp"]
HOSTS = ["attached-celery+redis", "attached-rq+redis", "attached-dramatiq+amqp", "attached-huey+sqlite"]


@pytest.fixture
def featured(make_site, server):
    """Makes a site that has a store. RabbitMQ's is on PostgreSQL from a URL, so that each kind is used."""

    def make(name, **options):
        site = make_site(name, app="features.jobs")
        if name.endswith("amqp"):
            own = f"sqlite:///{site.folder}/store.db"
            options["store"] = own if "attached" in name else server("postgresql").url
        if options:
            site.configure(**options)
        site.store = settings().opened_store
        return site

    return make

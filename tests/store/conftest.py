import pytest

from unijob._config.settings import settings


@pytest.fixture(autouse=True)
def no_schedules(own_hooks):
    pass


@pytest.fixture(params=["redis", "sqlite", "postgresql"])
def stored(request, make_site, server):
    """A site on each kind of store, which is apart from its broker."""
    site = make_site("huey+sqlite", app="store.jobs")
    site.store_server = None if request.param == "sqlite" else server(request.param)
    url = site.store_server.url if site.store_server else f"sqlite:///{site.folder}/store.db"
    site.store_url = url.replace("postgresql:", "postgresql+psycopg:")
    site.configure(store=site.store_url)
    site.store = settings().opened_store
    return site

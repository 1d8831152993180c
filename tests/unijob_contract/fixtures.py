"""The suite's fixtures, for an adapter that is chosen by URL."""

import pytest

import unijob
from unijob.adapter import Destroying, implements
from unijob_contract.deployment import Deployment


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch, tmp_path):
    # Whatever URL the developer has set, no test goes near it.
    for name in ("UNIJOB_URL", "UNIJOB_APP"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TEST_JOURNAL", str(tmp_path / "journal"))
    unijob.configure("inline://")


@pytest.fixture
def broker():
    """Override it with an object whose `frozen()` and `stopped()` are context managers, to test outages too."""


@pytest.fixture
def site(backend_url, broker, tmp_path):
    """Any adapter."""
    site = Deployment(backend_url, tmp_path, broker)
    yield site
    site.close()
    if implements(site.adapter, Destroying):
        site.adapter.destroy()


@pytest.fixture
def waiting(site):
    """One on which jobs wait."""
    site.needs("delay")
    return site


@pytest.fixture
def remote(site):
    """One whose jobs run by `unijob worker`."""
    if not site.remote:
        pytest.skip("it has no worker")
    return site


@pytest.fixture
def networked(remote):
    """One whose server the tests may stop."""
    if remote.server is None:
        pytest.skip("no `broker` fixture was given")
    return remote

"""The example adapter, installed as its own package, keeps the contract as any third party would show it."""

import json
import os

import pytest

from support.examples import install
from unijob_contract.suite import *  # noqa: F403


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    return install("procrastinate_adapter", tmp_path_factory.mktemp("procrastinate"))


@pytest.fixture
def broker(server):
    return server("postgresql")


@pytest.fixture
def backend_url(broker, package, monkeypatch):
    monkeypatch.syspath_prepend(package)
    monkeypatch.setenv("PYTHONPATH", str(package), prepend=os.pathsep)
    return f"procrastinate+{broker.url}"


def test_the_probes_run_on_it_and_agree_with_what_it_declares(remote):
    report = json.loads(remote.command("probe", "--json", "--only", "delay,priority,retries,queues").stdout)
    assert report["results"]["priority"] == {"position": 1, "levels": 10}
    assert report["disagreements"] == []

"""The Procrastinate adapter keeps the contract, as any third party would show it."""

import json

import pytest

from unijob_contract.suite import *  # noqa: F403


@pytest.fixture
def broker(server):
    return server("postgresql")


@pytest.fixture
def backend_url(broker):
    return f"procrastinate+{broker.url}"


def test_the_probes_run_on_it_and_agree_with_what_it_declares(remote):
    report = json.loads(remote.command("probe", "--json", "--only", "delay,priority,retries,queues").stdout)
    assert report["results"]["priority"] == {"position": 1, "levels": 10}
    assert report["disagreements"] == []

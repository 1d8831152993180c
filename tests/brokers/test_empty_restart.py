"""A broker that comes back without its data."""

import pytest

from unijob._config.adapters import open_url
from unijob_contract import jobs


@pytest.mark.parametrize("name", ["rq+redis", "celery+amqp"])
def test_jobs_that_are_accepted_afterwards_run_and_are_parked(make_site, name):
    site = make_site(name)
    jobs.mail.using(wait=0.5).enqueue("before")
    jobs.note.using(wait=0.5).enqueue("before")
    site.start("-q", "default")
    site.wait("before")
    site.server.restart_empty()

    # Another sender declares the rung anew, so this one's message does not come back to tell it what is missing.
    open_url(site.url, site.prefix).send([jobs.mail.using(queue="spare", wait=0.5).prepare(0).envelope()])
    jobs.mail.using(wait=0.5).enqueue("unserved")
    jobs.note.enqueue("after")
    jobs.fails.using(wait=0.5).enqueue("parked")
    site.wait("after")
    assert [parked.job for parked in site.until(site.parked)] == [jobs.fails.name]
    site.until(lambda: site.counts("mail").ready == 1)

"""What a worker does when the broker answers, and refuses a job's next run."""

import pytest

import unijob
from unijob._config.settings import settings
from unijob.errors import SendRefused
from unijob_contract import journal


@pytest.fixture
def fails_once(job_queue, own_hooks):
    @unijob.job(name="fails.once", retry=unijob.Retry(wait=0), keep_result=60)
    def fails_once():
        journal.write(unijob.current().attempt)
        if unijob.current().attempt == 1:
            raise OSError

    return fails_once


def refuse(monkeypatch, *, for_good):
    adapter = settings().adapter
    resend = adapter.resend

    def refusing(envelopes, **options):
        if for_good or not envelopes[0].run_at:
            raise SendRefused("no room", refused=[envelopes[0].id], for_good=for_good)
        resend(envelopes, **options)

    monkeypatch.setattr(adapter, "resend", refusing)


def test_a_retry_that_is_refused_for_good_is_parked(job_queue, fails_once, monkeypatch):
    sent = fails_once.enqueue()
    refuse(monkeypatch, for_good=True)
    job_queue.drain(raise_errors=False)

    assert [(each.id, each.error.type) for each in job_queue.parked] == [(sent.id, "SendRefused")]
    assert unijob.result(sent.id).state == "failed"


def test_a_retry_that_a_full_queue_refuses_waits_as_a_delayed_job(job_queue, fails_once, monkeypatch):
    fails_once.enqueue()
    refuse(monkeypatch, for_good=False)
    job_queue.drain(advance=10)
    assert journal.marks() == [1, 2]

import pytest

from unijob.adapter import TimeoutLevel
from unijob_contract import jobs


def test_a_fractional_timeout_is_raised_in_the_job(site):
    site.needs("timeout")
    stalls = ["cpu", "sleep", "socket", "regex"] if site.can.timeout >= TimeoutLevel.INTERRUPTS else ["cpu"]
    site.start_idle()
    for how in stalls:
        jobs.stalls.enqueue(how)

    for how in stalls:
        assert 0.3 <= site.wait(how)[0].took < 10, how
    assert site.entries("swallowed") == []


def test_an_async_job_is_told_too_and_may_clean_up(site):
    site.needs("timeout")
    site.start_idle()
    for how in ("await", "block"):
        jobs.stalls_async.enqueue(how)
        assert 0.3 <= site.wait(how)[0].took < 10, how


def test_a_job_that_runs_on_is_killed_before_its_retry_starts(site):
    site.needs("retry")
    if site.can.timeout < TimeoutLevel.KILLS:
        pytest.skip("its timeouts don't kill")
    jobs.runs_on.enqueue()
    site.start("-c", "2")
    [parked] = site.until(site.parked)

    assert [(run.attempt, run.alive) for run in site.entries("runs on")] == [(1, []), (2, [])]
    assert parked.error.type == "JobTimeout"
    jobs.note.enqueue("next")
    assert site.wait("next")
    assert [run.error for run in site.wait("on_failure")] == ["JobTimeout"]

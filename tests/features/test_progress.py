import logging

import pytest

import unijob
from features import jobs
from unijob._features.results import records
from unijob_contract import journal


@pytest.mark.parametrize("name", ["huey+sqlite", "attached-rq+redis"])
def test_the_last_report_shows_while_the_job_runs_and_a_bad_one_fails_nothing(featured, name):
    site = featured(name)
    sent = jobs.exports.enqueue()
    assert unijob.result(sent.id).progress is None
    site.start()
    site.until(lambda: getattr(unijob.result(sent.id).progress, "done", 0) == 10_000)
    journal.open_gate()

    found = unijob.result(sent.id).wait(20)
    assert (found.state, found.progress.total, found.progress.message) == ("succeeded", 10_000, "row 10000")


def test_reports_are_few_writes_and_need_keep_result(job_queue, own_hooks, monkeypatch, caplog):
    writes = []
    monkeypatch.setattr(records, "amend", lambda *given, **changes: writes.append(changes))
    journal.open_gate()
    jobs.exports.enqueue()
    unijob.job(lambda: unijob.current().report(1), name="forgetful").enqueue()
    job_queue.drain()
    assert len(writes) < 10
    assert "forgetful reports its progress, which is kept only with keep_result" in caplog.text


def test_the_log_names_the_step_at_which_a_job_stops_and_resumes(job_queue, caplog):
    caplog.set_level(logging.INFO, "unijob")
    sent = jobs.in_steps.enqueue()
    job_queue.interrupt(jobs.in_steps, after="fetch")
    job_queue.drain()
    assert journal.marks() == ["fetch"]
    job_queue.drain()

    assert journal.marks() == ["fetch", "load"]
    assert [line.partition(f"[{sent.id}] ")[2] for line in caplog.messages] == [
        "stops before the step 'load'.",
        "resumes at the step 'load'.",
    ]

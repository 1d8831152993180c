from datetime import timedelta

import unijob
from unijob import _clock
from unijob.adapter import Consuming, implements
from unijob_contract import jobs


def attempts(site, mark):
    return [run.attempt for run in site.entries(mark)]


def test_retries_and_discards_make_exactly_the_stated_runs(site):
    site.needs("retry")
    sent = jobs.ruled.enqueue("recovers", ["OSError", "KeyError", "OSError"])  # each rule counts its own
    jobs.ruled.enqueue("discarded at once", ["ValueError"])
    jobs.ruled.enqueue("discarded at last", ["KeyError"] * 9)
    jobs.mutates.enqueue(["original"])
    jobs.ships.enqueue(jobs.Order(7))
    worker = site.start()
    for mark, runs in [("recovers", 4), ("discarded at last", 2), ("mutates", 2), ("load", 2)]:
        site.wait(mark, runs)
    if implements(site.adapter, Consuming):
        worker.stop()
        site.drain()
        assert site.parked() == []

    assert attempts(site, "recovers") == [1, 2, 3, 4]
    assert {run.id for run in site.entries("recovers")} == {sent.id}
    assert attempts(site, "discarded at once") == [1]
    assert attempts(site, "discarded at last") == [1, 2]
    assert [run.items for run in site.entries("mutates")] == [["original"], ["original"]]
    assert (attempts(site, "load"), attempts(site, "shipped")) == ([1, 2], [])


def test_with_no_rule_left_a_job_is_parked_with_its_traceback(waiting):
    waiting.needs("retry")
    errors = ["ValueError", "SystemExit", "Unprintable"]
    sent = {error: jobs.fails.enqueue(error, [error] * 9).id for error in errors}
    sent["OSError"] = jobs.ruled.enqueue("OSError", ["OSError"] * 9).id
    waiting.start()
    waiting.until(lambda: len(waiting.parked()) == 4)

    assert {parked.error.type: parked.id for parked in waiting.parked()} == sent
    assert all("in _follow" in parked.error.traceback for parked in waiting.parked())
    assert [attempts(waiting, error) for error in sent] == [[1], [1], [1], [1, 2, 3]]


def test_retries_wait_and_later_uses_no_attempt(waiting):
    waiting.needs("retry")
    waiting.start_idle()
    jobs.backs_off.enqueue("waits", ["Later", "OSError", "Later", "OSError"])
    runs = waiting.wait("waits", 5)

    assert [run.attempt for run in runs] == [1, 1, 2, 2, 3]
    for before, after, wait in zip(runs, runs[1:], [0.3, 1, 0.3, 2], strict=False):
        assert wait <= after.at - before.at <= wait + waiting.lateness


def test_a_rule_moves_its_retries(site):
    site.needs("priority", "queue", "retry")
    jobs.moves.enqueue("moves", ["OSError"])
    site.start()
    assert [(run.queue, run.priority) for run in site.wait("moves", 2)] == [("default", 5), ("second-tries", 8)]


def test_an_unknown_job_waits_for_a_worker_that_knows_it(remote):
    remote.needs("delay")
    remote.adapter.send([jobs.note.prepare("new").envelope().replace(job="shop.new")])
    jobs.note.enqueue("behind")
    old = remote.drain()
    assert (remote.marks(), remote.parked()) == (["behind"], [])
    assert "this worker has no job 'shop.new'" in old.log

    remote.configure(overrides={"unijob_contract.jobs.note": {"aliases": ["shop.new"]}})
    remote.start()
    assert attempts(remote, remote.wait("new")[0].mark) == [1]


def test_a_job_that_stays_unknown_for_half_an_hour_is_parked(remote):
    since = _clock.now() - timedelta(minutes=30)
    remote.adapter.send([jobs.note.prepare("gone").envelope().replace(job="os.abort", unknown_since=since)])
    remote.drain()
    assert [(parked.job, parked.error.type) for parked in remote.parked()] == [("os.abort", "UnknownJob")]


def test_fields_of_a_later_release_survive_retries_and_parking(remote):
    remote.needs("retry")
    text = jobs.ruled.prepare("future", ["OSError"] * 3).envelope().dumps()
    remote.adapter.send([unijob.Envelope.loads(text[:-1] + ',"colour":{"r":1.50}}')])
    remote.start()
    [parked] = remote.until(remote.parked)
    assert b'"colour":{"r":1.50}' in parked.payload


def test_a_job_that_kills_its_process_starts_five_times_and_spares_the_others(remote):
    jobs.dies.enqueue("dies")
    jobs.note.enqueue("behind")
    remote.drain()

    [parked] = remote.parked()
    assert (attempts(remote, "dies"), attempts(remote, "behind")) == ([1] * 5, [1])
    assert "began 5 times and never ended" in parked.error.message

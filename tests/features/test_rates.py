from bisect import bisect_left

import pytest

import unijob
from features import jobs
from features.conftest import HOSTS, URLS
from unijob import _clock
from unijob._config.settings import settings
from unijob_contract import journal
from unijob_contract.jobs import note


def most_in_a_window(runs, seconds):
    times = sorted(run.at for run in runs)
    return max(bisect_left(times, at + seconds) - n for n, at in enumerate(times))


@pytest.mark.parametrize("name", [*URLS, *HOSTS, "thread", "inline"])
def test_no_window_holds_more_than_the_rate_and_others_pass(featured, name):
    site = featured(name)
    unijob.enqueue_all(jobs.rated.prepare("rated") for _ in range(40))
    jobs.rated.enqueue("other key", "b")
    note.enqueue("other job")
    for _ in range(2):
        site.start()

    runs = site.wait("rated", 40)
    # A job writes its line some time after its start, and that time varies on a busy machine.
    assert most_in_a_window(runs, 0.75) <= 11
    assert runs[-1].at - runs[0].at >= 3.4
    assert name == "inline" or max(site.wait(mark)[0].at for mark in ("other key", "other job")) < runs[-1].at
    site.until(lambda: site.store.count_entries() == 0)
    assert len(site.entries("rated")) == 40


def test_nothing_bunches_after_an_outage_and_a_killed_worker_strands_nothing(hasty, featured):
    site = featured("rq+redis")
    unijob.enqueue_all(jobs.rated.prepare(n) for n in range(50))
    doomed = site.start("-c", "3")
    site.wait(5)
    doomed.kill()
    assert site.report("status")["blocked"] > 0
    site.start("-c", "3")

    site.until(lambda: len(set(site.marks())) == 50)
    assert most_in_a_window(site.entries(), 0.75) <= 11


def test_a_burst_and_retries_count_by_the_tests_clock(job_queue):
    jobs.slow.enqueue("a", ["OSError"])
    jobs.slow.enqueue("b")
    job_queue.drain()
    assert journal.marks() == ["a", "b"]
    job_queue.drain(advance=59)
    assert len(journal.marks()) == 2
    job_queue.drain(advance=2)
    assert journal.marks() == ["a", "b", "a"]


def test_a_backlog_costs_linear_work_and_gets_the_whole_allowance(job_queue, own_hooks, monkeypatch):
    starts, read, store = [], [], settings().opened_store
    job = unijob.job(lambda: starts.append(_clock.now()), name="hourly", rate=unijob.Rate(1, per=3600))
    real = store.first_entries

    def first_entries(name, *given):
        found = real(name, *given)
        if name.startswith("rate:"):
            read.extend(found)
        return found

    monkeypatch.setattr(store, "first_entries", first_entries)
    runs = 0
    for _ in range(10):
        unijob.enqueue_all(job.prepare() for _ in range(100))
        runs += job_queue.drain()
    runs += job_queue.drain(advance=1000 * 3600)

    assert len(starts) == 1000
    assert runs < 2 * 1000
    assert len(read) < 4 * 1000
    assert (starts[-1] - starts[0]).total_seconds() == pytest.approx(999 * 3600, abs=60)


def test_with_a_limit_neither_is_held_while_waiting_for_the_other(featured):
    site = featured("thread")
    jobs.limited.enqueue("holder", gated=True)
    site.wait("holder")
    unijob.enqueue_all(jobs.rated_and_limited.prepare("both") for _ in range(2))
    site.until(lambda: site.store.count_entries() == 2)
    journal.open_gate()

    site.wait("both", seconds=20)  # no start was spent while it was blocked
    jobs.limited.enqueue("after")
    site.wait("after", seconds=10)  # and the second holds no slot while it waits for its start
    assert site.marks() == ["holder", "both", "after"]


def test_what_cannot_be_honoured_is_refused():
    for wrong in (lambda: unijob.Rate(0), lambda: unijob.Rate("10/s"), lambda: unijob.Rate(1, per=0, brust=2)):
        with pytest.raises(unijob.InvalidOption):
            wrong()
    unijob.configure("celery+amqp://localhost")
    for call in (jobs.rated.prepare("a"), jobs.refresh.prepare("a")):
        with pytest.raises(unijob.UnsupportedOption, match="needs a store"):
            unijob.enqueue_all([call])
    with pytest.raises(unijob.UnsupportedOption, match="needs a store"):
        unijob.chain(note.prepare("a")).enqueue()

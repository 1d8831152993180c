from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

import unijob
from features import jobs
from features.conftest import HOSTS, URLS
from unijob._features import debounce
from unijob.contrib.sqlalchemy import install
from unijob_contract import journal
from unijob_contract.jobs import note


def texts(page):
    return [entry.text for entry in journal.read() if entry.mark == page]


@pytest.mark.parametrize("name", [*URLS[1:], HOSTS[3]])
def test_the_last_call_wins_and_one_during_a_run_causes_another_after_it(featured, name):
    site = featured(name)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(jobs.index.enqueue, ["home"] * 8, range(8)))
    jobs.index.enqueue("home", "gated")
    for _ in range(2):
        site.start()
    site.until(lambda: "gated" in texts("home"))
    jobs.index.enqueue("home", "edited")
    jobs.index.using(wait=1.5).enqueue("about", "other key")
    site.wait("about")
    assert texts("home")[-1] == "gated"
    journal.open_gate()

    site.until(lambda: texts("home")[-1] == "edited")
    assert site.marks()[-2:] == ["done", "home"]
    assert len(texts("home")) < 10  # max_wait may let one through on a slow machine


def test_equal_arguments_are_one_series_however_they_are_spelt(job_queue):
    jobs.refresh.enqueue("a")
    job_queue.drain(advance=3)
    jobs.refresh.enqueue(page="a")
    jobs.refresh.enqueue("b")
    job_queue.drain(advance=3)
    assert journal.marks() == []
    job_queue.drain(advance=3)
    assert journal.marks() == ["a", "b"]


@pytest.mark.parametrize("lagging", [False, True])
def test_a_steady_stream_runs_by_max_wait_also_behind_a_backlog(job_queue, lagging):
    for n in range(20):
        jobs.index.enqueue("home", n)
        job_queue.drain(advance=0.3, only=[note] if lagging and n != 10 else None)
    assert texts("home") and texts("home")[0] <= 7
    job_queue.drain(advance=1)
    assert (texts("home")[-1], texts("home"), len(texts("home")) < 8) == (19, sorted(texts("home")), True)


def test_a_kill_between_the_send_and_the_mark_loses_no_run(job_queue, monkeypatch):
    def killed(*given):
        raise SystemExit

    jobs.index.enqueue("home", "first")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(debounce._Series, "mark", killed)
        jobs.index.enqueue("home", "last")
    job_queue.drain(advance=1)
    assert texts("home") == ["first", "last"]


def test_what_rolls_back_supersedes_nothing_and_leaves_no_flow(featured, own_hooks):
    site = featured("huey+sqlite")
    install(maker := sessionmaker(create_engine(f"sqlite:///{site.folder}/app.db")))
    with maker.begin():
        jobs.index.enqueue("home", "committed")
        kept = unijob.chain(jobs.echo.prepare(1), jobs.echo.prepare(unijob.PREVIOUS)).enqueue()
        assert site.counts().ready == 0
    with maker() as session:
        session.begin()
        jobs.index.enqueue("home", "rolled back")
        dropped = unijob.chain(note.prepare("rolled back")).enqueue()
    site.start()

    site.wait("home")
    assert (texts("home"), unijob.result(kept.id).wait(20).value) == (["committed"], 1)
    assert (unijob.result(dropped.id).state, site.store.count_waiters(f"held:flow:{dropped.id}")) == ("unknown", 0)


def test_inline_each_call_runs_at_once():
    unijob.configure("inline://")
    jobs.refresh.enqueue("a")
    assert journal.marks() == ["a"]

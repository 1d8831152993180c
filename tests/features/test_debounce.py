from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from cryptography.fernet import Fernet
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

import unijob
from features import jobs
from features.conftest import HOSTS, URLS
from unijob._config.settings import settings
from unijob._enqueue.enqueue import send
from unijob._features.debounce.series import Series
from unijob._runtime import runtime
from unijob._timings import timings
from unijob.contrib.sqlalchemy import install
from unijob_contract import journal
from unijob_contract.jobs import note
from unijob_contract.waiting import wait_for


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
        patch.setattr(Series, "mark_sent", killed)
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
    assert (unijob.result(dropped.id).state, site.store.count_entries(f"held:flow:{dropped.id}")) == ("unknown", 0)


def test_inline_each_call_runs_at_once():
    unijob.configure("inline://")
    jobs.refresh.enqueue("a")
    assert journal.marks() == ["a"]


@pytest.fixture
def save(own_hooks):
    return unijob.job(note.__wrapped__, name="save", debounce=unijob.Debounce(5, key=lambda *given: 1))


@pytest.mark.parametrize("late_by", [0.1, 3, 60])
def test_a_call_that_is_sent_late_does_not_replace_a_later_one(job_queue, save, late_by):
    slow = save.prepare("older").envelope()
    job_queue.drain(advance=0.01)
    save.enqueue("last")
    job_queue.drain(advance=late_by)
    send(settings().adapter, [slow])
    job_queue.drain(advance=10)
    assert journal.marks() == ["last"]


def test_a_call_beats_an_earlier_one_from_a_clock_that_is_ahead(job_queue, save):
    ahead = save.prepare("older").envelope()
    send(settings().adapter, [ahead.replace(enqueued_at=ahead.enqueued_at + timedelta(seconds=0.9))])
    save.enqueue("last")
    job_queue.drain(advance=10)
    assert journal.marks() == ["last"]


def test_a_cancelled_or_expired_call_replaces_none(job_queue, save):
    for text in ("first", "last that lives"):
        save.enqueue(text)
    unijob.cancel(save.enqueue("cancelled").id)
    save.using(expires=1).enqueue("expired")
    job_queue.drain(only=[note], advance=7)
    job_queue.drain()
    assert journal.marks() == ["last that lives"]


def test_a_series_lasts_while_a_call_waits_and_a_day_longer(job_queue, save):
    save.using(priority=9).enqueue("stale")
    key = Series(settings().opened_store, save._declaration, save.enqueue("last")).key
    job_queue.drain(only=[note], advance=timedelta(days=30))
    job_queue.drain()
    assert journal.marks() == ["last"]

    job_queue.drain(advance=timedelta(days=2))
    assert settings().opened_store.read(key) is None


def test_a_call_that_the_broker_has_lost_does_not_replace_one_from_the_outbox(job_queue, save):
    slow = save.prepare("older").envelope()
    job_queue.drain(advance=1)
    save.enqueue("purged")
    settings().adapter.waiting.clear()
    job_queue.drain(advance=timedelta(hours=2))
    send(settings().adapter, [slow])
    job_queue.drain(advance=10)
    assert journal.marks() == ["older"]


def test_calls_under_an_old_name_are_in_the_same_series(job_queue, own_hooks):
    def declare(**names):
        return unijob.job(note.__wrapped__, debounce=unijob.Debounce(5, key=lambda *given: 1), **names)

    with runtime.isolated():
        declare(name="old").enqueue("before the rename")
    declare(name="new", aliases=["old"]).enqueue("after")
    job_queue.drain(advance=10)
    assert journal.marks() == ["after"]


def test_a_run_keeps_its_turn_for_longer_than_a_lease(own_hooks, monkeypatch):
    monkeypatch.setattr(timings, "lease", 0.4)
    monkeypatch.setattr(timings, "renew", 0.05)
    unijob.configure("thread://")
    postponed = []
    unijob.subscribe(lambda event: event.name == "postponed" and postponed.append(event))

    @unijob.job(name="long", debounce=unijob.Debounce(0, key=lambda text: 1))
    def long(text):
        journal.write(text)
        if text == "first":
            long.enqueue("second")
            wait_for(lambda: len(postponed) >= 3 or "second" in journal.marks())
            journal.write("first has ended")

    long.enqueue("first")
    wait_for(lambda: len(journal.marks()) == 3)
    assert journal.marks() == ["first", "first has ended", "second"]


def test_max_wait_holds_for_every_key_under_a_shared_rate(job_queue, own_hooks):
    options = {"debounce": unijob.Debounce(1, max_wait=2), "rate": unijob.Rate(1, per=1)}
    job = unijob.job(lambda page: journal.write(str(page)), name="both", **options)
    for _ in range(40):
        unijob.enqueue_all(map(job.prepare, "abcd"))
        job_queue.drain(advance=0.3)
    assert set(journal.marks()) == set("abcd")


def test_with_keys_the_arguments_cannot_be_guessed_from_their_hash():
    found = set()
    for keys in ([], [Fernet.generate_key()], [Fernet.generate_key()]):
        unijob.configure("inline://", keys=keys)
        found.add(jobs.refresh.enqueue("4821").debounce_key)
    assert len(found) == 3

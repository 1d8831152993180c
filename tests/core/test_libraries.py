"""What a library can ask of its host, and what it can do without."""

from datetime import timedelta

import pytest

import unijob
from unijob_contract import jobs
from unijob_contract.journal import marks

FEATURES = ["background", "queue", "priority", "delay", "timeout", "retry", "store"]


def lacking():
    return [feature for feature in FEATURES if not unijob.supports(feature)]


def test_supports_answers_for_the_backend_in_force():
    assert lacking() == ["background", "delay"]
    unijob.configure("thread://")
    assert lacking() == []
    unijob.configure("dramatiq+amqp://localhost:1")
    assert lacking() == ["store"]
    unijob.configure("thread://", backends={"other": "inline://"})
    assert lacking() == ["background", "delay", "store"]
    with pytest.raises(unijob.InvalidOption, match="Did you mean 'delay'"):
        unijob.supports("delays")


def test_an_optional_delay_runs_at_once_only_where_nothing_can_wait():
    optional = {"*": {"optional": ["delay"]}}
    unijob.configure("inline://", overrides=optional)
    assert jobs.note.using(wait=3600).enqueue("at once").run_at is None
    assert marks() == ["at once"]
    unijob.configure("huey+sqlite:///jobs.db", overrides=optional)
    sent = jobs.note.using(wait=3600).enqueue("later")
    assert sent.run_at - sent.enqueued_at == timedelta(hours=1)


def test_later_with_an_optional_delay_runs_again_at_once_and_not_without_end():
    attempts = []

    @unijob.job(optional=["delay"], retry=unijob.Retry(on=OSError))
    def polls(ready_at):
        attempts.append(unijob.current().attempt)
        if len(attempts) == 1:
            raise OSError
        if len(attempts) < ready_at:
            raise unijob.Later(3600)

    polls.enqueue(4)
    assert attempts == [1, 2, 3, 4]
    attempts.clear()
    with pytest.raises(unijob.UnsupportedOption, match="raised Later 5 times, and inline:// cannot wait"):
        polls.enqueue(100)
    assert attempts == [1, 2, 3, 4, 5, 6]


def test_a_test_can_take_delays_away(job_queue):
    @unijob.job(optional=["delay"])
    def waits():
        if unijob.current().attempt == 1:
            raise unijob.Later(3600)

    job_queue.pretend_lacking("delay")
    assert lacking() == ["delay", "store"]
    waits.using(wait=3600).enqueue()
    assert job_queue.drain() == 2

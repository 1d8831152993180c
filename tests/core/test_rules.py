from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

import unijob
from support.recording import record
from unijob import _clock
from unijob._timings import timings
from unijob.adapter import JobFailed, NotSettled, deliver
from unijob.errors import BrokerError
from unijob_contract import jobs


@pytest.fixture
def follow(monkeypatch):
    """Delivers an envelope and whatever it leads to, on a clock that jumps. Returns the waits in seconds."""
    clock = [datetime.now(UTC)]
    monkeypatch.setattr(_clock, "now", lambda: clock[0])

    def run(adapter, most=100):
        waits = []
        while adapter.sent and len(waits) < most:
            envelope = adapter.sent.pop()
            waits.append(((envelope.run_at or clock[0]) - clock[0]).total_seconds())
            clock[0] = envelope.run_at or clock[0]
            with suppress(JobFailed):
                deliver(adapter, envelope.dumps(), envelope.queue)
        return waits[1:]

    return run


def failing(*rules):
    adapter = record({"overrides": {"*": {"retry": rules}}})
    jobs.fails.enqueue("fails", ["OSError"] * 200)
    return adapter


def test_the_default_is_five_runs_n4_plus_2_apart_and_jitter_only_lengthens(follow):
    adapter = failing(unijob.Retry())
    waits = follow(adapter)
    assert all(least <= wait <= least * 1.15 for wait, least in zip(waits, [3, 18, 83, 258], strict=True))
    assert waits != [3, 18, 83, 258]
    assert len(adapter.parked) == 1


def test_no_limit_means_no_limit(follow):
    adapter = failing(unijob.Retry(attempts=None, wait=1, jitter=0))
    assert (follow(adapter, most=50), adapter.parked) == ([1] * 49, [])


def test_the_first_matching_rule_decides(follow):
    adapter = failing(unijob.Retry(KeyError), unijob.Retry(attempts=2, wait=7, jitter=0), unijob.Retry(OSError))
    assert follow(adapter) == [7]


def test_a_broken_wait_function_parks_the_job_with_both_errors(follow):
    adapter = failing(unijob.Retry(wait=lambda n, error: None))
    assert follow(adapter) == []
    assert "run 1 went wrong (not retried, because the rule's wait failed" in adapter.parked[0].error.message


def test_an_unknown_job_is_tried_at_most_a_minute_apart_for_half_an_hour(follow):
    adapter = record()
    adapter.send([jobs.note.prepare(1).envelope().replace(job="not.here")])
    waits = follow(adapter)
    assert max(waits) < 60
    assert 1800 <= sum(waits) < 1860
    assert adapter.parked[0].revived().unknown_since is None


def test_later_is_parked_where_there_is_no_delay(follow):
    adapter = record(delay=False)
    jobs.fails.enqueue("later", ["Later"])
    follow(adapter)
    assert adapter.parked[0].error.type == "UnsupportedOption"


def test_a_message_whose_retry_cannot_be_sent_is_not_settled(monkeypatch):
    def down(envelopes):
        raise BrokerError("down")

    adapter = failing(unijob.Retry(wait=timedelta(seconds=1)))
    monkeypatch.setattr(adapter, "send", down)
    monkeypatch.setattr(timings, "settle", 0)
    with pytest.raises(NotSettled, match="goes back to its queue"):
        deliver(adapter, adapter.sent[0].dumps(), "default")


def test_an_errors_text_cannot_forge_a_log_line_or_drive_a_terminal():
    @unijob.job
    def rude():
        raise ValueError("a\nERROR forged \x1b[2J \udcff" + "x" * 100_000)

    adapter = record()
    with pytest.raises(JobFailed) as caught:
        deliver(adapter, rude.enqueue().dumps(), "default")
    assert str(caught.value).isprintable()
    assert all(line.startswith("  | ") and line.isprintable() for line in caught.value.__notes__[0].splitlines())
    assert len(adapter.parked[0].dumps()) < 30_000


@pytest.mark.parametrize(
    ("errors", "events"),
    [
        ([ConnectionError(3)], ["retried", "discarded"]),
        ([ValueError(), ExceptionGroup("inner", [ConnectionError(3)])], ["retried", "parked"]),
        ([KeyError(), KeyError()], ["discarded"]),
        ([KeyError(), ValueError()], ["parked"]),
        ([unijob.Skip()], ["discarded"]),
    ],
)
def test_rules_see_the_errors_that_a_task_group_wrapped(job_queue, seen, errors, events):
    rule = unijob.Retry(ConnectionError, attempts=2, wait=lambda n, error: error.args[0], then="discard")

    @unijob.job(retry=rule, discard_on=KeyError)
    def grouped():
        raise BaseExceptionGroup("tasks", errors)

    grouped.enqueue()
    job_queue.drain(advance=4, raise_errors=False)
    assert seen[2::2] == events

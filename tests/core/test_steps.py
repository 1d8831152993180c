from contextlib import suppress
from datetime import date
from itertools import chain, repeat

import pytest

import unijob
from support.recording import record
from unijob.adapter import JobFailed, deliver
from unijob_contract.samples import Colour, Line


@pytest.fixture
def runs():
    """Declares a function as a job, and delivers it until nothing follows. Gives the adapter and the run count."""

    def follow(function, stopping=False, **options):
        adapter, count = record(), 0
        unijob.job(function, **options).enqueue()
        while adapter.sent:
            count += 1
            assert count < 20
            answers = chain([False], repeat(stopping))  # a worker that is stopping already starts nothing
            with suppress(JobFailed):
                deliver(adapter, adapter.sent.pop().dumps(), "default", stopping=answers.__next__)
        return adapter, count

    return follow


def test_outside_a_run_a_step_is_a_plain_call():
    def count(step):
        step.advance()
        step.set(step.cursor * 10)
        return step.cursor

    assert [unijob.step("same", count, start=1) for _ in range(2)] == [20, 20]


def test_there_is_a_checkpoint_between_steps_after_progress_and_none_after_the_last(runs):
    seen = []

    def three():
        seen.append([unijob.step(name, lambda step: seen.append(step.name) or (step.name,)) for name in "abc"])

    assert runs(three, stopping=True)[1] == 3
    assert seen == ["a", "b", "c", [("a",), ("b",), ("c",)]]


def test_an_isolated_step_has_a_run_to_itself(runs):
    seen = []

    def isolating():
        seen.append("run")
        for name in "abcd":
            unijob.step(name, lambda step: seen.append(step.name), isolated=name == "b")

    runs(isolating)
    assert seen == ["run", "a", "run", "b", "run", "c", "d"]


@pytest.mark.parametrize("cursor", [date(2026, 1, 2), (1, b"x"), {3: {4}}, Line("a", Colour.RED)], ids=repr)
def test_a_cursor_may_be_of_any_argument_type(own_hooks, runs, cursor):
    seen = []

    def move(step):
        seen.append(step.cursor)
        step.set(cursor)

    def typed():
        unijob.step("move", move, start=Line("start", Colour.BLUE))

    runs(typed, save_every=0)
    assert seen == [Line("start", Colour.BLUE), cursor]


def test_a_cursor_changed_in_place_is_progress(runs):
    def grow(step):
        step.cursor.append(len(step.cursor))
        if len(step.cursor) < 4:
            raise OSError

    def in_place():
        unijob.step("grow", grow, start=[])

    adapter, count = runs(in_place, retry=unijob.Retry(attempts=2, wait=0))
    assert (count, adapter.parked) == (4, [])


def test_without_progress_the_rule_runs_out_and_a_parked_job_keeps_what_it_has(runs):
    seen, broken = [], [True]

    def fragile():
        unijob.step("first", lambda step: seen.append("first"))
        unijob.step("second", lambda step: 1 / (not broken[0]))
        seen.append("end")

    adapter, count = runs(fragile, retry=unijob.Retry(attempts=3, wait=0))
    broken[0] = False
    deliver(adapter, adapter.parked[0].revived().dumps(), "default")
    assert (count, seen) == (3, ["first", "end"])


def test_max_resumptions_parks(runs):
    def endless():
        unijob.step("count", lambda step: [step.advance() for _ in range(99)], start=0)

    adapter, count = runs(endless, save_every=0, max_resumptions=2)
    assert count == 3
    assert "after 2 resumptions" in adapter.parked[0].error.message
    assert b'"data":3' in adapter.parked[0].payload


def test_an_interruption_passes_except_exception_and_counts_even_if_swallowed(runs):
    seen = []

    def swallow(step):
        for item in range(step.cursor, 2):
            seen.append(item)
            with suppress(BaseException):
                try:
                    step.advance()
                except Exception:
                    seen.append("caught")
            break

    def careless():
        unijob.step("swallow", swallow, start=0)

    runs(careless, save_every=0)
    assert seen == [0, 1]


def repeated():
    for _ in range(2):
        with suppress(Exception):
            unijob.step("same", lambda step: None)


def nested():
    unijob.step("outer", lambda step: unijob.step("inner", lambda step: None))


def reordered():
    first = unijob.current().attempt == 1
    unijob.step("a" if first else "b", lambda step: None)
    raise OSError


@pytest.mark.parametrize(
    ("function", "count", "message"),
    [
        (repeated, 1, "'same' came twice; expected a name of its own"),
        (nested, 1, "'inner' began while 'outer' was running"),
        (reordered, 2, "expected 'a' as step 1, and found 'b'"),
    ],
)
def test_misused_steps_park_whatever_the_rules_say(runs, function, count, message):
    options = {"retry": unijob.Retry(wait=0), "discard_on": unijob.StepError}
    adapter, made = runs(function, **options)
    assert made == count
    assert message in adapter.parked[0].error.message

    unijob.configure("inline://")
    with pytest.raises(unijob.StepError, match=message):
        unijob.job(function, name=f"inline.{function.__name__}", **options).enqueue()


def test_a_value_that_cannot_be_kept_names_its_step(runs):
    def unkeepable():
        unijob.step("fetch", lambda step: {"file": object()})

    assert (
        "step 'fetch', the cursor or value[item 0] is of the type object" in runs(unkeepable)[0].parked[0].error.message
    )


def test_a_set_that_stays_the_same_is_no_progress(runs):
    def stuck():
        unijob.step("stuck", lambda step: 1 / 0, start={7, 15, 23})

    assert runs(stuck, retry=unijob.Retry(attempts=3, wait=0))[1] == 3


def test_kept_values_count_towards_the_size_limit_together(runs):
    def hoards():
        for name in "ab":
            unijob.step(name, lambda step: "x" * 600_000)

    adapter, count = runs(hoards, retry=unijob.Retry(wait=0))
    assert (count, "step 'b': the message would be larger" in adapter.parked[0].error.message) == (1, True)

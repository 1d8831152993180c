import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from cryptography.fernet import Fernet
from hypothesis import HealthCheck, given, settings, strategies

import unijob
from features import jobs
from features.conftest import HOSTS, URLS
from unijob import PREVIOUS, chain, group
from unijob._config.settings import settings as configured
from unijob._execute.deliver import deliver
from unijob._features.flows.plan import Plan
from unijob._runtime import runtime
from unijob.testing import JobQueue
from unijob_contract import journal
from unijob_contract.samples import Colour, Line

ALERT = jobs.alert.prepare(PREVIOUS)


def left_of(flow):
    return configured().opened_store.count_entries(f"held:flow:{flow.id}")


def chord(*plans):
    members = [jobs.member.prepare(mark, plan=plan) for mark, plan in zip("abc", plans, strict=False)]
    return chain(group(members), jobs.member.prepare("last", PREVIOUS))


@pytest.mark.parametrize("name", [*URLS, *HOSTS, "thread", "inline"])
def test_values_pass_with_their_types_in_member_order(featured, name):
    site = featured(name, **{"keys": [Fernet.generate_key().decode()]} if "sqlite" in name else {})
    flow = chain(group(jobs.priced.prepare(n) for n in (1, 2, 3)), jobs.totals.prepare(PREVIOUS, note="$")).enqueue()
    site.start()

    found = unijob.result(flow.id).wait(40)
    assert (found.state, found.value) == ("succeeded", Line("$6 for item 1, item 2, item 3", Colour.RED))
    assert sorted(site.marks()) == ["priced 1", "priced 2", "priced 3", "totals"]
    site.until(lambda: left_of(flow) == 0)


@pytest.mark.parametrize("value", [None, (1, (2,)), {"a": [1], 2: None}, {"$": "previous", "v": None}, []])
def test_a_value_passes_unchanged_and_only_where_previous_stands(job_queue, value):
    flow = chain(jobs.echo.prepare(value), jobs.echo.prepare({"in": [PREVIOUS]}), group(jobs.echo.prepare(PREVIOUS)))
    sent = asyncio.run(flow.aenqueue())
    job_queue.drain()
    assert unijob.result(sent.id).value == [{"in": [value]}]


def test_an_empty_group_ends_at_once(job_queue):
    flows = group([]).enqueue(), chain(group(), group(), jobs.echo.prepare(PREVIOUS)).enqueue(keep_result=5)
    job_queue.drain()
    assert [unijob.result(flow.id).value for flow in flows] == [[], []]
    job_queue.drain(advance=10)
    assert [unijob.result(flow.id).state for flow in flows] == ["succeeded", "unknown"]


def test_a_members_delay_and_expiry_count_from_its_turn(job_queue):
    first, second = (jobs.member.using(wait=100, expires=10).prepare(mark) for mark in "ab")
    chain(first, second).enqueue()
    job_queue.drain(advance=190)
    assert journal.marks() == ["a"]
    job_queue.drain(advance=20)
    assert journal.marks() == ["a", "b"]


def test_a_duplicate_before_or_after_completion_fires_nothing(job_queue):
    flow, adapter = chord((), ()).enqueue(), configured().adapter
    first = job_queue.enqueued()[0]
    adapter.waiting.insert(0, first)
    job_queue.drain()
    adapter.send([first])
    job_queue.drain()
    assert (journal.marks(), unijob.result(flow.id).state, left_of(flow)) == (["a", "b", "last"], "succeeded", 0)


def test_the_last_two_members_ending_together_start_one_successor(job_queue, monkeypatch):
    def leave(plan, *member, leave=Plan.leave):
        leave(plan, *member)
        together.wait(20)
        return leave(plan, *member)  # now both see that none is left

    together, adapter = Barrier(2), configured().adapter
    monkeypatch.setattr(Plan, "leave", leave)
    chord((), ()).enqueue()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda each: deliver(adapter, each.dumps(), "default"), [adapter.waiting.pop() for _ in "ab"]))
    assert len(job_queue.enqueued()) == 1


@pytest.mark.parametrize(
    "gap",
    ["after started", "before end", "after end", "after leave", "after claim", "before note_sent", "before delete"],
)
def test_a_kill_at_any_gap_ends_the_flow_with_the_right_value(hasty, featured, gap):
    site = featured("huey+sqlite")
    flow = chord((), ()).enqueue()
    assert site.start(DIE_AT=gap).wait() == -9
    site.start()

    assert unijob.result(flow.id).wait(40).value == ["last", [["a", None], ["b", None]]]
    site.until(lambda: left_of(flow) == 0 and not (site.counts().ready or site.counts().running))
    assert (len(site.entries("last")), len(site.entries("b"))) == (1, 2 if gap == "before end" else 1)


def test_a_flow_goes_on_after_its_store_was_down(hasty, make_site, server):
    site = make_site("huey+sqlite", app="features.jobs")
    site.configure(store=server("redis").url)
    flow = chain(jobs.limited.prepare("first", gated=True), jobs.member.prepare("second")).enqueue()
    worker = site.start()
    site.wait("first")
    with server("redis").stopped():
        journal.open_gate()
        site.until(lambda: "goes on later" in worker.log)
    assert (unijob.result(flow.id).wait(40).state, site.marks()) == ("succeeded", ["first", "second"])


def test_a_parked_member_holds_its_flow_until_it_is_retried_or_discarded(featured):
    site = featured("huey+sqlite")
    flow = chord(["OSError"], ["OSError"], ()).enqueue(on_failure=ALERT)
    site.drain()
    assert (unijob.result(flow.id).state, sorted(site.marks())) == ("failed", ["a", "alert", "b", "c"])
    assert (site.entries("alert")[0].error, unijob.result(flow.id).error.type) == ("OSError", "OSError")
    site.report("failed", "retry", "--all")
    assert unijob.result(flow.id).state == "waiting"
    site.drain()
    assert (unijob.result(flow.id).state, len(site.entries("alert"))) == ("succeeded", 1)

    flow = chain(jobs.member.prepare("d", plan=["OSError"]), jobs.member.prepare("never")).enqueue()
    site.drain()
    site.report("failed", "discard", "--all")
    assert (unijob.result(flow.id).state, left_of(flow), site.entries("never")) == ("discarded", 0, [])


def test_a_member_whose_failure_was_allowed_can_be_retried_by_itself(featured):
    site = featured("huey+sqlite")
    failing = jobs.member.prepare("b", PREVIOUS, ["OSError"])
    flow = chain(jobs.echo.prepare(1), group(failing, allow_failure=True)).enqueue()
    site.drain()
    [failure] = unijob.result(flow.id).value
    assert (type(failure), failure.type) == (unijob.Failure, "OSError")
    site.report("failed", "retry", "--all")
    site.drain()
    assert (site.marks(), site.parked()) == (["b", "b"], [])


def test_a_value_that_is_too_large_parks_only_a_job_that_takes_it(job_queue):
    unused, used = (chain(jobs.echo.prepare("too much"), jobs.echo.prepare(each)).enqueue() for each in (1, PREVIOUS))
    job_queue.drain(raise_errors=False)
    assert [unijob.result(flow.id).state for flow in (unused, used)] == ["succeeded", "failed"]
    assert "larger than" in job_queue.parked[0].error.message


def test_cancelling_a_flow_ends_its_waiting_and_parked_members(job_queue):
    later = group(jobs.member.using(wait=60).prepare("delayed"), allow_failure=True)
    flows = [chain(each, jobs.member.prepare("never")).enqueue() for each in (later, chord(["OSError"]))]
    job_queue.drain(raise_errors=False)
    for flow in flows:
        unijob.cancel(flow.id)
    job_queue.drain(advance=100)
    assert (journal.marks(), job_queue.parked) == (["a"], [])
    assert [(unijob.result(flow.id).state, left_of(flow)) for flow in flows] == [("cancelled", 0)] * 2


def test_a_flow_goes_on_across_a_move_with_one_store(featured):
    site = featured("huey+sqlite")
    new = f"huey+sqlite:///{site.folder}/new.db"
    chord(()).enqueue()
    assert "store=" in site.report("migrate", "--from", "default", "--to", new, code=1)["left"][0]["reason"]
    site.configure(store=f"sqlite:///{site.folder}/jobs.db")
    site.report("migrate", "--from", "default", "--to", new)
    site.drain("--url", new)
    assert site.marks() == ["a", "last"]


def test_inline_a_long_chain_runs_and_an_error_reaches_the_caller_after_the_siblings():
    unijob.configure("inline://")
    flow = chain(jobs.echo.prepare(7), *[jobs.echo.prepare(PREVIOUS)] * 1500).enqueue()
    assert unijob.result(flow.id).value == 7
    with pytest.raises(OSError, match="went wrong"):
        chord(["OSError"], ()).enqueue(on_failure=ALERT)
    assert journal.marks() == ["a", "b", "alert"]


def test_ten_thousand_members_cost_linear_work(monkeypatch):
    unijob.configure("inline://")
    store, read = configured().opened_store, []
    real = store.first_entries
    monkeypatch.setattr(store, "first_entries", lambda *given: read.append(len(found := real(*given))) or found)
    flow = chain(group(jobs.echo.prepare(n) for n in range(10_000)), jobs.echo.prepare(PREVIOUS)).enqueue()
    assert (unijob.result(flow.id).value, sum(read) < 20 * 10_000) == (list(range(10_000)), True)


def test_mistakes_are_refused_before_anything_is_sent(job_queue, own_hooks):
    unique = unijob.job(lambda key: None, name="unique", limit=unijob.Limit(key=str, on_conflict="discard"))

    def nest(flow, n):
        return chain(flow)

    for wrong, said in [
        (lambda: jobs.echo.enqueue(PREVIOUS), "only inside"),
        (lambda: group(jobs.echo.prepare(1), jobs.echo.prepare(PREVIOUS)).enqueue(), "nothing comes before"),
        (lambda: chain(jobs.echo, jobs.echo), r"job\.prepare"),
        (lambda: chain(jobs.echo.prepare(1), unique.prepare(PREVIOUS)).enqueue(), "needs its key"),
        (lambda: jobs.echo.using(priority=lambda value: 1 + (value == 3)).prepare(PREVIOUS), "no value until"),
        (lambda: unijob.schedule("often", jobs.echo.prepare(PREVIOUS), every=1), "for chains"),
        (chain, "at least one"),
        (lambda: chain(jobs.echo.prepare(1), jobs.refresh.prepare("a")).enqueue(), "debounced"),
        (lambda: jobs.echo.using(queue=lambda value: f"q-{value}").prepare(PREVIOUS), "no value until"),
        (lambda: list(itertools.accumulate(range(101), nest, initial=group())), "levels deep"),
    ]:
        with pytest.raises(unijob.UnijobError, match=said):
            wrong()
    job_queue.assert_none_enqueued()


SHAPES = strategies.recursive(
    strategies.sampled_from([(), (), (), ("OSError",), ("KeyError",)]).map(lambda plan: ("job", plan)),
    lambda inner: (
        strategies.tuples(strategies.just("chain"), strategies.lists(inner, min_size=1, max_size=3))
        | strategies.tuples(strategies.sampled_from(["group", "tolerant"]), strategies.lists(inner, max_size=3))
    ),
    max_leaves=10,
)
FAILED = object()


def build(shape, marks):
    kind, inner = shape
    if kind == "job":
        return jobs.member.prepare(next(marks), PREVIOUS, inner)
    members = [build(each, marks) for each in inner]
    return chain(members) if kind == "chain" else group(members, allow_failure=kind == "tolerant")


def evaluate(shape, marks, previous, ran):
    """The value, or FAILED. Jobs that do not run still take their marks."""
    kind, inner = shape
    if kind == "job":
        mark = next(marks)
        if previous is not FAILED:
            ran.append(mark)
        return FAILED if inner or previous is FAILED else [mark, previous]
    if kind == "chain":
        for each in inner:
            previous = evaluate(each, marks, previous, ran)
        return previous
    values = [evaluate(each, marks, previous, ran) for each in inner]
    if previous is FAILED or (kind == "group" and FAILED in values):
        return FAILED
    return ["failure" if value is FAILED else value for value in values]


def plain(value):
    return "failure" if isinstance(value, unijob.Failure) else list(map(plain, value)) if type(value) is list else value


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(SHAPES, strategies.randoms(use_true_random=False))
def test_any_flow_with_failures_anywhere_does_what_a_plain_evaluator_does(shape, chance):
    journal._path().unlink(missing_ok=True)
    expected = evaluate(shape, itertools.count(), "first", ran := [])
    with JobQueue() as queue:
        flow = chain(jobs.echo.prepare("first"), build(shape, itertools.count())).enqueue(on_failure=ALERT)
        adapter = configured().adapter
        while adapter.waiting:  # in any order
            envelope = adapter.waiting.pop(chance.randrange(len(adapter.waiting)))
            others, adapter.waiting = adapter.waiting, [envelope]
            queue.drain(raise_errors=False)
            adapter.waiting += others
        found, marks = unijob.result(flow.id), journal.marks()

    assert sorted(mark for mark in marks if mark != "alert") == sorted(ran)
    if expected is FAILED:
        assert (found.state in ("failed", "discarded"), marks.count("alert")) == (True, 1)
    else:
        assert (found.state, plain(found.value), marks.count("alert")) == ("succeeded", expected, 0)


def test_a_member_that_no_worker_knows_fails_its_flow(job_queue):
    with runtime.isolated():
        flow = chain(unijob.job(lambda: None, name="gone").prepare()).enqueue(on_failure=ALERT)
    job_queue.drain(advance=3600, raise_errors=False)
    assert (unijob.result(flow.id).state, journal.read()[0].error) == ("failed", "UnknownJob")

"""Cancels, flows and results where they meet each other, a pause, a route or a broker that refuses."""

import contextvars
import io
import subprocess
import sys
import tarfile
import tracemalloc
from datetime import timedelta
from pathlib import Path

import pytest

import unijob
from features import jobs
from unijob import PREVIOUS, chain, group
from unijob._admin import failed
from unijob._admin.cancel import cancel_all
from unijob._config.settings import settings
from unijob._execute.deliver import deliver
from unijob._features.cancel.requests import Requests, is_cancelled
from unijob._runtime import runtime
from unijob.errors import BrokerError, SendRefused, StoreError
from unijob_contract import journal
from unijob_contract.jobs import fails, mail, note, renamed

ALERT = jobs.alert.prepare(PREVIOUS)
MONTH = 30 * 86_400


def maps_in_the_store():
    return [name for name, entries in settings().opened_store._maps.items() if entries]


def refuse(monkeypatch, why):
    """The test's broker takes a batch up to the first job for which `why` gives "full", "too large" or "outage"."""
    adapter = settings().adapter

    def send(envelopes, send=adapter.send):
        confirmed = []
        for envelope in envelopes:
            kind = why(envelope)
            if kind == "outage":
                error = BrokerError("it is down")
                error.confirmed = frozenset(confirmed)
                raise error
            if kind:
                raise SendRefused(kind, refused=[envelope.id], confirmed=confirmed, for_good=kind == "too large")
            send([envelope])
            confirmed.append(envelope.id)

    monkeypatch.setattr(adapter, "send", send)


def mark_of(envelope):
    return bytes(envelope.arguments)[3:4].decode()


@pytest.mark.parametrize("target", ["member", "flow", "flow that allows failure"])
def test_cancelling_a_delayed_member_or_its_flow_calls_on_failure_at_once(job_queue, seen, target):
    delayed = group(jobs.brief.using(wait=MONTH).prepare("delayed", 0), allow_failure="allows" in target)
    flow = chain(delayed, jobs.member.prepare("never")).enqueue(on_failure=ALERT)
    [member] = job_queue.enqueued()
    unijob.cancel(member.id if target == "member" else flow.id)
    job_queue.drain()
    assert [(entry.mark, entry.error) for entry in journal.read()] == [("alert", "JobCancelled")]
    assert unijob.result(flow.id).state == "cancelled"

    job_queue.drain(advance=MONTH + 1)  # the flow's result has expired when its member comes
    assert (journal.marks(), job_queue.parked, seen.count("cancelled")) == (["alert"], [], 1)
    assert unijob.result(member.id).state == "cancelled"
    assert [name for name in maps_in_the_store() if "flow" in name] == []


def test_a_flow_goes_on_once_past_a_cancelled_member_whose_failure_is_allowed(job_queue):
    waits_to_retry = group(jobs.retried.prepare("a"), allow_failure=True)
    flow = chain(waits_to_retry, jobs.member.using(wait=100).prepare("last")).enqueue(on_failure=ALERT)
    job_queue.drain()
    unijob.cancel(job_queue.enqueued()[0].id)
    assert len(job_queue.enqueued(jobs.member)) == 1
    job_queue.drain(advance=200)
    assert (journal.marks(), unijob.result(flow.id).state) == (["a", "last"], "succeeded")


def test_a_member_that_is_cancelled_before_its_turn_is_not_waited_for(job_queue, own_hooks):
    planned = []
    unijob.before_enqueue(planned.append)
    chain(jobs.member.prepare("a"), jobs.brief.using(wait=MONTH).prepare("b", 0)).enqueue(on_failure=ALERT)
    unijob.cancel(planned[1].id)
    job_queue.drain()
    assert (journal.marks(), unijob.result(planned[1].id).state) == (["a", "alert"], "cancelled")


def test_cancelling_the_job_for_on_failure_leaves_its_flow_alone(job_queue):
    late_alert = jobs.alert.using(wait=60).prepare(PREVIOUS)
    flow = chain(jobs.member.prepare("a", plan=["OSError"])).enqueue(on_failure=late_alert)
    job_queue.drain(raise_errors=False)
    unijob.cancel(job_queue.assert_enqueued(jobs.alert).id)
    job_queue.drain(advance=100)
    assert (journal.marks(), unijob.result(flow.id).state) == (["a"], "failed")


def test_a_cancel_that_comes_as_a_member_is_parked_calls_on_failure_once(job_queue, monkeypatch):
    adapter = settings().adapter
    flows = [chain(jobs.member.prepare("a", plan=["OSError"])).enqueue(on_failure=ALERT)]

    def send(envelopes, send=adapter.send):
        if flows:  # the member's worker is sending the alert
            unijob.cancel(flows.pop().id)
        send(envelopes)

    monkeypatch.setattr(adapter, "send", send)
    job_queue.drain(advance=20, raise_errors=False)
    assert journal.marks() == ["a", "alert"]
    assert [name for name in maps_in_the_store() if "flow" in name] == []


def test_a_running_member_that_swallows_its_cancel_has_succeeded(job_queue, own_hooks):
    @unijob.job
    def stubborn():
        with pytest.raises(unijob.JobCancelled):
            unijob.cancel(unijob.current().id)

    flow = chain(stubborn.prepare(), jobs.member.prepare("next")).enqueue(on_failure=ALERT)
    job_queue.drain(advance=10)
    assert (journal.marks(), unijob.result(flow.id).state) == (["next"], "succeeded")


def test_a_flow_starts_and_hears_of_a_cancel_while_its_first_queue_is_paused(featured):
    site = featured("huey+sqlite")
    flow = group(mail.prepare("paused"), note.prepare("sibling")).enqueue(on_failure=ALERT)
    unijob.pause("mail")
    site.start()
    site.wait("sibling")
    site.until(lambda: site.counts().running == 0)
    site.command("cancel", flow.id, UNIJOB_APP="unijob_contract.configured")
    site.wait("alert")
    unijob.resume("mail")
    mail.enqueue("resumed")
    site.wait("resumed")
    assert (site.marks(), site.parked()) == (["sibling", "alert", "resumed"], [])


def test_only_one_member_starts_what_follows_a_group(job_queue, monkeypatch):
    adapter = settings().adapter
    chain(group(jobs.member.prepare("a"), jobs.member.prepare("b")), jobs.echo.prepare("last")).enqueue()
    copies = job_queue.enqueued()[:1]

    def send(envelopes, send=adapter.send):
        if copies:  # it comes while the other member is sending the successor, which is not noted as sent yet
            deliver(adapter, copies.pop().dumps(), "default")
        send(envelopes)

    monkeypatch.setattr(adapter, "send", send)
    job_queue.drain(only=[jobs.member])
    assert (copies, len(job_queue.enqueued(jobs.echo))) == ([], 1)


def test_a_flow_passes_over_refused_jobs_and_sends_none_twice(job_queue, monkeypatch, own_hooks):
    trouble, tries, sent = {"b": "full", "c": "too large", "e": "outage"}, [], []
    unijob.after_enqueue(lambda envelope: sent.append(mark_of(envelope)))
    refuse(monkeypatch, lambda envelope: tries.append(mark_of(envelope)) or trouble.get(mark_of(envelope)))
    members = group((jobs.member.prepare(mark) for mark in "abcde"), allow_failure=True)
    flow = chain(jobs.member.prepare("0"), members).enqueue()
    job_queue.drain(advance=20)
    assert journal.marks() == ["0", "a", "d"]
    assert [parked.error.type for parked in job_queue.parked] == ["SendRefused"]

    del trouble["e"]
    job_queue.drain(advance=3600)
    assert tries.count("b") < 100  # every 5 s would be 720
    del trouble["b"]
    job_queue.drain(advance=60)
    assert journal.marks() == sent == ["0", "a", "d", "e", "b"]
    assert [type(value) for value in unijob.result(flow.id).value] == [list, list, unijob.Failure, list, list]


def test_a_flow_does_not_end_before_its_refused_on_failure_is_sent(job_queue, monkeypatch):
    full = {jobs.alert.name: "full"}
    refuse(monkeypatch, lambda envelope: full.get(envelope.job))
    flow = chain(jobs.member.prepare("a", plan=["KeyError"])).enqueue(on_failure=ALERT)
    job_queue.drain(advance=20)
    full.clear()
    job_queue.drain(advance=60)
    assert (journal.marks(), unijob.result(flow.id).state) == (["a", "alert"], "discarded")


def test_a_job_that_was_sent_as_the_store_went_down_is_not_sent_again(job_queue, monkeypatch):
    store, outages = settings().opened_store, [StoreError("it is down")]
    flow = chain(jobs.member.prepare("a"), jobs.member.using(wait=60).prepare("b")).enqueue()

    def add_entries(name, entries, add_entries=store.add_entries):
        if outages and any(mark_of(each) == "b" for each in job_queue.enqueued()):
            raise outages.pop()
        add_entries(name, entries)

    monkeypatch.setattr(store, "add_entries", add_entries)
    job_queue.drain(advance=30)
    assert (outages, len(job_queue.enqueued())) == ([], 1)
    job_queue.drain(advance=60)
    assert unijob.result(flow.id).state == "succeeded"


@pytest.mark.parametrize("why", ["full", "outage"])
def test_a_flow_that_was_not_confirmed_leaves_nothing(job_queue, monkeypatch, why):
    refuse(monkeypatch, lambda envelope: why)
    with pytest.raises(unijob.EnqueueError) as raised:
        group(jobs.member.prepare(mark) for mark in "ab").enqueue()
    [message] = raised.value.uncertain
    assert (maps_in_the_store(), unijob.result(message.id).state) == ([], "unknown")

    if why == "outage":  # it may have arrived all the same
        deliver(settings().adapter, message.dumps(), message.queue)
        assert (job_queue.enqueued(), job_queue.parked) == ([], [])


def test_a_day_old_start_without_a_plan_is_parked_with_both_of_its_causes(job_queue, monkeypatch):
    refuse(monkeypatch, lambda envelope: "full")
    with pytest.raises(unijob.EnqueueError) as raised:
        group(jobs.member.prepare(mark) for mark in "ab").enqueue()
    [message] = raised.value.uncertain
    for age in (timedelta(hours=23), timedelta(hours=25)):
        deliver(settings().adapter, message.replace(enqueued_at=message.enqueued_at - age).dumps(), message.queue)

    recent, old = (parked.error.message for parked in job_queue.parked)
    assert recent.endswith("give every worker the same store=, and retry it")
    assert old.endswith("if the flow's enqueue raised an error, discard it")


def test_a_later_member_is_routed_in_its_callers_context_and_outlasts_a_broken_route(own_hooks):
    tenant, routed = contextvars.ContextVar("region", default=None), []

    def route(envelope):
        routed.append(tenant.get())
        if len(routed) > 1:
            raise KeyError("the routing table is gone")
        return "other"

    unijob.carry(tenant)
    unijob.configure("thread://", backends={"other": "thread://"}, store=f"sqlite:///{journal._path().parent}/store.db")
    later = unijob.job(lambda: str(tenant.get()), name="later", backend=route)
    tenant.set("acme")
    flow = chain(jobs.member.prepare("a"), later.prepare()).enqueue()
    assert unijob.result(flow.id).wait(10).value == "acme"
    assert routed == ["acme", "acme"]


def test_a_flow_goes_on_and_a_glob_covers_a_job_after_a_rename(job_queue):
    with runtime.isolated():
        old = unijob.job(lambda mark: None, name="report.old")
        flow = chain(jobs.member.prepare("a"), old.prepare("in a flow")).enqueue()
        old.using(wait=60).enqueue("cancelled")
    with runtime.isolated():
        unijob.job(lambda mark: journal.write(str(mark)), name="report.new", aliases=["report.old"])
        job_queue.drain()
        cancel_all([], "report.new")
        job_queue.drain(advance=100)
        assert (journal.marks(), unijob.result(flow.id).state) == (["a", "in a flow"], "succeeded")
    # A worker that still has the old code does not know the new name.
    assert is_cancelled(settings().opened_store, "0", job="report.old", enqueued_at=flow.enqueued_at.timestamp())


def test_a_step_job_takes_a_groups_list_that_is_larger_than_a_message(job_queue, own_hooks):
    @unijob.job
    def merge(parts):
        return unijob.step("count", lambda step: len(parts))

    flow = chain(group(jobs.echo.prepare("x" * 600_000) for _ in "ab"), merge.prepare(PREVIOUS)).enqueue()
    job_queue.drain()
    assert unijob.result(flow.id).value == 2


def test_a_result_says_that_an_unknown_job_was_parked(job_queue):
    with runtime.isolated():
        sent = unijob.job(lambda: None, name="gone", keep_result=60).enqueue()
    job_queue.drain(advance=3600, raise_errors=False)
    found = unijob.result(sent.id)
    assert (found.state, found.error.type) == ("failed", "UnknownJob")


def test_the_results_of_a_parked_job_and_its_flow_follow_a_refused_retry_and_a_discard(featured, monkeypatch):
    def resend(envelopes, front=False):
        raise BrokerError("it is down")

    site = featured("huey+sqlite")
    flow = chain(jobs.brief.prepare("fails", "not a number")).enqueue()
    site.drain()
    ids = flow.id, site.parked()[0].id
    with monkeypatch.context() as patched, pytest.raises(BrokerError):
        patched.setattr(site.adapter, "resend", resend)
        failed.retry(site.adapter, failed.Selection(), failed.Removal())
    assert [unijob.result(id).state for id in ids] == ["failed", "failed"]
    failed.discard(site.adapter, failed.Selection(), failed.Removal())
    assert [unijob.result(id).state for id in ids] == ["discarded", "discarded"]


def test_on_rabbitmq_a_cancel_reads_no_parked_job_and_the_next_reading_drops_it(featured, monkeypatch):
    site = featured("celery+amqp")
    listed, retried, spared = (fails.prepare(mark).envelope() for mark in "abc")
    for envelope in (listed, retried, spared):
        site.adapter.park(settings().keys.park(envelope, unijob.Failure("ValueError", "")))
    with monkeypatch.context() as patched:
        patched.setattr(site.adapter, "sweep_parked", None)
        unijob.cancel(listed.id)
    assert {each.id for each in failed.every(site.adapter, failed.Selection())} == {retried.id, spared.id}
    assert len(site.parked()) == 2

    unijob.cancel(retried.id)
    failed.retry(site.adapter, failed.Selection(), removal := failed.Removal())
    assert (removal.done, site.parked()) == ([spared.id], [])


def test_a_worker_holds_many_cancels_in_bounded_memory_and_forgets_none(job_queue):
    store, first = settings().opened_store, note.enqueue("cancelled")
    unijob.cancel(first.id)
    sizes = []
    for start in (0, 5000):
        Requests(store).add([f"ended-{n}" for n in range(start, start + 5000)])
        tracemalloc.start()
        view = Requests(store).fresh()
        sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] < sizes[0] + 200_000  # 5,000 more requests took 1.8 MB
    assert view.cover(first)
    assert not view.cover(note.enqueue("not cancelled"))


def test_the_store_tells_whether_a_job_is_cancelled_by_its_own_time_and_not_its_id(job_queue):
    store = settings().opened_store
    before = renamed.enqueue("before").enqueued_at.timestamp()
    cancel_all(["a-flow"], "shop.renamed")
    job_queue.drain(advance=1)
    after = renamed.enqueue("after").enqueued_at.timestamp()
    assert is_cancelled(store, "f" * 32, job="shop.original", enqueued_at=before)
    assert not is_cancelled(store, "0" * 32, job="shop.renamed", enqueued_at=after)
    assert is_cancelled(store, "0" * 32, job="other", enqueued_at=after, flow="a-flow:3")


WITH_0_3_0 = """
import sys, unijob, unijob_contract.configured
from features import jobs
assert unijob.__file__.startswith(sys.argv[1])
chain, alert = unijob.chain, jobs.alert.prepare(unijob.PREVIOUS)
cancelled = jobs.member.enqueue("cancelled")
unijob.cancel(cancelled.id)
unijob._features.cancel.requests.Requests.current().add([f"ended-{n}" for n in range(2500)])
going = chain(jobs.member.prepare("a"), jobs.member.prepare("b", unijob.PREVIOUS)).enqueue()
delayed = chain(jobs.member.using(wait=3600).prepare("never")).enqueue(on_failure=alert)
print(cancelled.id, going.id, delayed.id)
"""


def test_the_cancels_flows_and_results_that_the_last_release_stored_still_hold(featured, tmp_path):
    root, source = Path(__file__).parents[2], tmp_path / "released"
    archive = subprocess.run(["git", "archive", "bba03c2"], cwd=root, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("needs the commit bba03c2")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    site = featured("huey+sqlite")
    environment = site.environment(PYTHONPATH=f"{source}:{source / 'adapters'}:{source / 'tests'}")
    command = [sys.executable, "-c", WITH_0_3_0, source]
    cancelled, going, delayed = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True).split()
    assert unijob.result(going).state == "waiting"

    site.start()
    assert unijob.result(going).wait(30).value == ["b", ["a", None]]
    assert is_cancelled(site.store, cancelled, job="", enqueued_at=None)
    unijob.cancel(delayed)
    site.wait("alert")
    assert site.marks() == ["a", "b", "alert"]

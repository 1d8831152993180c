"""What a broker's refusals must not leave behind, when something else goes wrong at the same moment."""

import pytest

import unijob
from unijob._config.settings import settings
from unijob._features.gates.agenda import Agenda, Appointment
from unijob._timings import timings
from unijob.errors import BrokerError, SendRefused

APPOINTMENT = Appointment("limit", "key", "waitlist", "job", 1)


class Killed(BaseException):
    pass


def failing(error):
    def resend(envelopes, front=False):
        raise error

    return resend


@pytest.fixture
def agenda(job_queue):
    return Agenda(settings().opened_store, settings().adapter, "default")


def look_for_lost_sweeps(agenda):
    for missed in Agenda.all(agenda.store, agenda.adapter, only_missed=True):
        missed.keep_swept()


def test_refused_sweeps_do_not_put_off_the_search_for_one_whose_sender_is_killed(job_queue, agenda, monkeypatch):
    with monkeypatch.context() as patch:
        for error in [BrokerError("it is full")] * 20 + [Killed()]:
            patch.setattr(agenda.adapter, "resend", failing(error))
            with pytest.raises(type(error)):
                agenda.book(agenda.store.now(), APPOINTMENT)
    job_queue.drain(advance=5 * timings.wake)

    look_for_lost_sweeps(agenda)
    assert [message.job for message in agenda.adapter.waiting] == ["unijob.sweep"]


def test_a_refused_sweep_is_found_though_another_worker_looked_just_then(job_queue, agenda, monkeypatch):
    def change(key, function, change=agenda.store.change):
        look_for_lost_sweeps(agenda)
        return change(key, function)

    def refuse(envelopes, front=False):
        patch.setattr(agenda.store, "change", change)  # for the write that marks this sweep as lost
        raise BrokerError("it is full")

    with monkeypatch.context() as patch:
        patch.setattr(agenda.adapter, "resend", refuse)
        with pytest.raises(BrokerError):
            agenda.book(agenda.store.now(), APPOINTMENT)
    job_queue.drain(advance=5 * timings.wake)

    look_for_lost_sweeps(agenda)
    assert [message.job for message in agenda.adapter.waiting] == ["unijob.sweep"]


def test_a_dropped_member_is_not_sent_when_its_refused_on_failure_is_tried_again(job_queue, own_hooks, monkeypatch):
    only_one = unijob.job(lambda: None, name="only-one", limit=unijob.Limit(on_conflict="discard"), keep_result=600)
    alert = unijob.job(lambda: None, name="alert")
    adapter, discarded = settings().adapter, []
    unijob.subscribe(lambda event: discarded.append(event.envelope.id) if event.name == "discarded" else None)

    def send(envelopes, send=adapter.send):
        if envelopes[0].job == "alert":
            raise SendRefused("it is full", refused=[envelopes[0].id], for_good=False)
        send(envelopes)

    in_the_way = only_one.using(wait=3600).enqueue()
    with monkeypatch.context() as patch:
        patch.setattr(adapter, "send", send)
        flow = unijob.chain(only_one.prepare()).enqueue(on_failure=alert.prepare())
    unijob.cancel(in_the_way.id)

    assert job_queue.drain(advance=60) == 1  # the alert
    assert unijob.result(discarded[0]).state == "discarded"
    assert unijob.result(flow.id).state == "discarded"


def test_a_member_that_is_sent_again_after_it_has_ended_keeps_its_result(job_queue, own_hooks, monkeypatch):
    doomed = unijob.job(lambda: 1 / 0, name="doomed", discard_on=ZeroDivisionError, keep_result=600)
    sibling = unijob.job(lambda: None, name="sibling").using(wait=30)
    adapter, unconfirmed = settings().adapter, []

    def send(envelopes, send=adapter.send):
        send(envelopes)
        if envelopes[0].job == "doomed" and not unconfirmed:
            unconfirmed.append(envelopes[0].id)
            raise BrokerError("it did not answer")

    monkeypatch.setattr(adapter, "send", send)
    unijob.group(doomed.prepare(), sibling.prepare()).enqueue()
    job_queue.drain(advance=60)
    assert unijob.result(unconfirmed[0]).state == "discarded"

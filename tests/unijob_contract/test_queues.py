import random

import pytest

import unijob
from unijob_contract import jobs, journal


def test_a_worker_runs_only_the_queues_it_was_given(remote):
    remote.needs("priority", "queue")
    jobs.note.enqueue("default")
    jobs.mail.enqueue("mail")
    jobs.per_tenant.enqueue("tenant 1", tenant=1)
    jobs.per_tenant.enqueue("tenant 2", 2)

    remote.drain("-q", "mail", "-q", "tenant-2")
    assert sorted((run.mark, run.queue, run.priority) for run in remote.entries()) == [
        ("mail", "mail", 2),
        ("tenant 2", "tenant-2", 2),
    ]
    remote.drain()
    assert remote.marks()[2:] == ["default"]
    assert remote.report("status")["queues"]["tenant-1"]["ready"] == 1


def test_a_job_does_not_make_its_worker_serve_the_queue_it_sends_to(remote):
    remote.needs("queue")
    jobs.parent.using(queue="mail").enqueue("child")
    remote.drain("-q", "mail")
    assert (remote.marks(), remote.counts().ready) == ([], 1)


def test_similar_queue_names_stay_apart(remote):
    remote.needs("delay", "queue")
    names = ["a-b.c", "abc", "b.c", "c", "c:5", "c:ready", "c.DQ", "c.XQ", "c.msgs", "c:delayed"]
    remote.configure(queues=names)
    sent = [jobs.note.using(queue=name, wait=wait).enqueue(name) for name in names for wait in (0, 0.3)]
    remote.until(lambda: all(remote.counts(name).ready == 2 for name in names))

    remote.drain("-q", "c", "-q", "abc")
    assert sorted(remote.marks()) == ["abc", "abc", "c", "c"]
    remote.drain()
    assert sorted(run.id for run in remote.entries()) == sorted(each.id for each in sent)


def test_two_prefixes_never_see_each_others_jobs(remote):
    remote.needs("delay", "queue")

    def send(mark, prefix, queue):
        remote.configure(queue_prefix=prefix, queues=["b.c", "c"])
        jobs.fails.using(queue=queue, wait=0.1).enqueue(mark)
        remote.until(lambda: remote.counts(queue).ready)

    send("first", f"{remote.prefix}.b", "c")
    send("second", remote.prefix, "b.c")
    remote.drain()
    assert remote.marks() == ["second"]

    remote.configure(queue_prefix=f"{remote.prefix}.b", queues=["b.c", "c"])
    assert (remote.parked(), remote.counts("c").ready, remote.counts("b.c").ready) == ([], 1, 0)


def test_ten_priorities_in_order_and_equals_as_sent(remote):
    remote.needs("priority")
    levels = list(range(10)) * 3
    random.Random(1).shuffle(levels)
    for number, level in enumerate(levels):
        jobs.note.using(priority=level).enqueue([level, number])
    remote.drain()
    assert remote.marks() == sorted([level, number] for number, level in enumerate(levels))


def test_a_late_urgent_job_passes_500_waiting_ones(remote):
    remote.needs("priority")
    jobs.held.using(priority=9).enqueue("held")
    unijob.enqueue_all(jobs.note.using(priority=9).prepare(number) for number in range(500))
    worker = remote.start("--burst")
    remote.wait("held")
    jobs.note.using(priority=0).enqueue("urgent")
    journal.open_gate()

    assert worker.wait() == 0
    assert remote.marks() == ["held", "held done", "urgent", *range(500)]


def test_a_full_queue_does_not_starve_another(remote):
    remote.needs("priority", "queue")
    if remote.can.queue_order != "fair":
        pytest.skip("its queues don't take turns")
    unijob.enqueue_all(jobs.note.prepare("many") for _ in range(200))
    jobs.mail.using(priority=9).enqueue("one")
    remote.drain()
    assert remote.marks().index("one") < 50


def test_a_busy_worker_holds_back_nothing_from_an_idle_one(remote):
    remote.needs("priority", "queue")
    remote.start_idle()
    jobs.held.enqueue("held")
    remote.wait("held")
    unijob.enqueue_all(jobs.mail.prepare("mail") for _ in range(3))
    remote.start()
    assert len(remote.wait("mail", 3)) == 3

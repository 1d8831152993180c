import asyncio
import os
import time
from datetime import datetime

import unijob
from unijob_contract import jobs, journal
from unijob_contract.values import VALUES


def test_a_job_runs_once_and_knows_its_run(site):
    before = time.time()
    sent = jobs.note.enqueue("hello")
    site.start()
    [run] = site.wait("hello")

    assert (sent.job, sent.queue, sent.priority, sent.run_at) == ("unijob_contract.jobs.note", "default", 5, None)
    assert (run.id, run.name, run.queue, run.priority, run.attempt) == (sent.id, sent.job, "default", 5, 1)
    assert before <= datetime.fromisoformat(run.enqueued_at).timestamp() <= run.at
    assert (run.pid != os.getpid()) == site.remote


def test_arguments_arrive_with_their_values_and_types(site):
    assert unijob.enqueue_all(jobs.echo.prepare(value) for value in VALUES) == len(VALUES)
    jobs.own_names.enqueue(self=1, queue=2, timeout=3, priority=4, wait=5)
    jobs.note.enqueue("large", secret="x" * 1_000_000)
    site.start()

    assert sorted(run.value for run in site.wait("echo", len(VALUES))) == sorted(map(ascii, VALUES))
    assert site.wait("names")[0].got == [1, 2, 3, 4, 5]
    assert site.wait("large")


def test_async_jobs_aenqueue_and_child_jobs(site):
    sent = asyncio.run(jobs.on_the_loop.aenqueue("async"))
    jobs.parent.enqueue("child")
    site.start()

    assert site.wait("async")[0].id == sent.id
    assert site.wait("child")[0].name == "unijob_contract.jobs.note"


def test_async_jobs_share_one_loop(remote):
    unijob.enqueue_all(jobs.on_the_loop.prepare("async") for _ in range(3))
    remote.drain()
    assert [run.jobs_seen for run in remote.entries()] == [1, 2, 3]


def test_an_old_name_runs_through_its_alias(site):
    site.adapter.send([jobs.renamed.prepare("old").envelope().replace(job="shop.original")])
    site.start()
    assert site.wait("old")[0].name == "shop.renamed"


def test_overrides_beat_the_decorator_and_using_beats_both(site):
    site.needs("queue", "priority")
    site.configure(overrides={"unijob_contract.*": {"queue": "images", "priority": 7}, "*.mail": {"priority": 8}})
    jobs.mail.enqueue("overridden")
    jobs.mail.using(priority=1).enqueue("used")
    site.start()

    assert [(run.queue, run.priority) for run in site.wait("overridden") + site.wait("used")] == [
        ("images", 8),
        ("images", 1),
    ]


def test_concurrency_is_what_c_says(remote):
    remote.needs("queue")
    unijob.enqueue_all(jobs.held.using(queue=queue).prepare("held") for queue in ["default", "mail"] * 3)
    worker = remote.start("-c", "3", "--burst")
    remote.wait("held", 3)
    journal.open_gate()

    assert worker.wait() == 0
    running = most = 0
    for mark in remote.marks():
        running += 1 if mark == "held" else -1
        most = max(most, running)
    assert (most, len(remote.entries("held done"))) == (3, 6)


def test_burst_runs_what_is_due_and_leaves_the_rest(remote):
    remote.needs("delay")
    jobs.parent.enqueue("child")
    jobs.note.using(wait=600).enqueue("distant")
    remote.drain()

    assert remote.marks() == ["child"]
    remote.expect_delayed(1)

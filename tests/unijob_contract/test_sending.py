import asyncio
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import unijob
from unijob_contract import jobs

forks = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def test_sends_from_many_threads(waiting):
    with ThreadPoolExecutor(16) as threads:
        sent = list(threads.map(lambda _: jobs.note.enqueue("threads").id, range(160)))
    waiting.start()
    assert sorted(run.id for run in waiting.wait("threads", 160)) == sorted(set(sent))


@forks
def test_sends_after_a_fork_from_both_sides(remote):
    def send():
        for _ in range(30):
            jobs.note.enqueue(os.getpid())

    jobs.note.enqueue("before")
    children = [multiprocessing.get_context("fork").Process(target=send) for _ in range(3)]
    for child in children:
        child.start()
    send()
    for child in children:
        child.join(60)
    jobs.note.enqueue("after")

    assert [child.exitcode for child in children] == [0, 0, 0]
    assert remote.counts().ready == 122


def refused_in_time(send):
    began = time.monotonic()
    with pytest.raises(unijob.EnqueueError) as caught:
        send()
    assert time.monotonic() - began < 10
    assert "s3cret" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value)
    return caught.value


def test_a_frozen_broker_fails_every_waiting_send_in_time_and_then_works(networked):
    async def crowd():
        results = await asyncio.gather(*(jobs.note.aenqueue("crowd") for _ in range(100)), return_exceptions=True)
        assert {type(result) for result in results} == {unijob.EnqueueError}
        raise results[-1]

    jobs.note.enqueue("before")
    with networked.server.frozen():
        refused_in_time(lambda: asyncio.run(crowd()))  # one has the open connection, and the others connect
    jobs.note.enqueue("after")
    networked.drain()
    assert {"before", "after"} <= set(networked.marks())


def test_a_bulk_error_says_which_jobs_were_sent(networked):
    def freezing():
        for number in range(2000):
            if number == 700:
                frozen.__enter__()
            yield jobs.note.prepare(number)

    frozen = networked.server.frozen()
    try:
        error = refused_in_time(lambda: unijob.enqueue_all(freezing()))
    finally:
        frozen.__exit__(None, None, None)
    assert (error.sent, len(error.uncertain)) == (500, 500)
    assert "the first 500 jobs were sent, the next 500 may have been" in str(error)
    assert 500 <= networked.counts().ready <= 1000


def test_a_broker_that_is_down_refuses_and_its_return_loses_nothing(networked):
    networked.start_idle()
    delayed = jobs.note.using(wait=2).enqueue("delayed")
    with networked.server.stopped():
        refused_in_time(lambda: jobs.note.enqueue("refused"))
        assert "Traceback" not in networked.command("status", code=1).stderr
    jobs.note.enqueue("after")

    assert networked.wait("after", seconds=60)
    assert networked.wait("delayed")[0].at >= delayed.run_at.timestamp()
    assert networked.entries("refused") == []

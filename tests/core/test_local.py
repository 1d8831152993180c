import asyncio
import contextvars
import signal
import subprocess
import sys
import time

import pytest

import unijob
from unijob_contract import jobs, journal
from unijob_contract.journal import marks
from unijob_contract.waiting import wait_for


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, timeout=60)


def test_inline_raises_the_last_error():
    with pytest.raises(OSError, match="run 3 went wrong"):
        jobs.backs_off.enqueue("fails", ["OSError"] * 9)


def test_inline_makes_five_runs_of_an_unlimited_rule():
    unijob.configure("inline://", overrides={"*": {"retry": unijob.Retry(attempts=None)}})
    with pytest.raises(OSError, match="run 5 went wrong"):
        jobs.fails.enqueue("fails", ["OSError"] * 9)


def test_inline_refuses_a_delay_and_later():
    with pytest.raises(unijob.UnsupportedOption, match=r"note: inline:// cannot honour a delay.*thread://"):
        jobs.note.using(wait=1).enqueue("delayed")
    with pytest.raises(unijob.UnsupportedOption, match="Later"):
        jobs.fails.enqueue("later", ["Later"])
    assert marks() == ["later"]


def test_an_inline_bulk_says_which_job_raised():
    with pytest.raises(ValueError, match="first 1 jobs were sent, the next 1 may have been"):
        unijob.enqueue_all([jobs.note.prepare("a"), jobs.fails.prepare("b"), jobs.note.prepare("c")])
    assert marks() == ["a", "b"]


def test_an_inline_job_leaves_its_callers_context_and_alarm_alone():
    variable, rings = contextvars.ContextVar("variable", default="caller"), []

    @unijob.job(timeout=30)
    def meddles():
        variable.set("job")
        wait_for(lambda: rings)

    handler = signal.signal(signal.SIGALRM, mine := lambda *_: rings.append(1))
    timer = signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        meddles.enqueue()
        assert (variable.get(), rings, signal.getsignal(signal.SIGALRM)) == ("caller", [1], mine)
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


def test_an_outer_timeout_is_not_retried_by_the_inner_job():
    @unijob.job(retry=unijob.Retry(), timeout=20)
    def inner():
        journal.write("inner")
        time.sleep(10)

    @unijob.job(timeout=0.2)
    def outer():
        inner.enqueue()

    with pytest.raises(unijob.JobTimeout):
        outer.enqueue()
    assert marks() == ["inner"]


def test_a_timed_out_async_job_leaves_no_task_running():
    tasks = []

    @unijob.job(timeout=0.1)
    async def busy():
        tasks.append(asyncio.create_task(asyncio.sleep(60)))
        while True:
            await asyncio.sleep(0)

    for _ in range(10):  # the alarm lands at a different point each time
        with pytest.raises(unijob.JobTimeout):
            busy.enqueue()
    assert all(task.cancelled() for task in tasks)


def test_an_async_job_runs_inline_from_inside_a_loop():
    async def view():
        jobs.on_the_loop.enqueue("async")

    asyncio.run(view())
    assert marks() == ["async"]


def test_aenqueue_leaves_the_loop_free():
    async def view():
        sending = asyncio.create_task(jobs.held.aenqueue("held"))
        while not marks():
            await asyncio.sleep(0.01)
        journal.open_gate()
        await sending

    asyncio.run(view())
    assert marks() == ["held", "held done"]


def test_with_no_backend_jobs_run_inline_and_the_log_says_so_once():
    done = python("import unijob\n@unijob.job\ndef hi(): print('hi')\nhi.enqueue(); hi.enqueue()")
    assert (done.stdout, done.stderr.count("jobs run inline")) == ("hi\nhi\n", 1)


def test_threads_take_the_most_urgent_job_first():
    unijob.configure("thread://?threads=1")
    jobs.held.enqueue("held")
    wait_for(marks)
    for level in (9, 0, 5):
        jobs.note.using(priority=level).enqueue(level)
    journal.open_gate()
    wait_for(lambda: 9 in marks())
    assert marks()[2:] == [0, 5, 9]


def test_threads_finish_their_due_jobs_at_exit(monkeypatch):
    monkeypatch.setenv("UNIJOB_URL", "thread://")
    done = python(
        "from unijob_contract.jobs import *\n"
        "for _ in range(20): parent.using(timeout=9).enqueue('child')\n"
        "in_a_thread.enqueue('async')\n"
        "note.using(wait=600).enqueue('distant')"
    )
    assert sorted(marks()) == ["async"] + ["child"] * 20
    assert "ends with 1 delayed jobs" in done.stderr

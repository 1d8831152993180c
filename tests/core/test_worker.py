"""Job processes. They are the same behind every backend, so one is enough here."""

import contextlib
import os
import queue
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from unijob_brokers import inbox
from unijob_contract import jobs
from unijob_contract.waiting import wait_for


@pytest.fixture
def app(make_site):
    """Writes app.py with a job `work`, enqueues that once, and returns the site."""
    site = make_site("huey+sqlite", app="app")

    def write(source):
        header = "import asyncio, multiprocessing, os, subprocess, time, unijob\nfrom unijob_contract import journal\n"
        (site.folder / "app.py").write_text(header + textwrap.dedent(source))
        code = "import unijob_contract.configured, app; app.work.enqueue()"
        subprocess.run([sys.executable, "-c", code], cwd=site.folder, env=site.environment(), check=True)
        return site

    return write


def test_threads_and_programs_of_a_timed_out_run_do_not_outlive_it(app):
    site = app("""
        def linger():
            time.sleep(1)
            journal.write("thread")

        @unijob.job(timeout=0.3, retry=unijob.Retry(attempts=2, wait=1.5, jitter=0))
        async def work():
            journal.write("run")
            subprocess.Popen("sleep 1; touch program", shell=True)
            await asyncio.to_thread(linger)
    """)
    site.start()
    site.wait("run", 2)
    assert (site.entries("thread"), (site.folder / "program").exists()) == ([], False)


def test_a_job_can_use_and_terminate_processes(app):
    site = app("""
        @unijob.job
        def work():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(abs, [1])
                pool.apply_async(time.sleep, [600]).wait(0.2)
            journal.write("done")
    """)
    site.drain()
    assert site.marks() == ["done"]


def test_a_closed_standard_output_fails_no_job(app):
    site = app("""
        @unijob.job
        def work():
            print("buffered")
            journal.write("done")
    """)
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "unijob", "worker", "--burst"]
    subprocess.run(command, cwd=site.folder, env=site.environment(PYTHONUNBUFFERED=""), stdout=writing, check=True)
    os.close(writing)
    assert (site.marks(), site.parked()) == (["done"], [])


def test_job_processes_load_the_application_where_the_worker_did(app):
    site = app("""
        started_in = os.getcwd()
        os.chdir("/")

        @unijob.job
        def work():
            journal.write(started_in)
    """)
    site.drain()
    assert site.marks() == [str(site.folder)]


def test_a_worker_whose_application_no_longer_loads_exits_and_keeps_the_job(app):
    site = app("""
        @unijob.job
        def work():
            open(__file__, "w").write("raise SystemExit(3)")
            os._exit(1)
    """)
    worker = site.start()
    assert worker.wait() == 1
    assert "keep dying while they load the application" in worker.log
    assert site.counts().ready == 1


def test_an_application_may_set_a_default_socket_timeout(make_site):
    site = make_site("huey+sqlite")
    (site.folder / "impatient.py").write_text("import socket\nsocket.setdefaulttimeout(5)")
    jobs.note.enqueue("large", secret="x" * 900_000)
    site.drain(UNIJOB_APP=f"impatient,{site.environment()['UNIJOB_APP']}")
    assert site.marks() == ["large"]


def test_an_idle_thread_goes_on_looking_when_another_takes_what_woke_it(monkeypatch):
    monkeypatch.setattr(inbox, "_POLL_EVERY", 0.001)
    worker, looks = SimpleNamespace(queues=["default"], concurrency=0, stopping=threading.Event()), []
    source = inbox.Inbox(None, worker)

    def keep_looking():
        while not worker.stopping.is_set():
            looks.append(source._claim(0))

    threading.Thread(target=keep_looking, daemon=True).start()
    try:
        for _ in range(20):
            source._claimed.put("a claim")
            with contextlib.suppress(queue.Empty):
                source._claimed.get_nowait()
            sum(range(200_000))  # holds the GIL past the other's timeout
            looks.clear()
            wait_for(lambda: len(looks) > 1, 10)
    finally:
        worker.stopping.set()

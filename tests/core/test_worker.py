"""Job processes. They are the same behind every backend, so one is enough here."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from unijob_contract import jobs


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


def test_hooks_do_not_count_against_the_kill(app):
    site = app("""
        @unijob.job(timeout=0.2)
        def work():
            journal.write("run")
            raise KeyError

        @work.around_perform
        def slow(run):
            try:
                yield
            finally:
                time.sleep(2.5)

        @work.on_failure
        def report(run, error):
            time.sleep(2.5)
            journal.write(type(error).__name__)
    """)
    site.drain()
    assert (site.marks(), [each.error.type for each in site.parked()]) == (["run", "KeyError"], ["KeyError"])


def test_what_a_job_does_to_its_process_stays_with_it(app):
    site = app("""
        @unijob.job
        def work():
            if not (child := os.fork()):
                raise SystemExit(3)
            journal.write(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            os.chdir("/")
            closes.enqueue()

        @unijob.job(timeout=5)
        def closes():
            os.closerange(3, 1000)
            with open("mine", "w"), open("mine too", "w"), open("and mine", "w"):
                time.sleep(1.2)
            journal.write(os.getcwd())

        unijob.on_failure(lambda run, error: journal.write("on_failure"))
    """)
    site.drain()
    assert (site.marks(), site.parked()) == ([3, str(site.folder)], [])


def test_a_program_in_a_session_of_its_own_does_not_outlive_the_timeout(app):
    site = app("""
        @unijob.job(timeout=0.5)
        def work():
            journal.write(int(subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True)))
            journal.write(subprocess.Popen(["/bin/sleep", "60"], start_new_session=True, env={}).pid)
            time.sleep(60)
    """)
    site.drain()
    assert [psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in site.marks()] == [False] * 2


def test_a_worker_whose_folder_is_deleted_exits_and_keeps_the_job(make_site):
    site = make_site("huey+sqlite")
    (release := site.folder / "release").mkdir()
    worker = site.launch(["sh", "-c", f"cd release; exec {sys.executable} -m unijob worker"])
    site.until(lambda: "Worker ready" in worker.log)
    release.rmdir()
    jobs.dies.enqueue("dies")
    assert worker.wait() == 1
    assert ("cannot be started" in worker.log, worker.log.count("Traceback") < 5, site.counts().ready) == (
        True,
        True,
        1,
    )


@pytest.mark.parametrize("option", ["-c", "-t"])
def test_an_application_may_patch_with_gevent(app, option):
    site = app("""
        from gevent import monkey
        monkey.patch_all()

        @unijob.job(timeout=0.3, retry=unijob.Retry(attempts=2, wait=0))
        def work():
            journal.write(monkey.is_module_patched("socket"))
            while unijob.current().attempt == 2:
                pass
            time.sleep(60)
    """)
    site.drain(option, "2")
    assert (site.marks(), [each.error.type for each in site.parked()]) == ([True, True], ["JobTimeout"])


def test_a_failure_is_logged_after_dictconfig_has_disabled_the_loggers(app):
    site = app("""
        import logging.config, unijob_contract.configured
        logging.config.dictConfig({"version": 1})

        @unijob.job
        def work():
            raise KeyError
    """)
    assert "failed on attempt 1 (parked): KeyError" in site.drain().log


def test_a_name_that_two_functions_have_had_runs_neither(app):
    site = app("""
        def make(table):
            @unijob.job
            def clear():
                journal.write(table)
            return clear

        make(["orders"])
        work = make(["sessions"])
    """)
    site.drain()
    assert (site.marks(), "several functions" in site.parked()[0].error.message) == ([], True)
    assert "app.clear is the name of several functions" in site.command("check", code=1).stdout

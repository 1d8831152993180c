"""A cancel or a timeout on a stock worker ends the programs that the job has started, and no others."""

import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

import unijob
from attached import stubborn_jobs as jobs
from unijob._execute.programs import Programs, kill_programs_of

GEVENT = {"conf": {}, "flags": ["-P", "gevent", "-c", "6"]}


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def programs_in(file):
    pids = [int(line) for line in file.read_text().split()] if file.exists() else []
    return pids if len(pids) == 2 else None


@pytest.mark.parametrize(
    ("name", "tuning", "cancelled", "timed_out"),
    [
        ("celery+redis", {"flags": ["-c", "3"]}, ["run", "system"], ["thread"]),
        pytest.param("celery+redis", GEVENT, ["run"], ["run"], marks=pytest.mark.newest),
        ("dramatiq+redis", {"flags": ["-t", "5"]}, ["run", "async", "system"], ["fork"]),
        ("rq+redis", {}, ["thread"], ["system"]),
        ("huey+sqlite", {"flags": ["-k", "process", "-w", "2", "-m", "0.1"]}, ["async"], ["run"]),
    ],
)
def test_a_stopped_jobs_programs_end_with_it(make_site, name, tuning, cancelled, timed_out):
    site = make_site(f"attached-{name}", tuning=tuning, app=jobs.__name__)
    site.start("default")
    jobs.leaves_a_program.enqueue()
    [neighbour] = site.wait("left")

    started = []
    for number, way in enumerate(cancelled + timed_out):
        file, is_cancelled = site.folder / f"programs-{number}", number < len(cancelled)
        sent = jobs.starts_programs.using(timeout=60 if is_cancelled else 1).enqueue(way, str(file))
        started += site.until(lambda file=file: programs_in(file))
        if is_cancelled:
            unijob.cancel(sent.id)

    site.until(lambda: not any(map(is_alive, started)), 20)
    assert [each.error.type for each in site.until(site.parked)] == ["JobTimeout"]
    assert is_alive(neighbour.program)


def test_what_the_host_starts_meanwhile_is_not_the_jobs():
    hosts, asked = [], threading.Event()

    def host():
        asked.wait()
        hosts.append(subprocess.Popen(["sleep", "120"]))

    thread = threading.Thread(target=host)
    thread.start()
    with Programs("job-1"):
        asked.set()
        thread.join()
        ours = subprocess.Popen(["sleep", "120"])
    hosts.append(subprocess.Popen(["sleep", "120"]))
    try:
        kill_programs_of("job-1")
        assert ours.wait(10) < 0
        assert [each.poll() for each in hosts] == [None, None]
    finally:
        for each in (ours, *hosts):
            each.kill()
            each.wait()

import os
import signal

import psutil

from unijob.adapter import MAX_CRASHES
from unijob_contract import jobs, journal


def test_status_and_the_failed_commands(remote):
    remote.needs("priority", "queue", "retry")
    first, second = (jobs.fails.enqueue(mark) for mark in ("first", "second"))
    third = jobs.ruled.using(queue="tenant-9").enqueue("third", ["SystemExit"])
    remote.drain("-q", "default", "-q", "tenant-9")
    jobs.mail.enqueue("waits")

    queues = remote.report("status")["queues"]
    assert [(queues[name]["ready"], queues[name]["failed"]) for name in ("default", "mail", "tenant-9")] == [
        (0, 2),
        (1, 0),
        (0, 1),
    ]
    assert {(item["id"], item["job"], item["error"]) for item in remote.report("failed", "list")} == {
        (first.id, "unijob_contract.jobs.fails", "ValueError: run 1 went wrong"),
        (second.id, "unijob_contract.jobs.fails", "ValueError: run 1 went wrong"),
        (third.id, "unijob_contract.jobs.ruled", "SystemExit: run 1 went wrong"),
    }
    assert "in _follow" in remote.command("failed", "show", first.id).stdout

    assert remote.report("failed", "retry", first.id) == {"retried": [first.id]}
    assert remote.report("failed", "discard", "--job", "*.ruled") == {"discarded": [third.id]}
    assert [parked.id for parked in remote.parked()] == [second.id]
    remote.drain()
    assert [(run.id, run.attempt) for run in remote.entries("first")] == [(first.id, 1)] * 2


def test_retrying_resets_the_counts_and_meets_each_job_once(remote):
    remote.needs("retry")
    jobs.ruled.enqueue("fails", ["OSError"] * 9)
    remote.start()
    remote.until(remote.parked)
    assert remote.command("failed", "retry", "--all").stdout == "Retried 1 job.\n"
    remote.wait("fails", 6)
    remote.until(remote.parked)
    assert [run.attempt for run in remote.entries()] == [1, 2, 3, 1, 2, 3]


def test_status_counts_running_and_delayed_jobs_where_it_can(remote):
    remote.needs("delay")
    jobs.held.enqueue("held")
    jobs.note.using(wait=600).enqueue("distant")
    remote.start()
    remote.wait("held")
    counted = {"ready": 0, "delayed": 1, "running": 1, "failed": 0, "paused": False, "latency": 0}
    uncounted = [] if remote.counts_all else [counted | {"delayed": None, "running": None}]
    assert remote.report("status")["queues"]["default"] in [counted, *uncounted]


def test_the_log_has_real_names_and_failures_but_no_arguments(remote):
    good = jobs.note.enqueue("good", secret="hunter2")
    bad = jobs.fails.enqueue("bad", secret="hunter2")
    log = remote.drain("-v").log

    assert any(good.id in line and "unijob_contract.jobs.note" in line for line in log.splitlines()), log
    errors = [line for line in log.splitlines() if " ERROR " in line]
    assert errors, log
    assert all(bad.id in line or "unijob_contract.jobs.fails" in line for line in errors), log
    assert f"unijob_contract.jobs.fails[{bad.id}] failed on attempt 1 (parked): ValueError: run 1 went wrong" in log
    assert "hunter2" not in log
    assert "s3cret" not in log


def test_a_stop_lets_running_jobs_finish_and_starts_no_others(remote):
    jobs.held.enqueue("held")
    jobs.note.enqueue("behind")
    worker = remote.start()
    [run] = remote.wait("held")
    for pid in (worker.process.pid, run.pid):
        os.kill(pid, signal.SIGTERM)
    remote.until(lambda: "Stopping" in worker.log)
    journal.open_gate()

    assert worker.wait() == 0
    assert remote.marks() == ["held", "held done"]
    remote.drain()
    assert remote.marks() == ["held", "held done", "behind"]


def test_jobs_past_the_grace_go_back_and_clean_stops_never_count_as_crashes(remote):
    # One more crash would park it.
    remote.adapter.send([jobs.held.prepare("held").envelope().replace(crashes=MAX_CRASHES - 1)])
    jobs.note.enqueue("behind")
    worker = remote.start("--grace", "0.3")
    remote.wait("held")
    worker.stop()

    worker = remote.start()
    remote.wait("held", 2)
    remote.until(lambda: worker.process.send_signal(signal.SIGINT) or worker.process.poll() is not None, 15)
    assert worker.wait() == 0

    journal.open_gate()
    remote.drain()
    assert [(run.mark, run.attempt) for run in remote.entries()] == [
        (mark, 1) for mark in ("held", "held", "held", "held done", "behind")
    ]


def test_a_killed_workers_job_stops_and_comes_back_while_a_long_one_runs_once(remote):
    jobs.hogs.enqueue(100)
    remote.start()
    remote.wait("hogs")
    jobs.held.enqueue("held")
    doomed = remote.start()
    [run] = remote.wait("held")
    process = psutil.Process(run.pid)

    doomed.process.kill()
    remote.until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    remote.start("-c", "2")
    remote.wait("held", 2, seconds=30)
    assert len(remote.entries("hogs")) == 1


def test_a_worker_stops_while_its_broker_is_frozen(networked):
    worker = networked.start_idle()
    with networked.server.frozen():
        worker.process.terminate()
        assert worker.wait(15) == 0

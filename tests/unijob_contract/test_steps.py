import os
import signal

import pytest

from unijob_contract import jobs


def test_steps_keep_values_and_cursors_through_retries_and_isolation(site):
    site.needs("retry")
    jobs.stepped.enqueue()
    site.start()
    site.wait("index")

    assert site.marks() == ["run", "fetch", "load", "run", "load", "run", "load", "run", "index"]
    assert [run.cursor for run in site.entries("load")] == [0, 1, 2]
    assert {run.kept for run in site.entries("load")} == {"Line(sku='kept', colour=<Colour.RED: 'red'>, parts=[])"}


def test_across_a_stop_every_item_is_handled_exactly_once(waiting):
    if not waiting.remote:
        pytest.skip("it has no worker")
    jobs.imports.enqueue(8, pause_at=3)
    worker = waiting.start()
    waiting.wait(3)
    worker.process.send_signal(worker.stop_signal)
    worker.wait()
    assert waiting.marks() == [0, 1, 2, 3]  # it did not take the job back

    waiting.start()
    waiting.wait("imported")
    assert waiting.marks() == [*range(8), "imported"]
    assert {run.attempt for run in waiting.entries()} == {1}


def test_across_a_kill_only_the_work_since_the_last_save_repeats(remote):
    remote.configure(overrides={"*.imports": {"save_every": 0}})
    jobs.imports.enqueue(6, pause_at=None, die_at=3)
    remote.drain()
    assert remote.marks() == [0, 1, 2, 3, 3, 4, 5, "imported"]


def test_a_job_learns_of_a_signal_to_every_process(remote):
    jobs.until_stopping.enqueue()
    worker = remote.start()
    [run] = remote.wait("waiting")
    for pid in (run.pid, worker.process.pid):
        os.kill(pid, signal.SIGINT)

    remote.wait("stopping")
    assert worker.wait() == 0

import asyncio
import subprocess
import sys
import unittest

import pytest

import unijob
from unijob import _clock
from unijob._config.settings import settings
from unijob._runtime import runtime
from unijob.testing import JobQueue
from unijob_contract import jobs
from unijob_contract.journal import marks


def test_assertions_match_calls_however_they_are_spelt(job_queue):
    job_queue.assert_none_enqueued()
    sent = jobs.note.using(wait=300).enqueue(mark=42)

    assert job_queue.assert_enqueued(jobs.note, 42, None).id == sent.id
    assert job_queue.assert_enqueued(jobs.note.using(wait=300)) == job_queue.enqueued(jobs.note)[0]
    job_queue.assert_none_enqueued(jobs.mail)
    with pytest.raises(AssertionError, match=r"Waiting: unijob_contract.jobs.note \(1\)"):
        job_queue.assert_none_enqueued()


def test_a_failure_shows_the_near_misses_nearest_first(job_queue):
    jobs.note.using(priority=1).enqueue(1, "b")
    jobs.note.enqueue(2, "b")
    with pytest.raises(AssertionError) as caught:
        job_queue.assert_enqueued(jobs.note.using(priority=5), 2, "a")
    assert str(caught.value).splitlines()[1:] == [
        "  - secret is 'b', not 'a'",
        "  - priority is 1, not 5; mark is 1, not 2; secret is 'b', not 'a'",
    ]


def test_drain_runs_due_jobs_their_children_and_moves_the_clock(job_queue):
    jobs.note.using(wait=3600).enqueue("in an hour")
    jobs.backs_off.enqueue("retried", ["OSError"] * 2)
    jobs.parent.enqueue("child")
    jobs.mail.enqueue("mail")

    assert job_queue.drain(only=[jobs.parent, jobs.note]) == 2
    job_queue.drain()
    assert marks() == ["child", "mail", "retried"]
    assert job_queue.enqueued(jobs.backs_off)[0].attempt == 2
    job_queue.drain(advance=3500)
    assert marks()[3:] == ["retried", "retried"]
    job_queue.drain(advance=100)
    assert (marks()[5:], job_queue.enqueued()) == (["in an hour"], [])


def test_control_messages_are_served_but_neither_shown_nor_counted(job_queue, own_hooks):
    ran = []

    @unijob.job(name="hourly", rate=unijob.Rate(1, per=3600))
    def hourly(number):
        ran.append(number)

    unijob.group(hourly.prepare(number) for number in range(3)).enqueue()
    assert [each.job for each in job_queue.enqueued()] == ["hourly"] * 3

    assert job_queue.drain() == 3
    assert ran == [0]
    assert {each.job for each in job_queue.enqueued()} <= {"hourly"}
    job_queue.drain(only=[hourly], advance=2 * 3600 + 1)
    assert ran == [0, 1, 2]
    job_queue.assert_none_enqueued()


def test_an_error_that_parks_is_raised_unless_asked_not_to(job_queue):
    jobs.fails.enqueue("first")
    jobs.fails.enqueue("second")
    with pytest.raises(ValueError, match="went wrong"):
        job_queue.drain()
    job_queue.drain(raise_errors=False)
    assert [(each.job, each.error.type) for each in job_queue.parked] == [(jobs.fails.name, "ValueError")] * 2


def test_an_endless_retry_fails_the_test(job_queue):
    unijob.job(name="endless", retry=unijob.Retry(attempts=None, wait=0))(lambda: 1 / 0).enqueue()
    with pytest.raises(AssertionError, match="after 1,000 runs, endless is due again"):
        job_queue.drain()


def test_interrupting_at_a_step_and_cursor(job_queue):
    jobs.imports.enqueue(5, pause_at=None)
    job_queue.interrupt(jobs.imports, step="load", cursor=2)
    job_queue.drain()
    assert (marks(), job_queue.enqueued()[0].resumptions) == ([0, 1], 1)
    job_queue.drain()
    assert marks() == [0, 1, 2, 3, 4, "imported"]


def test_an_interruption_that_never_comes_fails_the_test(job_queue):
    jobs.imports.enqueue(5, pause_at=None)
    job_queue.interrupt(jobs.imports, step="lod")
    with pytest.raises(AssertionError, match="no checkpoint in a step 'lod'"):
        job_queue.drain()


def test_using_narrows_what_must_not_be_enqueued(job_queue):
    jobs.note.enqueue(1)
    job_queue.assert_none_enqueued(jobs.note.using(priority=0))
    with pytest.raises(AssertionError, match="Expected no"):
        job_queue.assert_none_enqueued(jobs.note.using(priority=5))


def test_mistakes_in_a_test_are_named(job_queue):
    with pytest.raises(unijob.ConfigurationError, match="not entered"):
        JobQueue().assert_none_enqueued()
    for call in (job_queue.assert_enqueued, job_queue.assert_none_enqueued, lambda job: job_queue.drain(only=job)):
        with pytest.raises(unijob.InvalidArguments, match="not a str"):
            call("mail")


def test_pretending_to_lack_an_option(job_queue):
    job_queue.pretend_lacking("priority")
    with pytest.raises(unijob.UnsupportedOption, match="priority"):
        jobs.mail.enqueue(1)


def test_it_holds_jobs_whatever_is_configured_and_keeps_the_overrides(job_queue):
    unijob.configure("rq+redis://nowhere.invalid", overrides={"*": {"priority": 0}})
    assert jobs.on_the_loop.enqueue("async").priority == 0
    assert asyncio.run(job_queue.adrain()) == 1


class InUnittest(unittest.TestCase):
    def test_it_is_a_context_manager_that_puts_everything_back(self):
        with JobQueue() as job_queue:
            jobs.note.enqueue(1)
            job_queue.drain(advance=99)
        self.assertEqual((settings().adapter.name, runtime[_clock.Clock].ahead.total_seconds()), ("inline://", 0))


def test_a_suite_without_the_fixture_is_unchanged(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import sys, unijob\n"
        "def test_it():\n"
        "    assert not {'asyncio', 'celery', 'django', 'redis', 'sqlalchemy'} & set(sys.modules)\n"
        "    ran = []\n"
        "    unijob.job(name='x')(lambda: ran.append(1)).enqueue()\n"
        "    assert ran\n"
    )
    plugins = ["--disable-plugin-autoload", "-p", "unijob_pytest", "-p", "no:debugging"]  # pdb has asyncio
    subprocess.run([sys.executable, "-m", "pytest", *plugins], cwd=tmp_path, check=True, capture_output=True)

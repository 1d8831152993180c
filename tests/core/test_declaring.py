import asyncio
import functools
import inspect
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest

import unijob
from support.recording import Recording, record
from unijob.adapter import TimeoutLevel, deliver
from unijob.errors import BrokerError
from unijob_contract import jobs
from unijob_contract.samples import Colour, Line

SOON = datetime.now(UTC) + timedelta(days=1)


def test_a_job_is_still_its_function():
    @unijob.job
    def add(a: int, b: int = 2) -> int:
        """Adds."""
        return a + b

    assert (add(1), add.__doc__, add.name) == (3, "Adds.", "core.test_declaring.add")
    assert list(inspect.signature(add).parameters) == ["a", "b"]
    with pytest.raises(RuntimeError, match="only inside a run"):
        jobs.note("a plain call")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priorty": 1}, "no option 'priorty'. Did you mean 'priority'"),
        ({"priority": 10}, r"priority=10 is out of range.*0 \(first\) to 9"),
        ({"priority": True}, "whole number"),
        ({"priority": "1"}, "whole number"),
        ({"timeout": -1}, "timeout=-1 is out of range"),
        ({"timeout": 0}, "None for no limit"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"timeout": "30s"}, "seconds or a timedelta"),
        ({"queue": "two words"}, "not a queue name"),
    ],
)
def test_a_bad_option_fails_wherever_it_is_given(options, message):
    for give in (
        lambda: unijob.job(**options)(test_a_job_is_still_its_function),
        lambda: jobs.note.using(**options),
        lambda: unijob.configure("inline://", overrides={"*": options}),
    ):
        with pytest.raises(unijob.InvalidOption, match=message):
            give()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jobs.note.using(wait=-1), "wait=-1 is out of range"),
        (lambda: jobs.note.using(wait=float("inf")), "100 years"),
        (lambda: jobs.note.using(wait=10**400), "100 years"),
        (lambda: jobs.note.using(wait=SOON), "use wait_until"),
        (lambda: jobs.note.using(wait_until=datetime(2030, 1, 1)), "naive"),
        (lambda: jobs.note.using(wait=1, wait_until=SOON), "only one"),
        (lambda: jobs.note.using(wait=1).using(wait_until=SOON), "only one"),
        (lambda: jobs.note.using(queue="mial").enqueue(1), r"'mial' is unknown. Did you mean 'mail'.*queues=\["),
        (lambda: jobs.per_tenant.enqueue("x", 1), "its computed queue is unknown"),
        (
            lambda: jobs.per_tenant.using(queue="mail").enqueue("x", 12),
            "per_tenant: its computed priority is out of range",
        ),
        (jobs.note.enqueue, r"note\(mark, secret\): missing a required argument: 'mark'"),
        (lambda: jobs.note.enqueue(1, wait=3), r"Options go in \.using"),
        (lambda: unijob.enqueue_all([jobs.note]), r"job\.prepare"),
        (lambda: unijob.Retry(attempts=0), "counts the first run"),
        (lambda: unijob.Retry(atempts=2), "Did you mean 'attempts'"),
        (lambda: unijob.Retry(on=ValueError()), "not an exception class"),
        (lambda: unijob.Retry(wait=-1), "out of range"),
        (lambda: unijob.Retry(jitter=float("nan")), "from 0 to 1"),
        (lambda: unijob.Retry(then="drop"), "'park' or 'discard'"),
        (lambda: unijob.Later(float("nan")), "out of range"),
        (lambda: unijob.job(retry=3)(print), r"unijob\.Retry\(attempts"),
        (lambda: unijob.job(optional=["wait"])(print), "cannot be optional"),
        (lambda: unijob.job(lambda: 1), "give it name="),
        (lambda: unijob.job(jobs.note.__wrapped__, priority=1), "declared twice"),
        (lambda: unijob.job(name="wrapped")(contextmanager(lambda: (yield))), "generator"),
        (lambda: unijob.job(name="odd", queue=lambda: "a")(lambda x: 1).enqueue(1), "has to take the job's arguments"),
        (lambda: unijob.Retry(wait=lambda n: n), "lambda n, error"),
        (lambda: unijob.enqueue_all(jobs.note.prepare(1)), "a single one"),
        (lambda: unijob.job("mail"), "by keyword"),
        (lambda: unijob.job(name="yields")(lambda: (yield)), "generator"),
        (lambda: unijob.job(name="shop.original")(lambda: 1), "both claim the job name 'shop.original'"),
        (lambda: unijob.configure("inline://", prefix="a"), "Did you mean 'queue_prefix'"),
        (lambda: unijob.configure("inline://", queue_prefix="a:b"), "not a prefix"),
        (lambda: unijob.configure("inline://", overrides={"*": {"name": "x"}}), "no option 'name'"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_names_its_cause_and_sends_nothing(mistake, message):
    adapter = record()
    with pytest.raises(unijob.UnijobError, match=message):
        mistake()
    assert adapter.sent == []


def test_a_method_is_refused():
    with pytest.raises((unijob.ConfigurationError, RuntimeError)) as caught:  # Python 3.11 wraps it

        class Service:
            @unijob.job
            def method(self): ...

    assert "put @staticmethod above" in str(caught.value.__cause__ or caught.value)


def test_using_chains_and_none_takes_an_option_back():
    record()
    sent = jobs.mail.using(wait=5, priority=0, timeout=2).using(priority=None, wait=None, queue="default").enqueue(1)
    assert (sent.queue, sent.priority, sent.run_at, sent.timeout) == ("default", 2, None, timedelta(seconds=2))
    assert jobs.mail.enqueue(1).queue == "mail"


def test_an_override_of_none_restores_the_default():
    record({"overrides": {"*": {"timeout": None, "queue": None}}})
    assert (jobs.stalls.enqueue("cpu").timeout, jobs.mail.enqueue(1).queue) == (None, "default")


def test_a_computed_option_sees_the_arguments_however_they_were_passed():
    @unijob.job(priority=lambda level, bonus: level + bonus)
    def ranked(rank, extra=1): ...

    record()
    assert [ranked.enqueue(1).priority, ranked.enqueue(rank=2, extra=3).priority] == [2, 5]


def test_a_factory_cannot_silently_swap_one_job_for_another():
    def make(number):
        return unijob.job(name="made")(lambda: number)

    first, _ = make(1), make(2)
    with pytest.raises(unijob.ConfigurationError, match="its own name="):
        first.enqueue()


LACKS = {"queue": False, "priority": False, "timeout": TimeoutLevel.NONE, "retry": False}


@pytest.mark.parametrize("option", LACKS)
def test_an_option_is_refused_unless_it_is_a_wish(option):
    @unijob.job(queue="mail", priority=1, timeout=3, retry=unijob.Retry())
    def demanding(): ...

    lacking = {option: LACKS[option], "fixes": {option: "Set x_fix=1."}}
    adapter = record(**lacking)
    with pytest.raises(unijob.UnsupportedOption, match=rf"demanding: recording .* option {option}\. Set x_fix=1"):
        demanding.enqueue()
    assert adapter.sent == []

    record({"overrides": {"*": {"optional": [option]}}}, **lacking)
    sent = demanding.enqueue()
    asked = {"queue": "mail", "priority": 1, "timeout": timedelta(seconds=3)}
    unset = {"queue": "default", "priority": 5, "timeout": None}
    assert [getattr(sent, name) for name in asked] == [(unset if name == option else asked)[name] for name in asked]


def test_a_bad_job_in_a_bulk_says_how_far_it_got():
    adapter = record()
    with pytest.raises(unijob.SerializationError, match="first 500 jobs were sent, and the rest were not") as caught:
        unijob.enqueue_all(jobs.note.prepare(object() if number == 700 else number) for number in range(900))
    assert (caught.value.sent, caught.value.uncertain, len(adapter.sent)) == (500, (), 500)


def test_a_prepared_job_is_a_new_job_each_time_with_the_arguments_it_had():
    adapter, items = record(), [1]
    prepared = jobs.note.prepare(items)
    items.append(2)
    unijob.enqueue_all([prepared, prepared])
    assert len({each.id for each in adapter.sent}) == 2
    assert {bytes(each.arguments) for each in adapter.sent} == {b"[[[1]],{}]"}


@pytest.mark.parametrize("command", [["shop/tasks.py"], ["-m", "shop.tasks"], ["-c", "import shop.tasks"]])
def test_the_name_is_the_same_when_the_module_is_main(tmp_path, command):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/tasks.py").write_text("import unijob\n@unijob.job\ndef send(): ...\nprint(send.name)")
    assert subprocess.check_output([sys.executable, *command], cwd=tmp_path, text=True) == "shop.tasks.send\n"


def test_importing_and_declaring_load_no_backend_cli_or_asyncio():
    code = "import sys, unijob; unijob.job(name='a')(lambda: 1); print(*sys.modules)"
    loaded = {
        name.partition(".")[0] for name in subprocess.check_output([sys.executable, "-c", code], text=True).split()
    }
    assert not loaded & {"asyncio", "click", "rich", "celery", "rq", "dramatiq", "huey", "redis", "amqp", "pydantic"}


def without_wraps(function):
    def wrapper(*args):
        return function(*args)

    return wrapper


def as_a_job(function, name="shared"):
    @unijob.job(name=name)
    def run(*args):
        return function(*args)

    return run


def test_a_decorators_inner_function_gives_no_job_its_name():
    with pytest.raises(unijob.ConfigurationError, match=r"Use functools\.wraps"):
        unijob.job(without_wraps(record))
    with pytest.raises(unijob.ConfigurationError, match=r"Use functools\.wraps"):
        as_a_job(record, name=None)
    as_a_job(without_wraps)
    as_a_job(without_wraps)
    with pytest.raises(unijob.ConfigurationError, match=r"recording\.record and test_declaring\.without_wraps both"):
        as_a_job(record)


def test_a_wrapper_may_inject_arguments(job_queue):
    def with_session(function):
        return functools.wraps(function)(lambda *args, **kwargs: function("a session", *args, **kwargs))

    got, line = [], Line("a", Colour.RED)

    @unijob.job(priority=lambda line, copies: copies)
    @with_session
    def prints(session, line: Line, copies=1):
        got.append((session, line))

    assert job_queue.arguments(sent := prints.enqueue(line)) == {"line": line}
    job_queue.drain()
    assert (got, sent.priority) == ([("a session", line)], 1)
    with pytest.raises(unijob.InvalidOption, match="without session"):
        prints.using(priority=lambda session, line, copies=1: copies).enqueue(line)
    for extra in (lambda: prints.enqueue(1, 2, 3, 4), lambda: prints.enqueue(line, colour=1)):
        with pytest.raises(unijob.InvalidArguments):
            extra()


def test_one_backends_outage_does_not_fail_a_send_to_another(monkeypatch):
    healthy, down = Recording(), Recording()
    unijob.configure(healthy, backends={"down": down}, overrides={"*.mail": {"backend": "down"}})

    def fail(envelopes):
        raise BrokerError("down")

    async def both():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(jobs.mail.aenqueue(1), jobs.note.aenqueue(2), return_exceptions=True)

    monkeypatch.setattr(down, "send", fail)
    assert [type(each) for each in asyncio.run(both())] == [unijob.EnqueueError, unijob.Envelope]


def test_no_error_shows_an_argument():
    @unijob.job(queue=lambda data: data.get("queue", "default"))
    def takes(data: dict[str, Decimal]): ...

    adapter = record()
    damaged = takes.enqueue({"a": Decimal(1)}).dumps().replace('"decimal","v":"1"', '"date","v":"hunter2"')
    mistakes = [{"hunter2": object()}, {"queue": "hunter2"}, {"queue": "hunter2 !"}]
    for mistake in [*(partial(takes.enqueue, each) for each in mistakes), partial(deliver, adapter, damaged, "")]:
        with pytest.raises(unijob.UnijobError) as caught:
            mistake()
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))

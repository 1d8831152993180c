"""Values and habits that programs and their tests really have."""

import asyncio
import subprocess
import sys
from collections import OrderedDict, defaultdict
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple, NotRequired, TypedDict

import freezegun
import msgspec
import pytest
import time_machine

import unijob
from unijob_contract import journal
from unijob_contract.jobs import note
from unijob_contract.samples import Colour

pytestmark = pytest.mark.usefixtures("own_hooks")


class Point(NamedTuple):
    x: int
    colour: Colour = Colour.RED


class Shape(msgspec.Struct, frozen=True):
    corners: "list[Point]"


class Drawing(TypedDict):
    shape: NotRequired[Shape]


def through(job_queue, value, annotation=object):
    def function(value):
        arrived.append(value)

    arrived = []
    function.__annotations__["value"] = annotation
    unijob.job(function, name=f"takes.{id(arrived)}").enqueue(value)
    job_queue.drain()
    return arrived[0]


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (Point(1), Point),
        (Shape([Point(2)]), Shape),
        ({"shape": Shape([Point(3)])}, Drawing),
        (OrderedDict([("b", 1), (2, (3,))]), object),
        (defaultdict(list, a=[1]), object),
        (defaultdict(None, a=1), object),
    ],
)
def test_it_arrives_with_its_type(job_queue, value, annotation):
    assert repr(through(job_queue, value, annotation)) == repr(value)


def test_a_defaultdict_whose_factory_is_code_arrives_as_a_dict_unless_the_job_asks_for_more(job_queue):
    nested = defaultdict(lambda: defaultdict(int))
    nested["a"]["b"] += 1
    assert repr(through(job_queue, nested)) == "{'a': defaultdict(<class 'int'>, {'b': 1})}"
    with pytest.raises(unijob.SerializationError, match="factory cannot be sent"):
        through(job_queue, nested, defaultdict)


def test_a_serializers_data_arrives_as_its_plain_value(job_queue):
    from rest_framework.exceptions import ErrorDetail
    from rest_framework.utils.serializer_helpers import ReturnDict, ReturnList

    data = ReturnList([ReturnDict(name=[ErrorDetail("required")], serializer=None)], serializer=None)
    assert repr(through(job_queue, data)) == "[{'name': ['required']}]"


@pytest.mark.parametrize("stop_time", [freezegun.freeze_time, lambda at: time_machine.travel(at, tick=False)])
def test_time_may_be_frozen_or_travelled(job_queue, stop_time):
    options = {"keep_result": 60, "expires": 30, "timeout": 30, "rate": unijob.Rate(1, key=lambda at, day: at)}
    job = unijob.job(lambda at, day: f"{at:%H:%M} {day}", name="dated", **options)
    with stop_time(datetime(2020, 2, 3, 4, 5, tzinfo=UTC)):
        now = datetime.now(UTC)
        sent = job.using(wait_until=now + timedelta(seconds=10)).enqueue(now, now.date())
        flow = unijob.chain(job.prepare(now, date.today()), note.prepare(unijob.PREVIOUS)).enqueue()
        job_queue.drain(advance=11)

        assert sent.enqueued_at == now
        assert unijob.result(sent.id).value == "04:05 2020-02-03"
        assert unijob.result(flow.id).state == "succeeded"


FROZEN_FIRST = """
import datetime, freezegun, sys, threading

with freezegun.freeze_time("2020-02-03") as clock:
    import unijob

    ran = threading.Event()
    job = unijob.job(lambda at: (print(at), ran.set()), name="dated", keep_result=60)
    unijob.configure("thread://")
    job.using(wait=3600).enqueue(datetime.datetime.now())
    clock.tick(3601)
    assert ran.wait(30)
    unijob.configure("huey+sqlite:///jobs.db")
    job.using(wait=5).enqueue(datetime.date.today())
job.enqueue(datetime.datetime.now())
"""


def test_time_may_be_frozen_before_unijob_is_imported(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", FROZEN_FIRST], cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "2020-02-03 00:00:00\n", "")


def test_another_queues_word_says_what_to_write():
    with pytest.raises(AttributeError, match=r"Write job.enqueue\(...\)"):
        note.delay(1)


def test_a_prepared_call_sends_itself(job_queue):
    prepared = note.prepare("twice")
    ids = {prepared.enqueue().id, asyncio.run(prepared.aenqueue()).id}
    job_queue.drain()
    assert (len(ids), journal.marks()) == (2, ["twice", "twice"])


def test_a_drain_runs_schedules_when_it_is_asked_to(job_queue):
    unijob.schedule("often", note.using(wait=10).prepare("often"), every=3600)
    unijob.schedule("daily", note.prepare("daily"), cron="17 3 * * *")
    with freezegun.freeze_time("2020-02-03 00:30"):
        assert job_queue.drain(advance=timedelta(days=1)) == 0
        job_queue.drain(advance=timedelta(hours=4), schedules=True)
    assert journal.marks() == ["often", "often", "often", "daily", "often"]


def test_the_plugin_imports_nothing_until_its_fixture_is_used(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\n\n"
        "def test_without():\n    assert 'unijob' not in sys.modules\n\n"
        "def test_with(job_queue):\n    job_queue.assert_none_enqueued()\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "unijob_pytest"]
    only_ours = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=only_ours, capture_output=True, text=True, check=False)
    assert "2 passed" in done.stdout

"""`run.py example` shows the same jobs on each stock worker, and leaves nothing behind."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.examples import assert_shows
from support.servers import Redis
from unijob_contract.waiting import wait_for

DEMO = Path(__file__).parents[2] / "examples/demo.py"
README = Path(__file__).parents[2] / "README.md"


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name
        yield Path(folder)


def start(scratch, *, redis):
    path = str(Path(Redis.program).parent) if redis else str(scratch)
    # The demo must not follow the user's settings to another broker.
    environment = os.environ | {"PATH": path, "TMPDIR": str(scratch), "CELERY_BROKER_URL": "memory://"}
    return subprocess.Popen([sys.executable, DEMO], env=environment, stdout=subprocess.PIPE, text=True)


def cells(output, label):
    [line] = [line for line in output.splitlines() if line.startswith(label)]
    return re.split(r"  +", line)[1:]


@pytest.mark.parametrize(("redis", "backends"), [(True, 4), (False, 2)], ids=["with Redis", "with no server"])
def test_each_backend_runs_the_same_jobs_and_one_refuses_an_option(scratch, redis, backends):
    demo = start(scratch, redis=redis)
    output, _ = demo.communicate()

    assert demo.returncode == 0
    assert min(float(cell.split()[1]) for cell in cells(output, "wait=3")) >= 3
    assert cells(output, "priority=0") == ["ran first"] * (backends - 1) + ["refused *"]
    assert cells(output, "retry") == ["on attempt 3"] * backends
    assert "UnsupportedOption: greet" in output
    assert list(scratch.iterdir()) == []
    if redis:
        [shown] = re.findall(r"\$ python3 run.py example\n(.*?)```", README.read_text(), re.DOTALL)
        assert_shows(shown, output)


def test_ctrl_c_leaves_no_process_and_no_file(scratch):
    demo = start(scratch, redis=True)
    wait_for(lambda: list(scratch.glob("*/Huey/huey_consumer.log")), 90)
    children = psutil.Process(demo.pid).children()
    demo.send_signal(signal.SIGINT)
    demo.communicate()

    assert demo.returncode == 130
    assert children
    assert [child for child in children if child.is_running()] == []
    assert list(scratch.iterdir()) == []

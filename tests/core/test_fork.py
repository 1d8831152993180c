"""A stock worker forks while unijob's threads are at work in it."""

import subprocess
import sys

import pytest

PROGRAM = """
import functools, io, logging, os, signal, sys, threading, time
from unijob._threads import Periodic

inside = threading.Event()
lock = threading.Lock()

def linger(seconds):
    if threading.current_thread() is not threading.main_thread():
        inside.set()
        time.sleep(seconds)

class SlowPipe(io.RawIOBase):
    def writable(self):
        return True

    def write(self, data):
        linger(0.4)
        return len(data)

logging.basicConfig(stream=io.TextIOWrapper(io.BufferedWriter(SlowPipe())))

def importing():
    import slow_module

def logging_a_line():
    logging.warning("a line")

class Adapter:
    @functools.cached_property
    def client(self):
        linger(0.4)

def connecting():
    Adapter().client

def holding_a_lock():
    with lock:
        linger(0.01)

work = globals()[sys.argv[1]]
Periodic("Working", work, 60).start(at_once=True)
inside.wait()
if not (child := os.fork()):
    signal.alarm(5)
    work()
    os._exit(0)
os._exit(abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
"""


@pytest.mark.parametrize("work", ["importing", "logging_a_line", "connecting", "holding_a_lock"])
def test_a_child_inherits_no_lock_of_a_background_thread(tmp_path, work):
    (tmp_path / "slow_module.py").write_text("import __main__\n__main__.linger(0.4)")
    done = subprocess.run([sys.executable, "-c", PROGRAM, work], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr

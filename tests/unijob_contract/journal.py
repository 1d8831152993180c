"""A file in which jobs record what they did, whichever process runs them."""

import json
import os
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import unijob
from unijob_contract.waiting import wait_for

if preload := os.environ.get("TEST_PRELOAD"):  # every process of a test imports the journal
    import_module(preload)


def _path():
    return Path(os.environ["TEST_JOURNAL"])


def write(mark, **more):
    run = unijob.current()
    known = {name: getattr(run, name) for name in ("id", "name", "queue", "priority", "attempt", "enqueued_at")}
    write_outside(mark, **known | more)


def write_outside(mark, **more):
    entry = {"mark": mark, "at": time.time(), "pid": os.getpid(), **more}
    with _path().open("ab", buffering=0) as file:
        file.write(json.dumps(entry, default=str).encode() + b"\n")


def read():
    lines = _path().read_bytes().split(b"\n")[:-1] if _path().exists() else []
    return [SimpleNamespace(**json.loads(line)) for line in lines]


def open_gate(name="gate"):
    _path().with_name(name).touch()


def pass_gate(name="gate"):
    wait_for(_path().with_name(name).exists, 140)


def marks():
    return [entry.mark for entry in read()]

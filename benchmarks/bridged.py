"""A host's own task, as `direct` declares it, bridged to a URL on the same broker and run by `unijob worker`."""

import runpy
import sys
from importlib import import_module

import unijob
import work

# For each host that has a bridge, how to find the object that it takes among the names in `direct`.
HOSTS = {
    "celery": lambda names: names["app"],
    "dramatiq": lambda names: names["send"].__self__.broker,
    "huey": lambda names: names["huey"],
}

if work.SPEC:  # without one, only `HOSTS` is wanted
    backend = work.SPEC["backend"]
    host = runpy.run_module("direct")  # a copy, since single sends are compared with the native ones in one process
    unijob.configure(f"{backend}+{work.SPEC['broker']}", queue_prefix=work.SPEC["name"])
    import_module(f"unijob_{backend}").bridge(HOSTS[backend](host))
    send = host["send"]

command = [sys.executable, "-m", "unijob", "worker", "-A", "bridged", *work.POOL]


def send_all(count):
    for n in range(count):
        send(n, 1)

"""The same through unijob, from a URL and with its default settings."""

import sys

import unijob
import work

unijob.configure(f"{work.SPEC['backend']}+{work.SPEC['broker']}", queue_prefix=work.SPEC["name"])

small = unijob.job(work.small)
send = small.enqueue
command = [sys.executable, "-m", "unijob", "worker", "-A", "ours"]


def send_all(count):
    unijob.enqueue_all(small.prepare(n, 1) for n in range(count))

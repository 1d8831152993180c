"""The same through unijob, from a URL and with its default settings."""

import sys

import unijob
import work

unijob.configure(
    f"{work.SPEC['backend']}+{work.SPEC['broker']}", queue_prefix=work.SPEC["name"], store=work.SPEC.get("store")
)

small = unijob.job(work.small, **work.options())
send = small.enqueue
command = [sys.executable, "-m", "unijob", "worker", "-A", "ours", *work.POOL]


@unijob.job
def last(values):
    work.small(0, len(values))


def send_chord(count):
    unijob.chain(unijob.group(small.prepare(1, 1) for _ in range(count)), last.prepare(unijob.PREVIOUS)).enqueue()


def send_all(count):
    unijob.enqueue_all(small.prepare(n, 1) for n in range(count))

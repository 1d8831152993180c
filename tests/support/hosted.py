"""A site on which unijob is attached to one of the matrix's hosts, and its stock worker runs the jobs."""

import importlib
import json
import signal
import sys

import kombu.pools

from support import raw
from unijob._config.settings import settings
from unijob.adapter import known_queues
from unijob_contract.deployment import QUEUES, Deployment
from unijob_huey.compat import GRACEFUL_AT_SIGTERM

# Each host with the settings that give it the most options, and idle workers that look often.
TUNED = {
    "celery+redis": {
        "conf": {"broker_transport_options": {"priority_steps": list(range(10)), "global_keyprefix": "x:"}}
    },
    "celery+amqp": {"conf": {"task_queue_max_priority": 9}},
    "celery+sqs": {"conf": {"broker_transport_options": {"wait_time_seconds": 1, "visibility_timeout": 60}}},
    "rq+redis": {"adapter": {"priorities": True}},
    "dramatiq+redis": {},
    "dramatiq+amqp": {"options": {"max_priority": 9}},
    "huey+redis": {"class": "PriorityRedisHuey", "flags": ["-k", "process", *GRACEFUL_AT_SIGTERM]},
    "huey+postgresql": {"class": "PostgresHuey", "flags": [*GRACEFUL_AT_SIGTERM]},
    "huey+sqlite": {"flags": ["-m", "0.1", *GRACEFUL_AT_SIGTERM]},
}


class Hosted(Deployment):
    lateness = 4  # the stock schedulers look once a second
    remote = True

    def __init__(self, backend, folder, server, tuning, monkeypatch, tls=False, app="unijob_contract.jobs"):
        self.backend = backend
        self.tuning = tuning
        self.fetches_ahead = backend in ("celery", "dramatiq")
        self.monkeypatch = monkeypatch
        self.used = set()
        broker = server.tls_url.partition("?")[0] if tls else server.url if server else "sqlite"
        super().__init__(broker.replace("/0", "/1") if broker.endswith("/0") else broker, folder, server, app)

    def configure(self, **options):
        self.options = {"queues": QUEUES, **options}
        spec = {"broker": self.url, "name": self.prefix, "folder": str(self.folder), "configure": self.options}
        spec["attach"] = [self.app] if self.app else []
        self.monkeypatch.setenv("UNIJOB_PROBE", json.dumps(spec | self.tuning))
        sys.modules.pop(self.module, None)
        self.host = importlib.import_module(self.module)
        self.adapter = settings().adapter

    @property
    def module(self):
        return f"hosts.{self.backend}_host"

    def environment(self, **more):
        return super().environment(**{"UNIJOB_URL": "", "UNIJOB_APP": self.module, **more})

    def start(self, *queues, **more):
        queues = list(queues) or [queue for queue in known_queues() if self.adapter.capabilities(queue).queue]
        self.used.update(queues)
        command = self.host.command(queues)
        quick = ["--without-mingle", "--without-gossip"] if self.backend == "celery" else []
        worker = self.launch([*command, *quick], **more)
        if self.backend == "huey" and not GRACEFUL_AT_SIGTERM:
            worker.stop_signal = signal.SIGINT
        return worker

    def close(self):
        super().close()
        kombu.pools.reset()  # its connections remember the queues that they have declared
        if self.url.startswith("redis"):
            with self.server.client() as client:
                client.select(1)
                client.flushdb()
        elif self.url.startswith("amqp"):
            namespace = f"unijob-attached.{'celery.celery' if self.backend == 'celery' else 'dramatiq'}"
            with raw.channel(self) as channel:
                for name in raw.take_all(channel, f"{namespace}:directory"):  # the rungs, and the failed queues
                    channel.queue_delete(name.decode())
                for queue in {*self.used, *known_queues(), "celery", "other"}:
                    for name in (queue, f"{queue}.DQ", f"{queue}.XQ", f"{namespace}:{queue}:failed"):
                        channel.queue_delete(name)

"""Applications on each backend with its stock settings, and the stock command that runs each.

A host reads its settings from the environment: `broker` (a URL), `name` (a namespace), and any tuning. It has tasks
of its own that perform the probes' actions. With `attach`, it also attaches unijob and loads the modules named there.

To add a queue, give it a line in set_ups.py and a file NAME_host.py here. That has `send(order)`, `command(queues)`,
`remains()`, `timer()` and `default_limit()`, as `unijob._matrix.subject` describes them, and `cancel(sent)`,
`send_rated(order)` and `send_flow()` if the queue has such calls. arq_host.py is an example.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import unijob
from unijob._matrix import actions

BIN = Path(sys.executable).parent


def settings():
    return json.loads(os.environ["UNIJOB_PROBE"])


def attach(make_adapter):
    if "attach" in settings():
        unijob.configure(make_adapter(), **settings().get("configure", {"queues": ["*"], "store": actions.store()}))
        for module in settings()["attach"]:
            import_module(module)


def load_features(host):
    """Only the matrix's probes need them, and the tests start hundreds of hosts."""
    if "probe" in settings():
        import_module(host.replace("_host", "_features"))


def queue_name(queue):
    """On RabbitMQ and SQS, trials that run at the same time share a server, so each has queue names of its own."""
    return f"{settings()['name']}-{queue}" if settings().get("own_queues") else queue

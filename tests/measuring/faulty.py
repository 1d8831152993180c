"""Adapters that declare every option and break one, as subjects for the probes."""

import unijob
from unijob._config.adapters import open_url
from unijob._matrix import actions
from unijob._matrix.subject import ThroughUnijob

FAULTS = {
    "none": lambda envelope: [envelope],
    "ignores priority": lambda envelope: [envelope.replace(priority=5)],
    "fires early": lambda envelope: [envelope.replace(run_at=None)],
    "skips timeouts": lambda envelope: [envelope.replace(timeout=None)],
    "drops retries": lambda envelope: [envelope] if envelope.attempt == 1 else [],
    "drops jobs": lambda envelope: [],
}


class Faulty(ThroughUnijob):
    def __init__(self):
        super().__init__()
        adapter, fault = open_url("thread://?threads=1", None), FAULTS[actions.spec()["fault"]]
        send = adapter.send
        adapter.send = adapter.resend = lambda envelopes, **how: send(
            [sent for envelope in envelopes for sent in fault(envelope)]
        )
        unijob.configure(adapter, queues=["*"])

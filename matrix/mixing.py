"""The chaos run's jobs that have several features at once, and the promises that they have to keep."""

import time
from collections import defaultdict
from contextvars import ContextVar
from itertools import pairwise

import unijob
from unijob._matrix import actions

PREFIX = "mixed "
TENANTS = ("acme", "globex")
HEARD_WITHIN = 2
"""The seconds in which a cancel or a pause takes hold."""

_CANCELLED_DUE_IN = 5
_SUSPENDED = 10  # a longer run was on a suspended worker, whose slot may rightly go to another job

tenant = ContextVar("tenant")
unijob.carry(tenant, distinct=True)


def _write(what, label):
    actions.write(f"{PREFIX}{what} {label} {tenant.get(None)}")


@unijob.job(
    limit=unijob.Limit(to=1, key=lambda label, account: account),
    rate=unijob.Rate(10),
    retry=unijob.Retry(attempts=3, wait=0.2),
    timeout=120,
    expires=3600,
    keep_result=3600,
)
def metered(label, account):
    _write("entered", f"{label}/{account}")
    time.sleep(0.05)
    _write("left", f"{label}/{account}")
    if account == 0 and unijob.current().attempt == 1:
        raise OSError("the first attempt fails on purpose")
    _write("done", label)


@unijob.job(debounce=unijob.Debounce(1, key=lambda label, series: series), limit=unijob.Limit(to=2))
def debounced(label, series):
    _write("done", label)


class Mixer:
    """Sends these jobs during the storm, and judges the journal after it."""

    def __init__(self, persist):
        self._persist = persist
        self._owed = {}
        """By label, the tenant of each call that has to run."""
        self._cancelled = set()
        self._pauses = []

    def send(self, step):
        """For each tenant: a metered job, a flow of three more, and two debounced calls of one series."""
        for name in TENANTS:
            token = tenant.set(name)
            alone, first, second, last, early, late = (f"{name}-{step}-{number}" for number in range(6))
            flow = unijob.chain(
                unijob.group(metered.prepare(first, 0), metered.prepare(second, 1)), metered.prepare(last, 1)
            )
            self._persist(metered.enqueue, alone, 0)
            self._persist(flow.enqueue)
            self._persist(debounced.enqueue, early, step)
            self._persist(debounced.enqueue, late, step)
            self._owed |= dict.fromkeys([alone, first, second, last, late], name)
            tenant.reset(token)

    def cancel_and_pause(self, watch):
        """Cancel a delayed job, and keep the queue paused for a while. `watch` lets time pass."""
        label = f"cancelled-{len(self._pauses)}"
        sent = self._persist(metered.using(wait=_CANCELLED_DUE_IN).enqueue, label, 2)
        self._persist(unijob.cancel, sent.id)
        if time.time() + HEARD_WITHIN < sent.run_at.timestamp():
            self._cancelled.add(label)
        self._persist(unijob.pause, "default")
        holds_from = time.time() + HEARD_WITHIN
        watch(HEARD_WITHIN)
        self.send(f"paused{len(self._pauses)}")
        watch(1)
        self._pauses.append((holds_from, time.time()))
        self._persist(unijob.resume, "default")

    @property
    def calls(self):
        return len(self._owed)

    def missing(self, journal):
        return sorted(self._owed.keys() - {label for _, what, label, _ in _read(journal) if what == "done"})

    def breaches(self, journal):
        found = [f"{label} never ran" for label in self.missing(journal)]
        entered, runs = {}, defaultdict(list)
        for entry, what, call, ran_as in _read(journal):
            label, _, account = call.partition("/")
            if self._owed.get(label, ran_as) != ran_as:
                found.append(f"{label} ran as {ran_as}")
            if what == "entered":
                entered[label, entry.pid, entry.thread] = entry.at
                if label in self._cancelled:
                    found.append(f"{label} ran")
                if any(began < entry.at < ended for began, ended in self._pauses):
                    found.append(f"{label} started on a paused queue")
            elif what == "left":
                began = entered[label, entry.pid, entry.thread]
                if entry.at - began < _SUSPENDED:
                    runs[account].append((began, entry.at, label))
        for of_one_account in runs.values():
            for (_, ended, first), (began, _, second) in pairwise(sorted(of_one_account)):
                if began < ended:
                    found.append(f"{first} and {second} ran at once under a limit of one")
        return found


def _read(journal):
    """Each entry of these jobs, with what happened, the call's label, and its tenant."""
    return [(entry, *entry.mark.split()[1:]) for entry in journal if entry.mark.startswith(PREFIX)]

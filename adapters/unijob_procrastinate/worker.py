"""Serving a `Worker` from Procrastinate's queue. Each slot has a thread, which takes one job at a time.

Procrastinate's own worker takes no part. It ends its heartbeat as soon as it is asked to stop or loses a connection,
so a job that still runs would start again elsewhere. It also cannot pause a queue, or give a job back uncounted.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from unijob.adapter import JobFailed, NotSettled, Reservation, Worker, log_failure
from unijob.errors import BrokerError
from unijob_procrastinate.database import Database
from unijob_procrastinate.holdings import HEARTBEAT_EVERY, Holdings, TakenJob
from unijob_procrastinate.lookout import LOOK_EVERY, Lookout
from unijob_procrastinate.mapping import Namespace

log = logging.getLogger("unijob")

# A retired process can leave only once its slots are back, so a thread does not wait with one for longer.
_WAIT_WITH_A_SLOT = 0.25
_PAUSE_AFTER_AN_ERROR = 1


def serve(database: Database, namespace: Namespace, worker: Worker) -> None:
    """Run jobs until the worker is stopping and the last of them is answered."""
    _Slots(database, namespace, worker).run()


class _Slots:
    def __init__(self, database: Database, namespace: Namespace, worker: Worker) -> None:
        self._worker = worker
        self._stored_names = {queue: namespace.stored_name(queue) for queue in worker.queues}
        self._queues = {name: queue for queue, name in self._stored_names.items()}
        self._holdings = Holdings(database, list(self._queues))
        self._lookout = Lookout(database)
        self._waiting = threading.Lock()  # one thread waits for a slot and a job, for all that are idle
        self._served_last = ""

    def run(self) -> None:
        stopping, all_answered = self._worker.stopping, threading.Event()
        _repeat("The heartbeat", self._holdings.keep, HEARTBEAT_EVERY, until=all_answered)
        _repeat("Looking for jobs", lambda: self._lookout.look(self._unpaused()), LOOK_EVERY, until=stopping)
        _repeat("Listening for jobs", lambda: self._lookout.listen(list(self._queues), stopping), 0, until=stopping)
        with ThreadPoolExecutor(self._worker.concurrency, "unijob: slot") as threads:
            slots = [threads.submit(self._serve_a_slot) for _ in range(self._worker.concurrency)]
        all_answered.set()
        try:
            self._holdings.leave()
        except BrokerError as error:  # other workers recover what is left
            log.warning("%s", error)
        for slot in slots:
            slot.result()

    def _serve_a_slot(self) -> None:
        taken: TakenJob | None
        try:
            while found := self._wait_for_a_slot_and_a_job():
                reservation, taken = found
                with reservation:
                    while taken:
                        taken = self._run_and_take_the_next(reservation, taken)
        finally:
            self._worker.stopping.set()  # a worker that had lost a thread would go on with fewer slots, unnoticed

    def _wait_for_a_slot_and_a_job(self) -> tuple[Reservation, TakenJob] | None:
        """It gives None once the worker is stopping."""
        may_be_ready = self._lookout.job_may_be_ready
        with self._waiting:
            while reservation := self._worker.reserve():
                if may_be_ready.wait(_WAIT_WITH_A_SLOT) and reservation.renew():
                    may_be_ready.clear()
                    if taken := self._fetch(self._in_turn()):
                        may_be_ready.set()  # there may be more, for the other idle threads
                        return reservation, taken
                reservation.release()
        return None

    def _run_and_take_the_next(self, reservation: Reservation, taken: TakenJob) -> TakenJob | None:
        if self._run(reservation, taken):
            return self._fetch(self._in_turn() if reservation.renew() else [], finished=taken)
        try:
            self._holdings.give_back(taken)
        except BrokerError as error:
            log.warning("%s", error)
        return None

    def _run(self, reservation: Reservation, taken: TakenJob) -> bool:
        """Returns whether the job's row may be deleted."""
        if self._worker.stopping.is_set():
            return False
        try:
            reservation.execute(taken.payload, self._queues[taken.stored_name], crashes=taken.crashes).result()
        except JobFailed as failed:
            log_failure(failed)
        except NotSettled as reason:
            log.warning("%s", reason)
            return False
        except Exception as error:
            log.warning("%s", error, exc_info=not isinstance(error, BrokerError))
            self._worker.stopping.wait(_PAUSE_AFTER_AN_ERROR)  # or the same job would fail again at once
            return False
        return True

    def _fetch(self, stored_names: list[str], finished: TakenJob | None = None) -> TakenJob | None:
        try:
            taken = self._holdings.fetch(stored_names, finished)
        except BrokerError as error:
            log.warning("%s", error)
            return None
        if taken:
            self._served_last = taken.stored_name
        return taken

    def _in_turn(self) -> list[str]:
        """The queue that was served last goes to the end, so that a full one starves no other."""
        names, last = self._unpaused(), self._served_last
        if last not in names:
            return names
        after = names.index(last) + 1
        return names[after:] + names[:after]

    def _unpaused(self) -> list[str]:
        return [self._stored_names[queue] for queue in self._worker.unpaused()]


def _repeat(what: str, function: Callable[[], None], seconds: float, until: threading.Event) -> None:
    """Call the function now and then every so many seconds, in a thread that logs an outage once."""

    def repeat() -> None:
        is_failing = False
        while not until.is_set():
            try:
                function()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    unexpected = not isinstance(error, BrokerError)
                    log.warning("%s failed, and is tried again. %s", what, error, exc_info=unexpected)
                is_failing = True
            until.wait(_PAUSE_AFTER_AN_ERROR if is_failing else seconds)

    threading.Thread(target=repeat, name=f"unijob: {what}", daemon=True).start()

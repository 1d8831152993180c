"""The one loop of `unijob worker`, for every URL of the engine.

    for each slot: wait until it is ready → take a message → middleware → run → store the outcome → ack

A backend gives only a function that reads its messages and, if it has monitors, something that reports to them.
"""

import logging
import threading
from collections.abc import Callable
from typing import Self

from unijob._timings import timings
from unijob.adapter import Answer, JobFailed, NotSettled, Reservation, log_failure
from unijob.errors import BrokerError
from unijob_engine.consumer import Consumer, Delivery

log = logging.getLogger("unijob")

# A retired process can leave only once its slots are back, so a thread does not wait with one for longer.
_WAIT_WITH_A_SLOT = 0.25
_QUEUE_WITH_A_SLOT = 0.01  # behind the thread that waits for a message

Read = Callable[[Delivery], str | None]
"""It gives the envelope in a backend's message, or None if nothing is left to run. It raises for a foreign message."""


class MonitorReporter:
    """What tells a backend's own monitors of this worker and its jobs. This one is for a backend that has none.

    `started` and `ended` are on every job's way, so they only take notes, and a thread of the reporter sends those.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def started(self, delivery: Delivery, payload: str) -> None:
        pass

    def ended(self, delivery: Delivery, answer: Answer) -> None:
        pass


def serve(consumer: Consumer, read: Read, reporter: MonitorReporter | None = None) -> None:
    """Run jobs until the worker is stopping and every delivery is answered."""
    reporter = reporter or MonitorReporter()
    with reporter, consumer:
        _Loop(consumer, read, reporter).run()


class _Loop:
    def __init__(self, consumer: Consumer, read: Read, reporter: MonitorReporter) -> None:
        self._consumer = consumer
        self._worker = consumer.worker
        self._read = read
        self._reporter = reporter
        self._waiting = threading.Lock()  # one thread waits for a slot and a message, for all that are idle
        self._errors: list[BaseException] = []

    def run(self) -> None:
        count = self._worker.concurrency
        threads = [threading.Thread(target=self._work_or_stop, name="unijob: slot", daemon=True) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self._errors:
            raise self._errors[0]

    def _work_or_stop(self) -> None:
        """A worker that had lost a thread would go on with fewer slots, and nobody would notice."""
        try:
            self._work()
        except BaseException as error:
            self._errors.append(error)
            self._worker.stopping.set()

    def _work(self) -> None:
        delivery: Delivery | None
        while taken := self._wait_for_a_slot_and_a_message():
            reservation, delivery = taken
            with reservation:
                while delivery:
                    if not self._settle(reservation, delivery):
                        self._consumer.nack(delivery)
                        break
                    has_a_slot = reservation.renew()
                    delivery = self._consumer.ack(delivery, fetch=has_a_slot)
                    if has_a_slot and not delivery:
                        delivery = self._wait_with_this_slot()

    def _wait_with_this_slot(self) -> Delivery | None:
        """While messages keep coming, this spares a thread giving its slot back and taking it again."""
        if self._worker.lacks_a_slot:  # the thread whose turn it is needs this one
            return None
        if not self._waiting.acquire(timeout=_QUEUE_WITH_A_SLOT):
            return None
        try:
            return self._consumer.take(_WAIT_WITH_A_SLOT)
        finally:
            self._waiting.release()

    def _wait_for_a_slot_and_a_message(self) -> tuple[Reservation, Delivery] | None:
        """It gives None once the worker is stopping."""
        with self._waiting:
            while reservation := self._worker.reserve():
                if delivery := self._consumer.take(_WAIT_WITH_A_SLOT):
                    return reservation, delivery
                reservation.release()
        return None

    def _settle(self, reservation: Reservation, delivery: Delivery) -> bool:
        """Do what a message calls for, and return whether it may be acknowledged."""
        if self._worker.stopping.is_set():
            return False
        try:
            payload = self._read_or_park(delivery)
            if payload is not None:
                self._execute(reservation, delivery, payload).result()
        except JobFailed as failed:
            log_failure(failed)
        except NotSettled as reason:
            log.warning("%s", reason)
            return False
        except Exception as error:
            log.warning("%s", error, exc_info=not isinstance(error, BrokerError))
            self._worker.stopping.wait(timings.reconnect)  # or the same message would fail again at once
            return False
        return True

    def _read_or_park(self, delivery: Delivery) -> str | None:
        try:
            return self._read(delivery)
        except BrokerError:
            raise
        except Exception as error:
            # The error's text is left out, since it may quote the message.
            reason = f"it is not a message that unijob sent ({type(error).__name__})"
        self._worker.park_unreadable(self._consumer.whole_message(delivery), delivery.queue, reason)
        return None

    def _execute(self, reservation: Reservation, delivery: Delivery, payload: str) -> Answer:
        answer = _BROKEN_OFF
        self._reporter.started(delivery, payload)
        try:
            answer = self._consumer.execute(reservation, delivery, payload)
        finally:
            self._reporter.ended(delivery, answer)
        return answer


_BROKEN_OFF = Answer(unsettled="An error in the worker broke the delivery off.")

"""A job process: it runs the jobs that its worker hands it. One slot is its main thread, and several are threads."""

import _thread
import contextlib
import fcntl
import gc
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import partial

import msgspec

from unijob._config import registry
from unijob._execute import interrupt, rules
from unijob._execute.deadline import is_green
from unijob._execute.perform import report_failure, run
from unijob._serialization.envelope import Envelope
from unijob._worker.app import set_up_logging
from unijob._worker.channel import Channel
from unijob._worker.messages import TIMED, TIMED_OUT, UNTIMED, Start, encode_outcome


def main(lifeline: int, stop_pipe: int, *sockets: int) -> None:
    for descriptor in (lifeline, stop_pipe, *sockets):
        os.set_inheritable(descriptor, False)
    _die_with_the_worker(lifeline)
    # The worker decides when to stop. A handler, unlike SIG_IGN, is not passed on to programs that a job starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.register_at_fork(after_in_child=_restore_signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])

    channels = list(map(Channel, sockets))
    start = msgspec.json.decode(channels[0].receive(), type=Start)
    sys.path[:] = start.path
    start.app.load()
    gc.freeze()  # so that no collection goes through all that the application has imported
    set_up_logging(start.verbose)

    def on_signal(number: int, frame: object) -> None:
        for each in interrupt.runs():
            if each.requested or start.cancel_file(each.envelope.id).exists():
                each.request()

    interrupt.listen(on_signal)
    slots = [_Slot(start, number, channel, stop_pipe) for number, channel in enumerate(channels)]
    if len(slots) == 1:
        slots[0].serve()
        return
    threads = [threading.Thread(target=slot.serve_or_exit, name="unijob", daemon=True) for slot in slots]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.5)  # a signal that another thread has caught is handled only once this one wakes


class _Slot:
    def __init__(self, start: Start, number: int, channel: Channel, stop_pipe: int) -> None:
        self._channel, self._socket, self._stop_pipe = channel, os.fstat(channel.descriptor), stop_pipe
        self._adapter, self._last_answer = start.app.adapter, start.last_answer(number)
        self._green = start.threads > 1 and is_green()

    def serve(self) -> None:
        adapter, on_timeout = self._adapter, partial(self._tell, TIMED_OUT)
        self._channel.send(b"ready")
        while payload := self._next():
            envelope = Envelope.loads(payload)
            if job := registry.find(envelope.job):
                outcome = run(job, envelope, adapter, self._stopping, self._watchdog, on_timeout)
            else:
                outcome = rules.when_unknown(envelope, adapter)
            report_failure(outcome, adapter)
            with contextlib.suppress(OSError, ValueError):  # a closed log pipe is no fault of the job
                sys.stdout.flush()
            if not self._tell(answer := encode_outcome(outcome)):
                with open(os.open(self._last_answer, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(answer)
                os._exit(0)

    def serve_or_exit(self) -> None:
        """The worker would wait for ever for a thread that has ended."""
        try:
            self.serve()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _next(self) -> bytes:
        if self._green:  # the threads are greenlets, and a plain read would hold them all up
            select.select([self._channel.descriptor], [], [])
        return self._channel.receive()

    def _stopping(self) -> bool:
        notice = select.poll()  # a new one each time, since any thread may ask
        notice.register(self._stop_pipe, select.POLLIN)
        return any(events & select.POLLIN for _, events in notice.poll(0))

    def _tell(self, message: bytes) -> bool:
        """A job may have closed the socket, and opened a file under its number."""
        try:
            if os.path.samestat(self._socket, os.fstat(self._channel.descriptor)):
                self._channel.send(message)
                return True
        except OSError:
            pass
        return False

    @contextlib.contextmanager
    def _watchdog(self, seconds: float) -> Iterator[None]:
        self._tell(b"%b%f" % (TIMED, seconds))
        try:
            yield
        finally:
            self._tell(UNTIMED)


def _restore_signals() -> None:
    """A job that forks, as `multiprocessing` does, has to be able to terminate its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _die_with_the_worker(lifeline: int) -> None:
    """End this process and all it started when the worker's end of the pipe closes, as it does on kill -9."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    _thread.start_new_thread(watch, ())  # gevent patches wrongly once `threading` knows of a second thread
    if sys.platform == "linux":
        # That thread cannot run while C code holds the GIL, so the kernel is asked to do the same.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

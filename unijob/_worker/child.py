"""A job process: it runs the jobs that its worker hands it, one at a time, on its main thread."""

import _thread
import contextlib
import fcntl
import gc
import os
import select
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from unijob._config import registry
from unijob._execute import interrupt, rules
from unijob._execute.perform import report_failure, run
from unijob._serialization.envelope import Envelope
from unijob._worker.app import set_up_logging
from unijob._worker.channel import Channel
from unijob._worker.messages import CANCEL, TIMED, UNTIMED, Start, encode_outcome


def main(worker: int, lifeline: int, stop_pipe: int) -> None:
    for descriptor in (worker, lifeline, stop_pipe):
        os.set_inheritable(descriptor, False)
    _die_with_the_worker(lifeline)
    # The worker decides when to stop. A handler, unlike SIG_IGN, is not passed on to programs that a job starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.register_at_fork(after_in_child=_restore_signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])

    channel, socket = Channel(worker), os.fstat(worker)
    start = msgspec.json.decode(channel.receive(), type=Start)
    sys.path[:] = start.path
    start.app.load()
    gc.freeze()  # so that no collection goes through all that the application has imported
    set_up_logging(start.verbose)
    adapter = start.app.adapter
    channel.send(b"ready")

    def stopping() -> bool:
        notice = select.poll()  # a new one each time, since any thread may ask
        notice.register(stop_pipe, select.POLLIN)
        return any(events & select.POLLIN for _, events in notice.poll(0))

    def tell(message: bytes) -> bool:
        """A job may have closed the socket, and opened a file under its number."""
        with contextlib.suppress(OSError):
            if os.path.samestat(socket, os.fstat(worker)):
                channel.send(message)
                return True
        return False

    @contextlib.contextmanager
    def watchdog(seconds: float) -> Iterator[None]:
        tell(TIMED)
        try:
            yield
        finally:
            tell(UNTIMED)

    def on_signal(number: int, frame: object) -> None:
        with contextlib.suppress(OSError):
            cancelled = Path(start.last_answer + CANCEL).read_text()
            for each in interrupt.runs():
                if each.envelope.id == cancelled:
                    each.request()
        interrupt.on_signal()

    interrupt.listen(on_signal)
    while payload := channel.receive():
        envelope = Envelope.loads(payload)
        job = registry.find(envelope.job)
        outcome = run(job, envelope, adapter, stopping, watchdog) if job else rules.when_unknown(envelope, adapter)
        report_failure(outcome, adapter)
        with contextlib.suppress(OSError, ValueError):  # a closed log pipe is no fault of the job
            sys.stdout.flush()
        if not tell(answer := encode_outcome(outcome)):
            with open(os.open(start.last_answer, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(answer)
            os._exit(0)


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

"""A job process: it runs the jobs that its worker hands it, one at a time, on its main thread."""

import contextlib
import fcntl
import gc
import os
import select
import signal
import sys
import threading

import msgspec

from unijob._config import registry
from unijob._run import rules
from unijob._run.perform import report_failure, run
from unijob._wire.envelope import Envelope
from unijob._worker import channel
from unijob._worker.app import set_up_logging
from unijob._worker.messages import Start, encode_outcome


def main(worker: int, lifeline: int, stop_pipe: int) -> None:
    for descriptor in (worker, lifeline, stop_pipe):
        os.set_inheritable(descriptor, False)
    _die_with_the_worker(lifeline)
    # The worker decides when to stop. A handler, unlike SIG_IGN, is not passed on to programs that a job starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.register_at_fork(after_in_child=_restore_signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])

    pid = os.getpid()
    start = msgspec.json.decode(channel.receive(worker), type=Start)
    sys.path[:] = start.path
    start.app.load()
    gc.freeze()  # so that no collection goes through all that the application has imported
    set_up_logging(start.verbose)
    adapter = start.app.adapter
    channel.send(worker, b"ready")

    def stopping() -> bool:
        notice = select.poll()  # a new one each time, since any thread may ask
        notice.register(stop_pipe, select.POLLIN)
        return bool(notice.poll(0))

    while payload := channel.receive(worker):
        envelope = Envelope.loads(payload)
        job = registry.find(envelope.job)
        outcome = run(job, envelope, adapter, stopping) if job else rules.when_unknown(envelope, adapter)
        report_failure(outcome, adapter)
        with contextlib.suppress(OSError, ValueError):  # a closed log pipe is no fault of the job
            sys.stdout.flush()
        if os.getpid() != pid:  # the job forked, and its child came back here too
            os._exit(0)
        channel.send(worker, encode_outcome(outcome))


def _restore_signals() -> None:
    """A job that forks, as `multiprocessing` does, has to be able to terminate its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _die_with_the_worker(lifeline: int) -> None:
    """End this process and all it started when the worker's end of the pipe closes, as it does on kill -9."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="unijob-lifeline", daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run while C code holds the GIL, so the kernel is asked to do the same.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

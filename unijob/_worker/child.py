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
from collections.abc import Callable, Iterator
from functools import partial
from typing import NoReturn

import msgspec

from unijob._config import registry
from unijob._execute import interrupt, job_process, rules
from unijob._execute.deadline import is_green
from unijob._execute.perform import report_failure, run
from unijob._hooks.flushing import flush_telemetry
from unijob._serialization.envelope import Envelope
from unijob._worker.app import set_up_logging
from unijob._worker.channel import Channel
from unijob._worker.control import FLUSH, LOADED, PING_LOOP
from unijob._worker.messages import TIMED, TIMED_OUT, UNTIMED, Start, encode_outcome


def main(lifeline: int, stop_pipe: int, control_socket: int, *slot_sockets: int) -> None:
    for descriptor in (lifeline, stop_pipe, control_socket, *slot_sockets):
        os.set_inheritable(descriptor, False)
    _die_with_the_worker(lifeline)
    # The worker decides when to stop. A handler, unlike SIG_IGN, is not passed on to programs that a job starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    os.register_at_fork(after_in_child=_restore_signals)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])

    start = msgspec.json.decode(Channel(control_socket).receive(), type=Start)
    sys.path[:] = start.path
    if start.metrics_folder:
        from unijob._worker.application_metrics import count_in

        count_in(start.metrics_folder)
    start.app.load()
    gc.freeze()  # so that no collection goes through all that the application has imported
    set_up_logging(start.verbose)
    job_process.enter(threaded=len(slot_sockets) > 1)

    def on_signal(number: int, frame: object) -> None:
        for each in interrupt.runs():
            if each.requested or start.cancel_file(each.envelope.id).exists():
                each.request()

    interrupt.listen(on_signal)
    control = _WorkerSocket(control_socket)
    runners = [_JobRunner(start, number, socket, stop_pipe) for number, socket in enumerate(slot_sockets)]
    _start_thread(_answer_questions, control)
    if len(runners) == 1:
        control.tell(LOADED)
        runners[0].serve()
        return
    threads = [_start_thread(runner.serve_or_exit) for runner in runners]
    control.tell(LOADED)
    for thread in threads:
        while thread.is_alive():
            thread.join(0.5)  # a signal that another thread has caught is handled only once this one wakes


def _start_thread(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="unijob", daemon=True)
    thread.start()
    return thread


class _WorkerSocket:
    """This process's end of one socket. Make it once the application has loaded, and with that any gevent patch."""

    def __init__(self, descriptor: int) -> None:
        self._channel = Channel(descriptor)
        self._socket = os.fstat(descriptor)
        self._green = is_green()

    def receive(self) -> bytes:
        if self._green and not self._channel.unread:  # a plain read would hold up every greenlet
            select.select([self._channel.descriptor], [], [])
        return self._channel.receive()

    def is_open(self) -> bool:
        """A job may have closed the socket, and opened a file under its number."""
        try:
            return os.path.samestat(self._socket, os.fstat(self._channel.descriptor))
        except OSError:
            return False

    def tell(self, message: bytes) -> bool:
        """Returns whether the message was sent."""
        if not self.is_open():
            return False
        try:
            self._channel.send(message)
        except OSError:
            return False
        return True


def _answer_questions(control: _WorkerSocket) -> None:
    """Each question gets a thread, since the answer to one may take for ever."""
    with contextlib.suppress(EOFError, OSError):
        while control.is_open():
            _start_thread(_answer, control, control.receive())


def _answer(control: _WorkerSocket, question: bytes) -> None:
    if question == FLUSH:
        flush_telemetry()
    elif question == PING_LOOP:
        from unijob._execute import loops  # asyncio is slow to import

        loops.complete(_do_nothing())
    control.tell(question)


async def _do_nothing() -> None:
    pass


class _JobRunner:
    """It runs the jobs of one slot, one after the other."""

    def __init__(self, start: Start, number: int, socket: int, stop_pipe: int) -> None:
        self._worker = _WorkerSocket(socket)
        self._stop_pipe = stop_pipe
        self._adapter = start.app.adapter
        self._last_answer = start.last_answer(number)

    def serve(self) -> None:
        """Run jobs until the worker sends an empty message."""
        adapter = self._adapter
        on_timeout = partial(self._worker.tell, TIMED_OUT)
        while payload := self._worker.receive():
            envelope = Envelope.loads(payload)
            if job := registry.job_of(envelope):
                outcome = run(job, envelope, adapter, self._stopping, self._watchdog, on_timeout)
            else:
                outcome = rules.when_unknown(envelope, adapter)
            report_failure(outcome, adapter)
            try:  # noqa: SIM105 (`suppress` is slower, and this runs for every job)
                sys.stdout.flush()
            except (OSError, ValueError):  # a closed log pipe is no fault of the job
                pass
            answer = encode_outcome(outcome)
            if not self._worker.tell(answer):
                self._exit_with(answer)

    def serve_or_exit(self) -> None:
        """The worker would wait for ever for a thread that has ended."""
        try:
            self.serve()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def _exit_with(self, answer: bytes) -> NoReturn:
        """The job has closed the socket, so its outcome goes into a file, which the worker reads after the exit."""
        with open(os.open(self._last_answer, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(answer)
        os._exit(0)

    def _stopping(self) -> bool:
        notice = select.poll()  # a new one each time, since any thread may ask
        notice.register(self._stop_pipe, select.POLLIN)
        return any(events & select.POLLIN for _, events in notice.poll(0))

    @contextlib.contextmanager
    def _watchdog(self, seconds: float) -> Iterator[None]:
        self._worker.tell(b"%b%f" % (TIMED, seconds))
        try:
            yield
        finally:
            self._worker.tell(UNTIMED)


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

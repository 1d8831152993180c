"""Procrastinate's worker, with one task that hands every message to unijob."""

import asyncio
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException

from unijob.adapter import NotSettled, Worker

log = logging.getLogger(__name__)

_STALLED_AFTER = 10


async def serve(conninfo: str, namespace: str, worker: Worker) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(worker.concurrency + 2))
    logging.getLogger("procrastinate").setLevel(worker.log_level)
    for name in ("procrastinate.worker", "procrastinate.worker.worker"):
        logging.getLogger(name).addFilter(_hide_the_envelope)
    while not worker.stopping.is_set():
        try:
            await _work(conninfo, namespace, worker)
        except (ConnectorException, psycopg.Error) as error:
            log.warning("Lost PostgreSQL (%s); connecting again.", type(error).__name__)
            await asyncio.sleep(1)


async def _work(conninfo: str, namespace: str, worker: Worker) -> None:
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=conninfo, min_size=1, max_size=4))
    queues = [namespace + queue for queue in worker.queues]

    # Procrastinate's retry is how a message is given back. After JobFailed, it logs a failure and deletes the job.
    @app.task(name="unijob.run", pass_context=True, retry=procrastinate.RetryStrategy(retry_exceptions=[NotSettled]))
    def run(context: Any, job: str, id: str, envelope: str) -> None:
        worker.deliver(envelope, context.job.queue.removeprefix(namespace))

    async with app.open_async():
        working = asyncio.create_task(
            app.run_worker_async(
                queues=queues,
                concurrency=worker.concurrency,
                delete_jobs="always",
                fetch_job_polling_interval=0.25,
                update_heartbeat_interval=2,
                install_signal_handlers=False,
            )
        )
        try:
            while not (working.done() or worker.stopping.is_set()):
                for job in await app.job_manager.get_stalled_jobs(seconds_since_heartbeat=_STALLED_AFTER):
                    if job.queue in queues:  # a killed worker's
                        await app.job_manager.retry_job(job)
                await asyncio.to_thread(worker.stopping.wait, 1)
        finally:
            working.cancel()  # it lets running jobs finish
            await asyncio.gather(working, return_exceptions=True)


def _hide_the_envelope(record: logging.LogRecord) -> bool:
    """Procrastinate logs a task's arguments."""
    record.msg = re.sub(r"""(, )?envelope='(\\.|[^'\\])*'""", "", str(record.msg))
    vars(record).pop("job", None)
    return True

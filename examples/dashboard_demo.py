"""Shows the dashboard on a SQLite file in a temporary folder, with a worker, and with jobs in every state.

Its arguments go to `unijob dashboard`. Ctrl-C ends it.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import unijob


@unijob.job(name="shop.send_receipt", queue="mail", keep_result=3600, retry=unijob.Retry(attempts=2, wait=0))
def send_receipt(order: int) -> None:
    if order % 9 == 0:
        raise ConnectionError(f"the mail server refused order {order}")


@unijob.job(name="shop.charge")
def charge(order: int) -> None:
    unijob.step("reserve the stock", lambda step: order)
    unijob.step("charge the card", lambda step: {}["card"])


@unijob.job(name="shop.export", queue="reports", keep_result=3600, limit=unijob.Limit(1))
def export(rows: int) -> None:
    for row in range(rows):
        unijob.current().report(row, rows, "writing rows")
        time.sleep(1)


@unijob.job(name="shop.make_thumbnail", queue="images")
def make_thumbnail(photo: int) -> None:
    time.sleep(0.2)


unijob.schedule("receipts", send_receipt.prepare(1), every=5)
unijob.schedule("nightly export", export.prepare(60), cron="30 2 * * *", timezone="Europe/Berlin")


def main() -> None:
    unijob.pause("images")
    unijob.enqueue_all(make_thumbnail.prepare(photo) for photo in range(120))
    unijob.enqueue_all(send_receipt.prepare(order) for order in range(1, 61))
    unijob.enqueue_all(send_receipt.using(wait=600 * n).prepare(n) for n in range(1, 5))
    unijob.enqueue_all(export.prepare(900) for _ in range(3))
    unijob.chain(unijob.group([send_receipt.prepare(2), charge.prepare(2)]), make_thumbnail.prepare(2)).enqueue()
    command = [sys.executable, "-m", "unijob"]
    started = [
        subprocess.Popen([*command, "worker", "-t", "8", "--grace", "0"], stderr=subprocess.DEVNULL),
        subprocess.Popen([*command, "dashboard", *sys.argv[1:]]),
    ]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        started[1].wait()
    for process in started:
        process.terminate()
        process.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["UNIJOB_URL"], os.environ["UNIJOB_APP"] = "huey+sqlite:///jobs.db", "dashboard_demo"
        os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
        os.chdir(folder)
        main()

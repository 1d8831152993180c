"""Asking each backend's usual monitor, and unijob's dashboard, whether it sees a probe's jobs."""

import os
import re
import subprocess
from contextlib import suppress
from importlib import import_module

import httpx

import unijob.dashboard
from hosts import BIN, settings
from support.servers import free_port


def shown(bench, *, through_unijob):
    ours = _dashboard(bench) if through_unijob else {}  # first, while no worker takes its job
    usual = {"celery": _flower, "rq": _rq_info, "dramatiq": _prometheus, "huey": _stats}.get(settings()["host"])
    return (usual(bench) if usual else {}) | ours


def _get(port, path):
    with suppress(httpx.HTTPError):
        return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, timeout=10).text
    return ""


def _keeps_running_jobs_until(bench, condition):
    for number in range(10):
        bench.flush(f"{settings()['name']} {number}")
        if bench.wait(condition, 3):
            return True
    return False


def _flower(bench):
    port, broker = free_port(), settings()["broker"]
    os.environ["FLOWER_UNAUTHENTICATED_API"] = "true"
    bench.start_idle()
    bench.launch([BIN / "celery", "-b", broker, "flower", "--address=127.0.0.1", f"--port={port}"])
    bench.wait(lambda: _get(port, "/healthcheck"), bench.patience)
    return {"Flower": _keeps_running_jobs_until(bench, lambda: settings()["name"] in _get(port, "/api/tasks"))}


def _rq_info(bench):
    bench.send("note", "waits")
    printed = subprocess.check_output([BIN / "rq", "info", "--raw", "--url", settings()["broker"]], text=True)
    return {"`rq info`": bool(re.search(r"^queue \S*default\S* [1-9]", printed, re.MULTILINE))}


def _prometheus(bench):
    port = free_port()
    os.environ.update(
        dramatiq_prom_host="127.0.0.1", dramatiq_prom_port=str(port), dramatiq_prom_db=f"{bench.folder}/prom"
    )
    bench.start_idle()
    return {
        "Dramatiq's metrics": _keeps_running_jobs_until(bench, lambda: "dramatiq_messages_total{" in _get(port, "/"))
    }


def _stats(bench):
    from huey.contrib.stats import HueyEvent

    import_module("hosts.huey_features")  # which turns them on
    bench.start_idle()
    return {
        "Huey's statistics": _keeps_running_jobs_until(
            bench, HueyEvent.select().where(HueyEvent.signal == "complete").exists
        )
    }


def _dashboard(bench):
    bench.send("note", "waits")
    metrics = unijob.dashboard.wsgi(authorize=lambda environ: "read").test_client().get("/metrics").text
    return {"unijob": bool(re.search(r'state="ready"} [1-9]', metrics))}

"""The options by which each worker runs 1 job at a time, or 16. The benchmark tries them all, and keeps the fastest."""

SIMPLE = "--worker-class rq.worker.SimpleWorker"

POOLS = {
    "drain": {
        "unijob": ["-c 1"],
        "celery": ["-P solo", "-P prefork -c 1"],
        "rq": [f"worker {SIMPLE}"],
        "dramatiq": ["--processes 1 --threads 1"],
        "huey": ["-k thread -w 1", "-k process -w 1"],
        "procrastinate": ["-c 1", "-c 1 --delete-jobs always"],
    },
    "drain_16": {
        "unijob": ["-t 16", "-c 2 -t 8"],
        "celery": ["-P threads -c 16", "-P prefork -c 16"],
        "rq": [f"worker-pool -n 16 {SIMPLE}"],
        "dramatiq": ["--processes 1 --threads 16", "--processes 2 --threads 8"],
        "huey": ["-k thread -w 16", "-k process -w 16"],
        "procrastinate": ["-c 16", "-c 16 --delete-jobs always"],
    },
}

"""Testing code that enqueues, without a broker. pytest has this as the `job_queue` fixture."""

from unijob.testing.queue import JobQueue

__all__ = ["JobQueue"]

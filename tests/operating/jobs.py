import unijob
from features.jobs import *  # noqa: F403


@unijob.job(keep_result=600, retry=unijob.Retry(attempts=30, wait=0))
def succeeds_at(attempt):
    if unijob.current().attempt < attempt:
        raise ValueError(f"not at attempt {unijob.current().attempt}")
    return "the answer"

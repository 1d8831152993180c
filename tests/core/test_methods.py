import pytest

import unijob
from unijob_contract import journal

pytestmark = pytest.mark.usefixtures("own_hooks")


class Command:
    def __init__(self, target=None):
        self.target = target

    @classmethod
    def handle(cls):
        journal.write(cls.__name__)

    def sync(self):
        journal.write(self.target)


class Sync(Command):
    pass


class Housekeeping(Command):
    pass


def test_an_inherited_classmethod_is_a_job_of_each_class(job_queue):
    jobs = [unijob.job(each.handle) for each in (Command, Sync, Housekeeping)]
    unijob.enqueue_all(job.prepare() for job in jobs)
    job_queue.drain()

    assert journal.marks() == ["Command", "Sync", "Housekeeping"]
    assert jobs[1].name == f"{__name__}.Sync.handle"


@pytest.mark.parametrize("targets", [("eu", "us"), (object(), object())])
def test_one_objects_method_is_not_run_for_anothers(job_queue, targets):
    first, _ = [unijob.job(Command(target).sync) for target in targets]
    with pytest.raises(unijob.ConfigurationError, match="give each its own name="):
        first.enqueue()

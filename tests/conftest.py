import os
from contextlib import ExitStack

import pytest
import trustme
from hypothesis import settings

from support import raw
from support.hosted import TUNED, Hosted
from support.released import released  # noqa: F401
from support.sampling import sample
from support.servers import SQS, PgBouncer, PostgreSQL, RabbitMQ, Redis
from support.tidy import no_thread_job_outlives_its_test, own_hooks, seen  # noqa: F401
from unijob._timings import timings
from unijob_contract.deployment import Deployment
from unijob_contract.fixtures import clean_slate  # noqa: F401

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=300)
settings.load_profile("seeded")

ON_REDIS = ["huey+redis", "rq+redis", "celery+redis", "dramatiq+redis"]
ON_RABBITMQ = ["celery+amqp", "dramatiq+amqp"]
SET_UPS = ["huey+sqlite", *ON_REDIS, *ON_RABBITMQ]
ONE_FOR_EACH_BROKER = ["huey+sqlite", "rq+redis", "celery+amqp"]
SERVERS = {"redis": Redis, "amqp": RabbitMQ, "postgresql": PostgreSQL, "sqs": SQS}
ATTACHED = [f"attached-{name}" for name in SET_UPS]
ON_THE_PATH = ["tests", "matrix", "tests/support/startup"]
MONITORING = "test_monitoring.py"
OLDEST_FROM_A_URL = {
    "test_a_job_runs_once_and_knows_its_run",
    "test_a_delay_is_never_early_and_at_most_2_s_late_in_any_zones",
    "test_with_no_rule_left_a_job_is_parked_with_its_traceback",
    "test_finished_jobs_leave_nothing_behind",
}
MISSING = [server.package for server in (*SERVERS.values(), PgBouncer) if not server.program]
HOW_TO_GET = f"install {' and '.join(MISSING)} (Debian and Ubuntu: apt-get install {' '.join(MISSING)})"


def pytest_addoption(parser):
    parser.addoption("--every-set-up", action="store_true", help="Leave out no set-up; see support/sampling.py.")
    parser.addoption("--oldest", action="store_true", help="Run what the oldest supported versions are tested with.")


def pytest_ignore_collect(collection_path, config):
    if config.option.oldest and collection_path.name == "operating":  # its conftest.py needs the dashboard's extra
        return True
    if config.option.oldest and collection_path.name.startswith("test_"):
        wanted = (
            collection_path.parent.name in ("attached", "bridge", "unijob_contract")
            or collection_path.name == MONITORING
        )
        return None if wanted else True
    return None


@pytest.hookimpl(tryfirst=True)  # before -k, so that a test's set-ups don't depend on the selection
def pytest_collection_modifyitems(config, items):
    if config.option.oldest:
        items[:] = [item for item in items if runs_on_the_oldest(item)]
    if not config.option.every_set_up:
        items[:] = sample(items)


def runs_on_the_oldest(item):
    """All that is attached or bridged, what monitors see, and the main ways of a job on each kind of URL."""
    if item.get_closest_marker("newest"):
        return False
    if item.path.parent.name == "bridge":
        return True
    return "attached" in item.nodeid or item.path.name == MONITORING or item.originalname in OLDEST_FROM_A_URL


def pytest_configure(config):
    # For the processes that the tests start.
    os.environ["PYTHONPATH"] = os.pathsep.join(str(config.rootpath / folder) for folder in ON_THE_PATH)
    if MISSING and os.environ.get("CI"):
        raise pytest.UsageError(f"CI has to test every backend: {HOW_TO_GET}.")


def pytest_terminal_summary(terminalreporter):
    names = [*SET_UPS, "procrastinate+postgresql"]
    left_out = [name for name in names if "sqlite" not in name and not SERVERS[name.partition("+")[2]].program]
    if left_out:
        terminalreporter.write_line(f"NOT TESTED: {', '.join(left_out)}. To test them, {HOW_TO_GET}.", yellow=True)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Gives the private server for a broker's scheme, started at its first use."""
    folder = tmp_path_factory.mktemp("servers")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    started = {}

    def get(broker):
        if not SERVERS[broker].program:
            pytest.skip(f"needs {SERVERS[broker].package}")
        if broker not in started:
            started[broker] = stack.enter_context(SERVERS[broker](folder / broker, certificates=folder))
        return started[broker]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def make_site(server, tmp_path, monkeypatch):
    sites = []

    def make(name, tls=False, **options):
        backend, _, broker = name.removeprefix("attached-").partition("+")
        running = server(broker) if broker in SERVERS else None
        if name.startswith("attached-"):
            tuning = options.pop("tuning", TUNED[f"{backend}+{broker}"])
            sites.append(Hosted(backend, tmp_path, running, tuning, monkeypatch, tls, **options))
            return sites[-1]
        if running:
            url = f"{backend}+{running.tls_url if tls else running.url}"
        else:
            url = f"{name}:///{tmp_path / 'jobs.db'}" if broker else f"{name}://"
        sites.append(Deployment(url, tmp_path, running, **options))
        sites[-1].counts_all = broker != "amqp"
        return sites[-1]

    yield make
    for each in sites:
        each.close()
        if each.url.partition(":")[0].endswith("+amqp"):
            raw.delete_rungs(each)


@pytest.fixture(params=[*SET_UPS, *ATTACHED, "inline", "thread"])
def site(request, make_site):
    """Every adapter."""
    return make_site(request.param)


@pytest.fixture(params=[*SET_UPS, *ATTACHED, "thread"])
def waiting(request, make_site):
    """Every adapter on which jobs wait."""
    return make_site(request.param)


@pytest.fixture(params=SET_UPS)
def remote(request, make_site):
    """Every adapter whose jobs run by `unijob worker`."""
    return make_site(request.param)


@pytest.fixture(params=[*ON_REDIS, *ON_RABBITMQ])
def networked(request, make_site):
    """Every adapter with a server."""
    return make_site(request.param)


@pytest.fixture
def hasty(monkeypatch):
    """Scales the timings here, and in the processes that a site starts from now on."""
    monkeypatch.setenv("TEST_PRELOAD", "support.hasty")
    timings.scale(0.25)
    yield
    timings.scale(4)

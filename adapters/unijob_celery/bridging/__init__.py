"""Running a Celery application's own tasks on any backend."""

from celery import Celery

from unijob.adapter import Bridging, require_version
from unijob.errors import ConfigurationError
from unijob_celery.bridging import control, publishing
from unijob_celery.bridging.mapping import CeleryBridge


def bridge(app: Celery) -> None:
    """Send this app's tasks to unijob's backend, and run them there. The tasks and their callers stay as they are.

        unijob.configure("rq+redis://localhost:6379/0")
        unijob_celery.bridge(app)

    Call it in every process, after the app has its settings. Results stay in the app's result backend.
    """
    if not isinstance(app, Celery):
        raise ConfigurationError(f"bridge takes a Celery app, and was given a {type(app).__name__}.")
    require_version("unijob_celery.bridge", celery="5.3")
    bridging = Bridging(CeleryBridge(app))
    publishing.intercept(app, bridging)
    control.intercept(app, bridging)

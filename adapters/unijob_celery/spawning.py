"""A Celery pool that spawns its children, as on macOS.

Each child gets a copy of the app, and imports only the modules that declare tasks. So it would not know the jobs of an
app that has no tasks left, and would run a task that a job has adopted on the original.
"""

import os
import sys

from celery import Celery, current_app


def include_the_apps_modules(app: Celery) -> None:
    """Call it in the worker, before its pool starts. The last module to finish loading is the one to begin with."""
    loaded = [(name, list(getattr(module, "__dict__", {}).values())) for name, module in list(sys.modules.items())]
    holders = [name for name, values in loaded if not name.startswith("__") and any(each is app for each in values)]
    app.conf.include = tuple(dict.fromkeys([*reversed(holders), *app.conf.include]))


def running_app(app: Celery) -> Celery:
    """The one whose tasks this process runs. In a child, Celery passes it every task that is declared."""
    return current_app if os.environ.get("FORKED_BY_MULTIPROCESSING") else app

"""A Celery pool that spawns its children, as on macOS.

Each child gets a copy of the app, and imports only the modules that declare tasks. So it would not know the jobs of an
app that has no tasks left, and would run a task that a job has adopted on the original.
"""

import os
import sys

from celery import Celery, current_app


def include_the_apps_modules(app: Celery) -> None:
    """Have each child import the modules that hold the app. Call it in the worker, before its pool starts."""
    holders = []
    for name, module in list(sys.modules.items()):
        values = list(getattr(module, "__dict__", {}).values())
        if not name.startswith("__") and any(value is app for value in values):
            holders.append(name)
    # The last module to finish loading is the one to begin with.
    app.conf.include = tuple(dict.fromkeys([*reversed(holders), *app.conf.include]))


def running_app(app: Celery) -> Celery:
    """Give the app whose tasks this process runs. In a spawned child, Celery passes that every declared task."""
    return current_app if os.environ.get("FORKED_BY_MULTIPROCESSING") else app

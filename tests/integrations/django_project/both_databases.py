"""The example's settings, with a second database, on SQLite or PostgreSQL."""

import os
from urllib.parse import unquote, urlsplit

from site_config.settings import *  # noqa: F403

DATABASES = {name: {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{name}.db"} for name in ("default", "archive")}
if url := os.environ.get("POSTGRESQL_URL"):
    at = urlsplit(url)
    place = {"HOST": at.hostname, "PORT": at.port, "USER": at.username, "PASSWORD": unquote(at.password)}
    DATABASES = {
        name: {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": 0, **place}
        for name in DATABASES
    }

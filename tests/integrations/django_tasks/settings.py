import json
import os

SECRET_KEY = "tests"
INSTALLED_APPS = ["unijob.contrib.django", "django_tasks_db", "errands"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "django.db", "OPTIONS": {"timeout": 30}}}
TASKS = json.loads(os.environ["TEST_TASKS"])
UNIJOB = json.loads(os.environ["TEST_UNIJOB"])

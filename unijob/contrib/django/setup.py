"""Importing this sets Django up, so that `-A unijob.contrib.django.setup` loads the whole project."""

import django
from django.apps import apps

if not apps.ready:
    django.setup()

"""Gives a command the settings of the test that started it."""

import json
import os

import unijob

unijob.configure(**json.loads(os.environ["TEST_OPTIONS"]))

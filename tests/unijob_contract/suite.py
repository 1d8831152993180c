"""Every test and fixture. Import them all into a test module that has a `backend_url` fixture."""
# ruff: noqa: E402, F403

import sys

import pytest

_PARTS = ("around", "delay", "failure", "operating", "queues", "running", "sending", "steps", "timeout")
pytest.register_assert_rewrite(*({f"unijob_contract.test_{part}" for part in _PARTS} - sys.modules.keys()))

from unijob_contract.fixtures import *
from unijob_contract.test_around import *
from unijob_contract.test_delay import *
from unijob_contract.test_failure import *
from unijob_contract.test_operating import *
from unijob_contract.test_queues import *
from unijob_contract.test_running import *
from unijob_contract.test_sending import *
from unijob_contract.test_steps import *
from unijob_contract.test_timeout import *

"""The choice of set-ups covers them all, and names only what exists."""

import re
from pathlib import Path
from types import SimpleNamespace

from conftest import ATTACHED, SET_UPS
from support import sampling

TESTS = Path(__file__).parent.parent


class Item:
    def __init__(self, file, test, **params):
        self.path, self.originalname, self.callspec = TESTS / file, test, SimpleNamespace(params=params)


def chosen(file, test):
    items = [Item(file, test, site=name) for name in [*SET_UPS, *ATTACHED]]
    return {item.callspec.params["site"] for item in sampling.sample(items)}


def test_each_set_up_has_at_least_two_files():
    by_file = [chosen(file, "test_it") for file in sampling.LINE_UPS]
    assert {len(set_ups) for set_ups in by_file} == {7}  # three brokers, and four hosts
    for name in [*SET_UPS, *ATTACHED]:
        assert sum(name in set_ups for set_ups in by_file) >= 2, name


def test_a_tests_name_and_its_other_parameters_change_nothing():
    assert len({frozenset(chosen("a/test_new.py", f"test_{number}")) for number in range(20)}) == 1
    items = [Item("a/test_new.py", "test_it", site="rq+redis", size=size) for size in (1, 2)]
    assert sampling.sample(items) == items


def test_a_test_or_file_that_is_renamed_does_not_drop_off_its_list():
    tests = {name for path in TESTS.glob("*/test_*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert (sampling.EVERYWHERE | sampling.ONCE) - tests == set()
    assert [file for file in sampling.LINE_UPS if not (TESTS / file).exists()] == []

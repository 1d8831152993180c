"""The benchmark's figures are not tested, only that it runs and that its page shows them."""

import json
import subprocess
import sys
from pathlib import Path

import report
from unijob._matrix import tables


def test_the_page_is_what_the_data_renders():
    for page in report.PAGES:
        assert page.read_text() == report.rendered(tables.shipped()["speed"], page)


def test_both_sides_run(tmp_path, monkeypatch):
    spec = {"backend": "huey", "broker": f"sqlite:///{tmp_path}/a.db", "name": "a", "journal": str(tmp_path / "noted")}
    for side in ("ours", "direct"):
        monkeypatch.setenv("BENCHMARK", json.dumps(spec | {"side": side}))
        printed = subprocess.check_output([sys.executable, "trial.py", "throughput"], cwd=Path(report.__file__).parent)
        assert json.loads(printed).keys() == {"bulk", "drain"}

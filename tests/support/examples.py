import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def install(example, target):
    """Install one of the example packages where only the tests that ask for it will find it."""
    source = EXAMPLES / example
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    return target


def assert_shows(shown, printed):
    """Its lines come in that order. Ids, numbers with a unit and times may differ, and ... stands for anything."""

    def general(text):
        return " ".join(re.sub(r"[0-9a-f]{32}|[\d-]{10}[ T][\d:,]+|[\d.]+ ?s\b", "#", text).split())

    lines = map(general, printed.splitlines())
    for line in filter(lambda line: line not in ("", "..."), map(general, shown.splitlines())):
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert any(re.fullmatch(pattern, each) for each in lines), f"{line!r} is not in:\n{printed}"

"""The examples in the README and the docs run, and so does the demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conftest import ONE_FOR_EACH_BROKER

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text())]


def run(command, folder, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path} | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_page(page, folder):
    """A Python block that starts with a file name is saved. The others form one program, which runs last."""
    output, program = "", ""
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            output += run(["bash", "-e", "-c", code], folder)
        elif named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
        else:
            program += code
    (folder / "page.py").write_text(program)
    return output + run([sys.executable, "page.py"], folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    output = run_page(page, tmp_path)
    if page.name == "README.md":
        assert re.findall(r"receipt sent for order (\d+)", output) == ["42"]
        assert re.search(r"mail +0 +1 +0 +0", output)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [title.lower().replace(" ", "-") for title in titles], (page, heading)


@pytest.mark.parametrize("name", [*ONE_FOR_EACH_BROKER, "inline", "thread"])
def test_the_demo_runs_on_every_adapter(make_site, name):
    site = make_site(name)
    output = run([sys.executable, ROOT / "examples/demo.py"], site.folder, UNIJOB_URL=site.url)
    assert "attempt 3 succeeded" in output
    assert ("the reminder" if site.can.delay else "Refused") in output
    if site.remote:
        assert output.index("urgent") < output.index("first in line")

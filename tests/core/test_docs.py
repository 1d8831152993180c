"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE, STDOUT

import pytest

from support.examples import assert_shows

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(python|sh|toml|text)\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text() or "```sh" in page.read_text()
]


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, stdout=PIPE, stderr=STDOUT, text=True, check=False)
    assert done.returncode == 0, done.stdout
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path, server, monkeypatch):
    """A block that starts with a file's name is saved. The other Python blocks form one program, which runs last."""
    if page.name == "postgresql.md":
        monkeypatch.setenv("DATABASE_URL", server("postgresql").new_database())
    printed, program = None, ""
    for language, code in BLOCK.findall(page.read_text()):
        if language == "sh":
            printed = run(["bash", "-e", "-c", code], tmp_path)
            assert_shows("\n".join(re.findall("# prints: (.*)", code)), printed)
        elif language == "text" and printed is not None:
            assert_shows(code, printed)
        elif named := re.match(r"# ([\w/]+\.\w+)\n", code):
            (file := tmp_path / named[1]).parent.mkdir(exist_ok=True)
            file.write_text(code)
        elif language == "python":
            program += code
    (tmp_path / "page.py").write_text("import tasks, thumbs.jobs" if page.name == "README.md" else program)
    run([sys.executable, "page.py"], tmp_path)


def test_the_reference_is_what_the_docstrings_say():
    reference = runpy.run_path(ROOT / "docs/tools/reference.py")
    assert reference["PAGE"].read_text() == reference["rendered"]()


def anchors_of(page):
    text = BLOCK.sub("", page.read_text())  # a comment in an example looks like a heading
    titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_links_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken, "\n".join(broken)

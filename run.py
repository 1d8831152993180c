"""Run one of the project's tasks in an environment of its own. It needs only Python and pip.

python3 run.py example
python3 run.py dashboard
python3 run.py test [pytest's arguments]
python3 run.py oldest [pytest's arguments]
python3 run.py newer [pytest's arguments]
python3 run.py lint
python3 run.py docs
python3 run.py build
python3 run.py matrix [set-ups, or --help]
python3 run.py chaos
python3 run.py simulate [first seed, last seed]
python3 run.py bench
"""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
OLDEST = ROOT / ".ci" / "oldest.txt"
# Most tests wait for workers, so more of them run at once than there are cores on a small machine.
PYTEST = ["pytest", "-n", "7", "--dist", "worksteal"]
TASKS = {
    "example": ("celery,rq,dramatiq,huey", [["python", str(ROOT / "examples" / "demo.py")]]),
    "dashboard": ("all", [["python", str(ROOT / "examples" / "dashboard_demo.py")]]),
    "docs": ("docs", [["mkdocs", "build", "--strict", "--quiet"]]),
    "build": ("build", [["python", str(ROOT / ".ci" / "check_package.py")]]),
    "test": ("test", [PYTEST]),
    "oldest": ("oldest", [[*PYTEST, "--oldest"]]),
    "newer": ("test", [["python", str(ROOT / "tests" / "support" / "newer.py")]]),
    "matrix": ("matrix", [["python", str(ROOT / "matrix" / "regenerate.py")]]),
    "chaos": ("test", [["python", str(ROOT / "matrix" / "chaos.py")]]),
    "simulate": ("test", [["python", "-m", "simulation"]]),
    "bench": ("test", [["python", str(ROOT / "benchmarks" / "benchmark.py")]]),
    "lint": ("test,lint", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]),
}


def prepare(extras: str) -> Path:
    """Return the environment's folder of programs, with this checkout and those extras installed."""
    oldest = extras == "oldest"
    home = ROOT / (".venv-oldest" if oldest else f".venv-{sys.version_info.major}.{sys.version_info.minor}")
    wanted = [".", "--requirement", OLDEST] if oldest else [f".[{extras}]"]
    programs = home / ("Scripts" if os.name == "nt" else "bin")
    stamp, project = home / f"installed-{extras}", (ROOT / "pyproject.toml").read_text() + OLDEST.read_text()
    if not (stamp.exists() and stamp.read_text() == project):
        print(f"Installing unijob[{extras}] into {home.name} ...", flush=True)
        venv.create(home, with_pip=True, symlinks=os.name != "nt")  # as `python -m venv` does
        install = [programs / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*install, "--editable", *wanted], cwd=ROOT, check=True)
        stamp.write_text(project)
    return programs


def main(task: str = "", *arguments: str) -> object:
    if task not in TASKS:
        return __doc__
    if sys.version_info < (3, 11):  # noqa: UP036 (nothing is installed yet to check it)
        return "unijob needs Python 3.11 or later."
    extras, commands = TASKS[task]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # the tasks start thousands of processes
    programs = prepare(extras)
    if task == "simulate" and not arguments:
        arguments = ("0", "5000")
    if task in ("matrix", "chaos", "simulate", "bench"):  # they use the tests' private servers, and the matrix's hosts
        os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT / "matrix"), str(ROOT / "tests")])
    for program, *rest in commands:
        with subprocess.Popen([programs / program, *rest, *arguments], cwd=ROOT) as process:
            interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the task too, which cleans up
        signal.signal(signal.SIGINT, interrupt)
        if process.returncode:
            return process.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

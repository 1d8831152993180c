"""Build the sdist and the wheel into dist/, check them, and run the README's first job from the wheel alone.

Once this has passed, `twine upload dist/*` publishes them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"


def build() -> Path:
    """The wheel is built from the sdist, which shows that the sdist is whole."""
    shutil.rmtree(DIST, ignore_errors=True)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", ROOT], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", *DIST.iterdir()], check=True)
    [wheel] = DIST.glob("*.whl")
    return wheel


def run_the_first_job(wheel: Path, folder: Path) -> None:
    venv.create(folder / "venv", symlinks=True)
    programs = folder / "venv" / "bin"
    install = [sys.executable, "-m", "pip", "--python", programs / "python", "install", "--quiet", wheel]
    subprocess.run([*install, "--disable-pip-version-check"], check=True)

    readme = (ROOT / "README.md").read_text()
    module, commands = re.search(r"```python\n(# jobs.py\n.*?)```.*?```sh\n(.*?)```", readme, re.DOTALL).groups()
    (folder / "jobs.py").write_text(module)
    environment = {"PATH": os.pathsep.join([str(programs), os.defpath])}
    printed = subprocess.check_output(["bash", "-e", "-c", commands], cwd=folder, env=environment, text=True)
    [expected] = re.findall("# prints: (.*)", commands)
    if expected not in printed:
        sys.exit(f"The README's first job should print {expected!r}, and printed {printed!r}.")
    print(f"{wheel.name} runs the README's first job with no extra.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run_the_first_job(build(), Path(temporary))

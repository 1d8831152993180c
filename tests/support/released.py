"""Earlier releases, installed from the repository's history, for what they store and what they do with ours."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

COMMIT = "51719e0"  # 0.2.0. Its envelopes, parked records and broker layout are those of 324ecf6.


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The environment in which a command runs on 0.2.0."""
    return _installed(COMMIT, tmp_path_factory)


@pytest.fixture(scope="session")
def released_0_3(tmp_path_factory):
    """The environment in which a command runs on 0.3.0."""
    return _installed("bba03c2", tmp_path_factory)


def _installed(commit, tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("released")
    archive = subprocess.run(
        ["git", "archive", commit], cwd=Path(__file__).parents[2], capture_output=True, check=False
    )
    if archive.returncode:
        pytest.skip(f"needs the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(source, filter="data")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True, capture_output=True)
    return {"PYTHONPATH": f"{target}:{source / 'tests'}:{source / 'matrix'}"}

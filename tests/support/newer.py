"""Runs the brokers' tests on RabbitMQ 4 and Valkey: `python3 run.py newer [pytest's arguments]`.

It needs Debian, mmdebstrap, and root. The servers come from a newer release of Debian, by the mirror
that apt uses, and are unpacked into a folder of the checkout. They need that release's libraries, so they run in a
chroot. TEST_SUITE names the release.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
SUITE = os.environ.get("TEST_SUITE", "trixie")
FOLDER = CHECKOUT / f".venv-servers-{SUITE}"
PROGRAMS = {
    "rabbitmq-server": "/usr/lib/rabbitmq/bin/rabbitmq-server",
    "rabbitmqctl": "/usr/lib/rabbitmq/bin/rabbitmqctl",
    "redis-server": "/usr/bin/valkey-server",
}
TESTS = ["tests/brokers", "tests/unijob_contract", "tests/moving/test_migrate.py", "tests/store/test_stores.py"]


def mirror():
    listed = subprocess.check_output(["apt-get", "indextargets", "--format", "$(REPO_URI) $(LABEL)"], text=True)
    for line in listed.splitlines():
        address, _, label = line.partition(" ")
        if label == "Debian":
            return address
    sys.exit("apt knows no mirror of Debian. Run: apt-get update")


def unpack(root):
    if not (shutil.which("apt-get") and shutil.which("mmdebstrap")):
        sys.exit("This task needs Debian's mmdebstrap. Run: apt-get install mmdebstrap")
    print(f"Unpacking the servers of Debian {SUITE} into {FOLDER.name} ...", flush=True)
    unfinished = root.with_name("unfinished")
    shutil.rmtree(unfinished, ignore_errors=True)
    options = ["--quiet", "--variant=essential", "--include=rabbitmq-server,valkey-server"]
    subprocess.run(["mmdebstrap", *options, SUITE, unfinished, mirror()], check=True)
    unfinished.rename(root)


def write_launchers(root, programs):
    """Each starts its program in the chroot. The mounts are in a namespace of its own, and end with it."""
    steps = []
    for shared in ("/dev", "/proc", tempfile.gettempdir()):
        inside = root / shared.lstrip("/")
        inside.mkdir(parents=True, exist_ok=True)
        steps.append(shlex.join(["mount", "--rbind", shared, str(inside)]))
    steps.append(f'exec /usr/sbin/chroot {shlex.quote(str(root))} "$0" "$@"')
    for name, program in PROGRAMS.items():
        command = shlex.join(["unshare", "--mount", "sh", "-c", " && ".join(steps), program])
        (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (programs / name).chmod(0o755)


def main(arguments):
    if os.name != "posix" or os.geteuid() != 0:
        sys.exit("This task runs its servers in a chroot, so it needs root on Debian, as in a container.")
    root, programs = FOLDER / "root", FOLDER / "bin"
    programs.mkdir(parents=True, exist_ok=True)
    if not root.exists():
        unpack(root)
    write_launchers(root, programs)
    packages = ["rabbitmq-server", "valkey-server"]
    subprocess.run(["dpkg-query", f"--admindir={root}/var/lib/dpkg", "--show", *packages], check=True)
    names_tests = any(argument.startswith("tests") for argument in arguments)
    pytest = [sys.executable, "-m", "pytest", "-n", "7", "--dist", "worksteal", *([] if names_tests else TESTS)]
    return subprocess.call([*pytest, *arguments], cwd=CHECKOUT, env=os.environ | {"TEST_BROKERS": str(programs)})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

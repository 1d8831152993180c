"""Each extra brings all that its adapters import. The tests' own packages would hide a missing one."""

import subprocess
import sys
from importlib.metadata import distribution, entry_points, packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def closure(name, extras=()):
    found = {canonicalize_name(name)}
    for requirement in map(Requirement, distribution(name).requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in ("", *extras)):
            found |= closure(requirement.name, requirement.extras)
    return found


@pytest.mark.parametrize("extra", ["", "celery", "rq", "dramatiq", "huey", "procrastinate"])
def test_an_extra_is_enough(extra):
    installed = closure("unijob", [extra])
    absent = [
        module
        for module, names in packages_distributions().items()
        if not installed & set(map(canonicalize_name, names)) and module not in sys.stdlib_module_names
    ]
    ours = [entry.module for entry in entry_points(group="unijob.adapters") if entry.name.startswith(f"{extra}+")]
    modules = [
        "unijob._cli.main",
        "unijob._matrix.tables",
        *ours,
        *([f"unijob_{extra}.adapter"] if extra else []),
        *(["unijob_celery.managed.events", "kombu.transport.redis"] if extra == "celery" else []),
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent!r})); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)

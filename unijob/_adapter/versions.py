"""Refusing a backend that is too old, on which jobs could be lost without a word."""

import re

from unijob.errors import ConfigurationError


def require_version(purpose: str, **oldest: str) -> None:
    """Each keyword is a package's name."""
    from importlib.metadata import version

    for package, least in oldest.items():
        if _numbers(installed := version(package)) < _numbers(least):
            raise ConfigurationError(
                f"{purpose} needs {package} {least} or later, and {installed} is installed. "
                f'Run: pip install "{package}>={least}"'
            )


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)[:3]]

"""Finding the adapter for a URL, through the `unijob.adapters` entry points."""

from collections.abc import Collection

from unijob._adapter.base import Adapter
from unijob._adapter.url import BackendURL
from unijob._adapter.versions import require_version
from unijob.errors import ConfigurationError, suggestion

# The same as attaching needs. The engine writes Dramatiq's and Huey's messages without those packages.
_FROM_A_URL = {"celery": {"celery": "5.3"}, "rq": {"rq": "1.16"}}


def open_url(text: str, prefix: str | None) -> Adapter:
    from importlib.metadata import entry_points

    url = BackendURL(text)
    found = {entry.name: entry for entry in entry_points(group="unijob.adapters")}
    if url.scheme not in found:
        raise ConfigurationError(_unknown_scheme(url.scheme, found))
    entry = found[url.scheme]
    try:
        if entry.module.startswith("unijob_") and url.backend in _FROM_A_URL:
            require_version(f"{url.scheme}://", **_FROM_A_URL[url.backend])
        adapter: Adapter = entry.load()(url, prefix)
    except ModuleNotFoundError as error:
        is_our_adapter = entry.dist is not None and entry.dist.name == "unijob"
        package = f"unijob[{url.backend}]" if is_our_adapter else error.name
        raise ConfigurationError(
            f'{url.scheme}:// needs the package {error.name!r}, which is not installed. Run: pip install "{package}"'
        ) from error
    return adapter


def _unknown_scheme(scheme: str, known: Collection[str]) -> str:
    completions = sorted(f"{name}://" for name in known if scheme in name.split("+", 1))
    if completions:
        return f"{scheme}:// is half of a scheme: name both backend and broker. Use one of {', '.join(completions)}"
    listed = ", ".join(sorted(f"{name}://" for name in known))
    return f"No backend has the scheme {scheme}://.{suggestion(scheme, known)} Known schemes: {listed}"

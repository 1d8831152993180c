"""Running a Huey application's own tasks on any backend."""

from huey import Huey

from unijob.adapter import Bridging, require_version
from unijob.errors import ConfigurationError
from unijob_huey.bridging import publishing, running
from unijob_huey.bridging.mapping import HueyBridge


def bridge(huey: Huey) -> None:
    """Send this Huey's tasks to unijob's backend, and run them there. The tasks and their callers stay as they are.

        unijob.configure("rq+redis://localhost:6379/0")
        unijob_huey.bridge(huey)

    Call it in every process. Results, locks and revocations stay in Huey's storage.
    """
    if not isinstance(huey, Huey):
        raise ConfigurationError(f"bridge takes a Huey, and was given a {type(huey).__name__}.")
    require_version("unijob_huey.bridge", huey="2.5")
    publishing.intercept(huey, Bridging(HueyBridge(huey)))
    huey.post_execute(name="unijob.bridge")(running.note_the_end)

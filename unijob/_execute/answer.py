"""What the backend is told about a message."""

from msgspec import Struct

from unijob.errors import UnijobError


class JobFailed(UnijobError):
    """The run failed, and its retry or its record is safe. Let the backend see this, then acknowledge the message."""

    def in_full(self) -> str:
        """With the job's own traceback."""
        return "\n".join([str(self), *getattr(self, "__notes__", [])])


class NotSettled(UnijobError):
    """The message is still the only copy of the job. Give it back to the broker."""


class Answer(Struct, frozen=True):
    value: object = None
    failure: str | None = None
    """A line for the backend's log."""
    traceback: str = ""
    unsettled: str | None = None
    """Why the message is to be given back. Otherwise it is to be acknowledged."""

    def result(self) -> object:
        """The job's value, or the error by which a backend learns of a failure."""
        if self.unsettled:
            raise NotSettled(self.unsettled)
        if self.failure:
            failed = JobFailed(self.failure)
            if self.traceback:
                failed.add_note(self.traceback)
            raise failed
        return self.value

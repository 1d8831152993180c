"""How a delivery can fail, for rules to name."""

from unijob.errors import UnijobError


class TemporaryFailure(UnijobError):
    """A 4xx reply or a network error. The mail is retried."""


class RecipientRejected(UnijobError):
    """A reply that a recipient's mailbox is unknown, closed or full, once every other has the mail. It is discarded."""


class MailRefused(UnijobError):
    """A failed login, an untrusted certificate, or any other 5xx reply. It is parked."""

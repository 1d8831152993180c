"""How a delivery can fail, for rules to name."""

from unijob.errors import UnijobError


class TemporaryFailure(UnijobError):
    """A 4xx reply or a network error. The mail is retried."""


class RecipientRejected(UnijobError):
    """A 5xx reply to a recipient, once every other has the mail. It is discarded."""


class MailRefused(UnijobError):
    """A failed login, an untrusted certificate, or a 5xx reply to the sender or the message. It is parked."""

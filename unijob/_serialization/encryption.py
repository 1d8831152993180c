"""Encrypting all that routing doesn't need. Without keys, nothing changes."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from unijob._serialization.envelope import ABSENT, Envelope
from unijob._serialization.parked import Failure, Parked
from unijob.errors import ConfigurationError, MissingKey, needs_extra

T = TypeVar("T")

_NOTHING = Raw(b"null")


class _Secret(msgspec.Struct, omit_defaults=True):
    # The id and the name are inside too, so that one job's secret cannot be pasted into another.
    id: str
    job: str
    arguments: Raw
    context: Raw = ABSENT
    progress: Raw = ABSENT


class Keys:
    def __init__(self, keys: Sequence[str | bytes] = ()) -> None:
        self._fernet: Any = None
        if not keys:
            return
        self._first = keys[0]
        with needs_extra("keys=", "encryption"):
            from cryptography.fernet import Fernet, MultiFernet
        try:
            self._fernet = MultiFernet([Fernet(key.strip()) for key in keys])
        except (ValueError, TypeError, AttributeError):
            raise ConfigurationError(
                "One of keys= is not a Fernet key. Make one with cryptography.fernet.Fernet.generate_key()."
            ) from None

    def __bool__(self) -> bool:
        return self._fernet is not None

    def seal(self, envelope: Envelope) -> Envelope:
        if not self or envelope.sealed:
            return envelope
        secret = _Secret(envelope.id, envelope.job, envelope.arguments, envelope.context, envelope.progress)
        return envelope.replace(sealed=self.encrypt(secret), arguments=_NOTHING, context=ABSENT, progress=ABSENT)

    def open(self, envelope: Envelope) -> Envelope:
        if not envelope.sealed:
            return envelope
        secret = self.decrypt(envelope.sealed, _Secret)
        if (secret.id, secret.job) != (envelope.id, envelope.job):
            raise MissingKey("its encrypted part belongs to another job")
        return envelope.replace(
            sealed=None, arguments=secret.arguments, context=secret.context, progress=secret.progress
        )

    def park(self, envelope: Envelope, error: Failure) -> Parked:
        """The record for the failed set, in which only the error's class stays readable."""
        if not self or envelope.sealed:  # one that could not be opened has an error that tells no secret
            return Parked.of(envelope, error)
        record = Parked.of(self.seal(envelope), Failure(error.type, "(encrypted)"))
        return msgspec.structs.replace(record, sealed=self.encrypt(error))

    def error_of(self, parked: Parked) -> Failure:
        try:
            return self.decrypt(parked.sealed, Failure) if parked.sealed else parked.error
        except MissingKey:
            return parked.error

    def blind(self, digest: str) -> str:
        """A hash that nobody without the key can hold guesses against."""
        if not self:
            return digest
        import hmac

        secret = self._first.strip()
        return hmac.digest(secret.encode() if isinstance(secret, str) else secret, digest.encode(), "sha256").hex()[:32]

    def pack(self, value: object) -> bytes:
        """For the store: JSON, which is encrypted if there are keys."""
        return self.encrypt(value).encode() if self else msgspec.json.encode(value)

    def unpack(self, stored: bytes, cls: type[T]) -> T:
        value: T = msgspec.json.decode(stored, type=cls) if stored[:1] == b"{" else self.decrypt(stored.decode(), cls)
        return value

    def encrypt(self, value: object) -> str:
        return str(self._fernet.encrypt(msgspec.json.encode(value)).decode())

    def decrypt(self, token: str, cls: type) -> Any:
        if self:
            from cryptography.fernet import InvalidToken

            try:
                return msgspec.json.decode(self._fernet.decrypt(token), type=cls)
            except (InvalidToken, ValueError):
                pass
        raise MissingKey("it is encrypted with a key that this worker lacks; add it to configure(keys=...) and retry")

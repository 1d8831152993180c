"""A backend's URL, read as people paste it and shown without its secrets."""

import re
from contextlib import AbstractContextManager
from urllib.parse import parse_qsl, unquote, urlsplit

from unijob.errors import BrokerError, ConfigurationError, UnijobError

_EXAMPLE = "A URL looks like huey+sqlite:///jobs.db or celery+redis://localhost:6379/0."


class BackendURL:
    """`backend+broker://location`. Its str and repr hide the password and the query."""

    def __init__(self, text: str) -> None:
        # No message quotes the text: where it is malformed, the password could be anywhere in it.
        scheme, separator, self.location = text.strip().strip("'\"").strip().partition("://")
        if not separator or not re.fullmatch(r"[A-Za-z][\w+.-]*", scheme):
            raise ConfigurationError(f"The backend URL does not start with a scheme. {_EXAMPLE}")
        self.scheme = scheme.lower()
        self.backend, _, self.broker = self.scheme.partition("+")
        try:
            parts = urlsplit(f"//{self.location}")
            self.host, self.port = parts.hostname, parts.port
            (self.host or "").encode("idna")
            # An @ past the host, or a # anywhere, means that an unescaped character has cut the URL short.
            beyond = parts.path + re.sub(r"(^|&)password=[^&]*", "", parts.query)
            malformed = "#" in self.location or (bool(parts.netloc) and "@" in beyond)
        except ValueError:
            malformed = True
        if malformed:
            raise ConfigurationError(
                f"The {self.scheme} URL has no valid host and port. If its password or path contains "
                "/ ? # or brackets, write them as %2F %3F %23 %5B %5D."
            )
        self.username = unquote(parts.username) if parts.username else None
        self.password = unquote(parts.password) if parts.password else None
        self.path = unquote(parts.path)
        self.query = dict(parse_qsl(parts.query, keep_blank_values=True))
        userinfo, _, address = parts.netloc.rpartition("@")
        # With no colon, what stands before the @ is as often a password as a user.
        user = f"{userinfo.partition(':')[0]}:***@" if ":" in userinfo else "***@" if userinfo else ""
        self._shown = f"{self.scheme}://{user}{address}{parts.path}"
        in_query = [value for key, value in self.query.items() if "password" in key]
        self._secrets = [secret for secret in (self.password, parts.password, *in_query) if secret]

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return f"BackendURL({self._shown!r})"

    def translating(
        self, *errors: type[Exception], into: type[UnijobError] = BrokerError
    ) -> AbstractContextManager[None]:
        """Turn a client library's errors into BrokerError, without the password. It may be kept, and shared."""
        return _Translating(self, errors, into)

    def scrub(self, text: str) -> str:
        """`text` without this URL's password."""
        for secret in self._secrets:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text


class _Translating:
    def __init__(self, url: BackendURL, errors: tuple[type[Exception], ...], into: type[UnijobError]) -> None:
        self._url, self._errors, self._into = url, errors, into

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, self._errors):
            said = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(". :")
            safe, server = self._url.scrub(said), "broker" if self._into is BrokerError else "server"
            message = f"{self._url} failed ({safe}). Check the URL, and that the {server} is up."
            raise self._into(message) from (error if safe == said else None)

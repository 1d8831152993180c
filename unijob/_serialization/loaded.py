"""The arguments of one run. They are loaded once, for the job and for its hooks."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw

from unijob._serialization.arguments import ArgumentCodec
from unijob._serialization.values import NotLoaded
from unijob.errors import SerializationError

Arguments = tuple[list[Any], dict[str, Any]]


class LoadedArguments:
    def __init__(self, codec: ArgumentCodec, encoded: Raw) -> None:
        self._codec = codec
        self._encoded = encoded
        self._load: Callable[[], Arguments] | None = None
        self._loaded: Arguments | None = None

    def for_the_call(self) -> Arguments:
        """It raises `NotLoaded` for a loader that is async. Await that, and call this again."""
        if self._loaded is None:
            self._load = self._load or self._codec.load(self._encoded)
            self._loaded = self._load()
        return self._loaded

    def by_name(self, *, in_a_message: bool) -> dict[str, Any]:
        """`in_a_message` is for a bridged task, which is called with its host's message."""
        try:
            args, kwargs = self._codec.decode(self._encoded) if in_a_message else self.for_the_call()
        except NotLoaded as loading:
            loading.abandon()
            raise SerializationError(
                "run.arguments cannot await a record's loader. Read it after the hook's yield, when they are loaded."
            ) from None
        bound = self._codec.bind(args, kwargs)
        bound.apply_defaults()
        return bound.arguments

"""Running the application's code for a job as its caller would, when something else sends that job on."""

from collections.abc import Callable
from typing import TypeVar

from unijob._config.settings import settings
from unijob._hooks import context
from unijob._serialization.envelope import Envelope

T = TypeVar("T")


def in_callers_context(envelope: Envelope, function: Callable[[Envelope], T]) -> T:
    """Call `function(envelope)` with the values that the job carries in place of those of this thread."""
    names = context.current_values().keys()
    if not names:
        return function(envelope)
    opened = settings().keys.open(envelope)
    carried = {name: value for name, value in context.stored(opened).items() if name in names}
    current, _ = context.capture(envelope.job)
    if carried == context.stored(opened.replace(context=current)):  # restoring them could load records
        return function(envelope)

    def call() -> T:
        with context.restored(opened):
            return function(envelope)

    return context.fresh().run(call)

"""How the commands and the dashboard both write a value."""

UNKNOWN = "?"


def span(seconds: float | None) -> str:
    """In its largest unit that leaves a number of 2 or more."""
    if seconds is None:
        return UNKNOWN
    unit, size = next(
        ((unit, size) for unit, size in [("d", 86_400), ("h", 3600), ("min", 60)] if seconds >= 2 * size), ("s", 1)
    )
    return f"{max(seconds, 0) / size:.0f} {unit}"

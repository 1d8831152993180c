"""How the commands and the dashboard both write a value."""

UNKNOWN = "?"


def span(seconds: float | None) -> str:
    """Write a duration in the largest unit that leaves a number of 2 or more."""
    if seconds is None:
        return UNKNOWN
    for unit, size in [("d", 86_400), ("h", 3600), ("min", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def counted(number: int, noun: str = "job") -> str:
    """Write a number with its noun, such as "1 job" or "2,400 jobs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"

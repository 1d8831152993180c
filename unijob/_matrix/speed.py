"""Reading the benchmark's results."""

from statistics import median
from typing import Any

MEASURES = {
    "single": "Single enqueue",
    "bulk": "Bulk enqueue",
    "drain": "Draining, 1 at once",
    "drain_16": "Draining, 16 at once",
}


def rate(row: dict[str, Any], side: str, measure: str) -> float:
    return float(median(each[measure] for each in row[side]))


def ratios(row: dict[str, Any], measure: str) -> list[float]:
    """Give a ratio for each round, in which both sides ran one after the other."""
    return [ours[measure] / direct[measure] for ours, direct in zip(row["ours"], row["direct"], strict=True)]


def grid(speed: dict[str, Any]) -> list[list[str]]:
    lines = [
        [title, view, *(_to_two_digits(rate(row, side, measure)) for measure in MEASURES)]
        for title, row in speed["rows"].items()
        for view, side in (("alone", "direct"), ("URL", "ours"))
    ]
    return [["Set-up", "View", *MEASURES.values()], *lines]


def _to_two_digits(value: float) -> str:
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}"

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

"""Halves images in the background. They are plain PGM files, so that the example needs no imaging library."""

from pathlib import Path

import unijob


# The queue and the priority are wishes: a host that has neither still runs the job.
@unijob.job(
    queue="thumbnails",
    priority=7,
    timeout=60,
    retry=unijob.Retry(on=FileNotFoundError, attempts=3, wait=1),
    optional=["queue", "priority"],
)
def shrink(source: Path, target: Path) -> None:
    _, width, height, white, *pixels = source.read_text().split()
    rows = [pixels[start : start + int(width) : 2] for start in range(0, int(width) * int(height), 2 * int(width))]
    lines = ["P2", f"{len(rows[0])} {len(rows)}", white, *map(" ".join, rows)]
    partial = target.with_suffix(".partial")
    partial.write_text("\n".join(lines) + "\n")
    partial.replace(target)

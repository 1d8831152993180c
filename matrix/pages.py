"""The matrix as Markdown. Each part stands between two comments that name it, in whichever page shows it."""

import re
from pathlib import Path

from unijob._matrix import summary, tables
from unijob._matrix.advice import ADVICE
from unijob._matrix.tables import markdown_table

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / name for name in ("README.md", "compat_matrix.md", "docs/measurements.md")]


def _table(lines, columns, first="Set-up", notes=None):
    """Draw a table with its numbered notes, unless they are collected in `notes` for a later place."""
    numbered = [] if notes is None else notes
    table = markdown_table([[first, *columns], *summary.footnoted(lines, columns, numbered, "{} <sup>{}</sup>")])
    if notes is None and numbered:
        return f"{table}\n{_notes(numbered)}"
    return table


def _notes(notes):
    return "".join(f"{number}. {note}\n" for number, note in enumerate(notes, 1))


def _view(data, view):
    return [line for line in summary.lines(data) if line.row["view"] == view]


def alone(data):
    return _table(_view(data, "alone"), summary.BASIC)


def alone_in_short(data):
    """Draw the first table without its notes. A mark keeps a cell from promising more than the stock worker gives."""

    def cell(answer):
        return rf"{answer.word}\*" if answer.needs else answer.word

    rows = [
        [line.row["set_up"], *(cell(line.answers[each]) for each in summary.BASIC)] for line in _view(data, "alone")
    ]
    legend = r"\* It needs a setting or a pool. The [matrix](compat_matrix.md) names those, and each cell's catch."
    return f"{markdown_table([['Set-up', *summary.BASIC], *rows])}\n{legend}\n"


def with_unijob(data):
    return _table(_view(data, "attached"), summary.BASIC)


def from_a_url(data):
    return _table(summary.alike_as_one(_view(data, "URL"), summary.BASIC), summary.BASIC)


def advice(data):
    return "".join(f"- **{each.situation}** {each.markdown}\n" for each in ADVICE)


def further(data):
    notes = []
    parts = [
        _table(_view(data, view), summary.FURTHER, first, notes=notes)
        for view, first in [("alone", "Alone"), ("attached", "Attached"), ("URL", "From a URL")]
    ]
    return "\n".join([*parts, _notes(notes)])


def versions(data):
    rows = [[name, version, data["oldest"].get(name.lower(), "")] for name, version in data["versions"].items()]
    table = markdown_table([["", "Measured here", "Oldest that the tests attach to"], *rows])
    return f"{table}\nThe matrix was measured on {data['date']}, on {data['machine']}.\n"


def details(data):
    return "\n".join(f"## {title}\n\n{method}\n\n{markdown_table(grid)}" for title, grid, method in tables.drawn(data))


def filled(page, parts, data):
    """The page's text with those parts written anew, which `parts` has a function for."""

    def fill(found):
        return f"{found[1]}{parts[found[2]](data)}\n{found[3]}" if found[2] in parts else found[0]

    return re.sub(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", fill, page.read_text(), flags=re.DOTALL)


def rendered(data, page):
    parts = {each.__name__: each for each in (advice, alone, with_unijob, from_a_url, further, versions, details)}
    if page.name == "README.md":
        parts["alone"] = alone_in_short
    return filled(page, parts, data)

"""The matrix as Markdown. Each part stands between two comments that name it, in whichever page shows it."""

import re
from pathlib import Path

from unijob._matrix import summary, tables
from unijob._matrix.tables import markdown_table

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / name for name in ("README.md", "compat_matrix.md", "docs/measurements.md")]


def _table(lines, columns, first="Set-up", notes=None):
    """With its numbered notes, unless they are collected for a later place."""
    numbered = [] if notes is None else notes

    def marked(text, its_notes):
        numbered.extend(note for note in dict.fromkeys(its_notes) if note not in numbered)
        numbers = sorted(numbered.index(note) + 1 for note in its_notes)
        return f"{text} <sup>{', '.join(map(str, numbers))}</sup>" if numbers else text

    def row(line):
        needs = [f"It needs {line.row['needs']}."] if line.row.get("needs") else []
        return [
            marked(line.row["set_up"], needs),
            *(marked(line.answers[each].word, line.answers[each].notes) for each in columns),
        ]

    table = markdown_table([[first, *columns], *map(row, lines)])
    return table if notes is not None else "\n".join(filter(None, [table, _notes(numbered)]))


def _notes(notes):
    return "".join(f"{number}. {note}\n" for number, note in enumerate(notes, 1))


def _view(data, view):
    return [line for line in summary.lines(data) if line.row["view"] == view]


def alone(data):
    return _table(_view(data, "alone"), summary.BASIC)


def with_unijob(data):
    return _table(_view(data, "attached"), summary.BASIC)


def from_a_url(data):
    """The set-ups that give the same answers share a line."""
    alike = {}
    for line in _view(data, "URL"):
        alike.setdefault(repr([line.answers[column] for column in summary.BASIC]), []).append(line)

    def merged(lines):
        name = "; ".join(line.row["set_up"] for line in lines) if len(alike) > 1 else "All seven"
        return summary.SetUpSummary(lines[0].row | {"set_up": name}, lines[0].answers)

    return _table(map(merged, alike.values()), summary.BASIC)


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
    return filled(
        page, {each.__name__: each for each in (alone, with_unijob, from_a_url, further, versions, details)}, data
    )

"""The benchmark's results as the tables of docs/performance.md, each between two comments that name it."""

from pathlib import Path
from statistics import median

from pages import filled
from unijob._matrix.speed import MEASURES, rate, ratios
from unijob._matrix.tables import markdown_table

PAGES = [Path(__file__).resolve().parents[1] / name for name in ("docs/performance.md", "README.md")]


def throughput(data, measures=tuple(MEASURES)):
    def cell(row, measure):
        each = ratios(row, measure)
        rates = " / ".join(f"{rate(row, side, measure):,.0f}" for side in ("ours", "direct"))
        spread = f" ({min(each):.2f} to {max(each):.2f})" if len(each) > 1 else ""
        return f"**{median(each):.2f}**{spread}; {rates}"

    rows = data["rows"]
    lines = [[title, *(cell(row, measure) for measure in measures)] for title, row in rows.items()]
    headings = ["Set-up", *(MEASURES[measure] for measure in measures)]
    return markdown_table([headings, *lines, ["Median set-up, and range", *_spreads(rows, measures)]])


def _spreads(rows, measures=tuple(MEASURES)):
    medians = ([median(ratios(row, measure)) for row in rows.values()] for measure in measures)
    return [f"**{median(each):.2f}** ({min(each):.2f} to {max(each):.2f})" for each in medians]


def headline(data):
    """For the README."""
    lines = [["Attached", *_spreads(data["attached"])], ["From a URL", *_spreads(data["rows"])]]
    return markdown_table([["", *MEASURES.values()], *lines])


def pools(data):
    lines = [
        [title, *(f"`{pool}`" for pool in [*row["pools"]["direct"].values(), row["pools"]["ours"]["drain_16"]])]
        for title, row in data["rows"].items()
    ]
    return markdown_table([["Set-up", "Stock, 1 at once", "Stock, 16 at once", "unijob, 16 at once"], *lines])


def waiting(data):
    def line(title, rounds):
        mine, theirs = (
            {key: median(each[key] for each in side) for key in side[0]} for side in (rounds, data["waiting"]["direct"])
        )
        took, memory = (f"{mine[key] / theirs[key]:.2f}" for key in ("took", "mib"))
        name = "Stock Dramatiq, Redis" if title == "direct" else title
        return [
            name,
            f"{mine['start']:.1f} s",
            f"{mine['took']:.2f} s (**{took}**)",
            f"{mine['mib']:.0f} MiB (**{memory}**)",
        ]

    return markdown_table(
        [["Set-up", "Start", "2,000 jobs", "Memory"], *(line(*each) for each in data["waiting"].items())]
    )


def attached(data):
    return throughput({"rows": data["attached"]})


def bridged(data):
    if "bridged" not in data:
        return "This has not been measured yet.\n"
    return throughput({"rows": data["bridged"]}, ("single", "drain", "drain_16"))


def postgresql(data):
    if "postgresql" not in data:
        return "This has not been measured yet.\n"
    heading, rule, row, _median = throughput({"rows": data["postgresql"]}).splitlines()
    return f"{heading}\n{rule}\n{row}\n"


def bulk_and_idle(data):
    def line(title, row):
        ceiling, idle = data["ceilings"][row["broker"]], data["idle"][title]
        commands = f"{idle['commands']:.1f}" if idle["commands"] else ""
        share = f"{rate(row, 'ours', 'bulk') / ceiling:.0%} of {ceiling:,.0f}"
        return [title, share, f"{idle['start_ms']:.1f} ms", f"{idle['idle_cpu']:.1f}%", commands]

    headings = [
        "Set-up",
        "Bulk, against a bare client",
        "An idle worker starts a job in",
        "And uses of a core",
        "Redis commands a second",
    ]
    return markdown_table([headings, *(line(*each) for each in data["rows"].items())])


def rabbitmq(data):
    bare, rows = data["ceilings"]["holding one"], data["rows"]
    rates = {
        "A bare consumer that only acknowledges, holding two": data["ceilings"]["holding two"],
        "Dramatiq directly, holding two": rate(rows["Dramatiq, RabbitMQ"], "direct", "drain"),
        "The bare consumer, holding one": bare,
        "unijob on Celery, holding one": rate(rows["Celery, RabbitMQ"], "ours", "drain"),
        "unijob on Dramatiq, holding one": rate(rows["Dramatiq, RabbitMQ"], "ours", "drain"),
    }
    lines = [[name, f"{1e6 / each:.0f}", f"{each / bare:.2f}"] for name, each in rates.items()]
    return markdown_table([["Consumer", "µs a message", "Rate over the bare one's that holds one"], *lines])


def progress(before, now):
    """For the terminal: this run's tables, and its draining beside that of the results that it replaces."""
    lines = []
    for view, key in [("URL", "rows"), ("attached", "attached")]:
        for title, row in now[key].items():
            cells = [_change(before[key][title], row, measure) for measure in ("drain", "drain_16")]
            of_bare = rate(row, "ours", "drain") / now["ceilings"]["holding one"]
            lines.append([title, view, *cells, f"{of_bare:.2f}" if (row["broker"], view) == ("amqp", "URL") else ""])
    headings = ["Set-up", "View", MEASURES["drain"], MEASURES["drain_16"], "Of the bare consumer that holds one"]
    tables = {
        "From a URL": throughput(now),
        "Attached": attached(now),
        "Before and now": markdown_table([headings, *lines]),
    }
    return "\n".join(f"{title}\n\n{table}" for title, table in tables.items())


def _change(before, now, measure):
    old, new = median(ratios(before, measure)), median(ratios(now, measure))
    rates = " to ".join(f"{rate(row, 'ours', measure):,.0f}" for row in (before, now))
    return f"{old:.2f} to {new:.2f} of stock ({new / old:.2f} times); {rates} a second"


def many_queues(data):
    return _costs(data.get("many_queues", []))


def costs(data):
    return _costs(data.get("costs", []))


def _costs(rows):
    def line(row):
        (_, base), (_, other) = row["base"], row["other"]
        figures = [f"{label}: {_figure(figure)}" for label, figure in (row["base"], row["other"])]
        return [row["case"], row["unit"], *figures, f"**{other / base:.2f}**" if base > 0 else ""]

    return markdown_table([["Case", "Measured in", "Base", "Compared with it", "Ratio"], *map(line, rows)])


def _figure(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def imports(data):
    return markdown_table([list(data["imports"]), [f"{each:.0f} ms" for each in data["imports"].values()]])


def scale(data):
    headings = ["Set-up", "Backlog of 100,000", "Beside 100,000 delayed and 100,000 parked", "Worker's growth"]
    lines = [
        [title, f"{row['backlog_ratio']:.2f}", f"{row['beside_ratio']:.2f}", f"{row['worker_growth_mib']:.1f} MiB"]
        for title, row in data["scale"]["rows"].items()
    ]
    grown = f"grew by {data['scale']['producer_growth_mib']:.1f} MiB"
    return f"{markdown_table([headings, *lines])}\nOver a generator of a million jobs, the producer {grown}.\n"


def moves(data):
    lines = [
        [title, f"{took:.0f} s", f"{small:.0f} MiB", f"{large:.0f} MiB"]
        for title, ((_, small), (took, large)) in data["scale"]["moves"].items()
    ]
    return markdown_table([["Move", "100,000 jobs", "Peak memory for 10,000", "And for 100,000"], *lines])


def outbox(data):
    rows = [
        [name, f"{each['without']:.0f}", f"{each['with']:.0f}", f"{each['with'] / each['without']:.1f}"]
        for name, each in data["outbox"].items()
    ]
    return markdown_table([["Database", "µs without", "µs with", "Ratio"], *rows])


def rates(data):
    columns = list(next(iter(data["rates"].values())))
    lines = [
        [title, *(f"{row[each]['share']:.0%}; {row[each]['most']}" if each in row else "" for each in columns)]
        for title, row in data["rates"].items()
    ]
    return markdown_table([["Set-up", *columns], *lines])


def chords(data):
    names = {"ours": "unijob, on `celery+redis://`", "direct": "Celery's chord, on Redis"}
    lines = [[names[side], *(f"{each:.1f} s" for each in times)] for side, times in data["chords"].items()]
    return markdown_table([["", "1,000 members", "10,000 members"], *lines])


def machine(data):
    return (
        f"Measured on {data['date']}, on {data['machine']}, with Python {data['python']} and the matrix's versions.\n"
    )


def rendered(data, page):
    return filled(page, globals(), data)


def rewrite(data):
    for page in PAGES:
        page.write_text(rendered(data, page))

"""The benchmark's results as the tables of docs/performance.md, each between two comments that name it."""

import re
from pathlib import Path
from statistics import geometric_mean, median

from unijob._matrix.speed import MEASURES, rate, ratios
from unijob._matrix.tables import markdown_table

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"


def throughput(data):
    def cell(row, measure):
        each = ratios(row, measure)
        rates = " / ".join(f"{rate(row, side, measure):,.0f}" for side in ("ours", "direct"))
        return f"**{median(each):.2f}** ({min(each):.2f} to {max(each):.2f}); {rates}"

    rows = data["rows"]
    means = [geometric_mean(median(ratios(row, measure)) for row in rows.values()) for measure in MEASURES]
    lines = [[title, *(cell(row, measure) for measure in MEASURES)] for title, row in rows.items()]
    return markdown_table(
        [["Set-up", *MEASURES.values()], *lines, ["Geometric mean", *(f"**{n:.2f}**" for n in means)]]
    )


def attached(data):
    return throughput({"rows": data["attached"]})


def bulk_and_idle(data):
    def line(title, row):
        ceiling, idle = data["ceilings"][row["broker"]], data["idle"][title]
        share = f"{rate(row, 'ours', 'bulk') / ceiling:.0%} of {ceiling:,.0f}"
        return [title, share, f"{idle['start_ms']:.0f} ms", f"{idle['idle_cpu']:.1f}%"]

    headings = ["Set-up", "Bulk, against a bare client", "An idle worker starts a job in", "And uses of a core"]
    return markdown_table([headings, *(line(*each) for each in data["rows"].items())])


def rabbitmq(data):
    row = data["rows"]["Dramatiq, RabbitMQ"]
    rates = {
        "A bare consumer that only acknowledges, holding two": data["ceilings"]["holding two"],
        "Dramatiq directly, holding two": rate(row, "direct", "drain"),
        "The bare consumer, holding one": data["ceilings"]["holding one"],
        "unijob on Dramatiq, holding one": rate(row, "ours", "drain"),
    }
    return markdown_table(
        [["Consumer", "µs a message"], *([name, f"{1e6 / each:.0f}"] for name, each in rates.items())]
    )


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


def rendered(data):
    return re.sub(
        r"(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{globals()[found[2]](data)}\n{found[3]}",
        PAGE.read_text(),
        flags=re.DOTALL,
    )


def rewrite(data):
    PAGE.write_text(rendered(data))

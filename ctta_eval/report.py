"""Turn result files into tables: one for each protocol, with mean and deviation over seeds.

python -m ctta_eval.report results --format latex
"""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ctta_eval import files, results, terminal
from ctta_eval.markup import FORMATS, Best, Table
from ctta_eval.results import SHORT, Result, by_run, mean, mean_score, scored
lazy from ctta_eval import figures

METRICS = {"error": "Error", "accuracy": "Accuracy", "mIoU": "mIoU"}
CITYSCAPES = (
    "road", "sidewalk", "building", "wall", "fence", "pole", "light", "sign", "vegetation",
    "terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle",
)  # fmt: skip


def cell(values: Iterable[float | None], spread: bool = False, style: str = "z.1f") -> str:
    if not (known := [value for value in values if value is not None]):
        return "-"
    deviation = f" ± {statistics.stdev(known):.1f}" if spread and len(known) > 1 else ""
    return f"{statistics.fmean(known):{style}}{deviation}"


def mark_best(rows: list[list[str]], picks: list[Callable]) -> None:
    """`picks` has min or max for each column after the names."""
    for j, pick in enumerate(picks, 1):
        values = {i: float(row[j].split()[0]) for i, row in enumerate(rows) if row[j] != "-"}
        best = pick(values.values(), default=None)
        for i in (i for i, value in values.items() if value == best and len(values) > 1):
            rows[i][j] = Best(rows[i][j])


def by_domain(columns: Iterable[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    found = defaultdict(list)
    for column in columns:
        found[column["domain"]].append(column)
    return found


def domain_names(result: Result) -> list[str]:
    protocol = result["protocol"]
    if protocol["stream"] == "mixed":
        return list(dict.fromkeys(name for name, *_ in protocol["domains"]))
    return [column["domain"] for column in scored(result, 1)]


def caption(quantity: str, protocol: dict[str, Any]) -> str:
    model, counts = protocol["model"], sorted({count for _, count, _ in protocol["domains"]})
    images = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    stream = results.stream_words(protocol)
    return (
        f"{quantity} on {protocol['data']}; {images} images a domain; {stream}; "
        f"{model['name']} at {model['size']} px, weights {model['weights'][:8]}, "
        + (f"code {model['code'][:6]}, " if "code" in model else "")
        + f"input mean {model['mean'][0]:.2f}"
    )


def domain_table(group: list[Result]) -> Table:
    protocol, names = group[0]["protocol"], domain_names(group[0])
    sources = [r for r in group if r["method"] == "source"]
    sign, better = (-1, min) if protocol["metric"] == "error" else (1, max)

    def row(name: str, seeds: list[Result], turn: int) -> list[str]:
        columns = by_domain(c for r in seeds for c in scored(r, turn))
        means, source = [mean_score(r, turn) for r in seeds], results.source_for(seeds[0], sources)
        before, after = mean_score(source, turn) if source else None, mean(means)
        gain = None if before is None or after is None else sign * (after - before)
        cells = [cell(c["score"] for c in columns[domain]) for domain in names]
        cells += [cell(means, spread=True), cell([gain], style="+z.1f")]
        if protocol["probe"]:
            last = turn or protocol["rounds"]  # the probe ends each round
            ends = ([c for c in r["columns"] if c["round"] == last][-1] for r in seeds)
            cells.append(cell(column["score"] for column in ends))
        name += f", {len(seeds)} seeds" * (len(seeds) > 1) + f", round {turn}" * bool(turn)
        return [name, *cells]

    rows, whole = [], []
    for name, seeds in by_run(group).items():
        if protocol["rounds"] > 1 and seeds[0]["method"] != "source":
            rows += [row(name, seeds, turn) for turn in range(1, protocol["rounds"] + 1)]
        rows.append(row(name, seeds, 0))
        if seeds[0]["method"] != "oracle":  # it sees the labels, so it does not compete
            whole.append(rows[-1])
    extra = ["Gain", "Clean"] if protocol["probe"] else ["Gain"]
    mark_best(whole, [*[better] * (len(names) + 1), *[max, better][: len(extra)]])
    quoted = [
        [f"{name} (quoted)", *(values or ["-"] * len(names)), centre, *["-"] * len(extra)]
        for name, values, centre in published(protocol)
    ]
    head = ["Method", *(SHORT.get(name, name) for name in names), "Mean", *extra]
    return Table(caption(f"{METRICS[protocol['metric']]} (%)", protocol), head, rows, quoted)


def published(protocol: dict[str, Any]) -> list[tuple[str, list[str], str]]:
    """The papers' rows for exactly this protocol."""
    if not protocol["published"] or protocol["order"]:
        return []
    key = f"{protocol['published']}/{protocol['metric']}"
    key += f"/adapt-on-{protocol['adapt_on']}" * bool(protocol["adapt_on"])
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["protocol"] == key]
    return [(f"{r['method']}, {r['source']}", r["domains"].split(), r["mean"]) for r in rows]


def estimate_table(group: list[Result]) -> Table:
    """What each wrapper made of each domain. Where it finds no shift, it stands back."""
    names, rows = list(dict.fromkeys(name for name, *_ in group[0]["protocol"]["domains"])), []
    for name, seeds in by_run(group).items():
        columns = by_domain(c for r in seeds for c in r["columns"])
        for key in dict.fromkeys(key for c in seeds[0]["columns"] for key in c["estimates"]):
            values = ([c["estimates"].get(key) for c in columns[domain]] for domain in names)
            rows.append([f"{name}: {key}", *(cell(each, style=".2f") for each in values)])
    title = caption("Each method's own mean estimates (0 to 1)", group[0]["protocol"])
    return Table(title, ["Estimate", *(SHORT.get(name, name) for name in names)], rows)


def class_table(group: list[Result]) -> Table:
    """Each class's IoU, averaged over domains, rounds and seeds."""
    protocol, rows = group[0]["protocol"], []
    for name, seeds in by_run(group).items() if protocol["metric"] == "mIoU" else []:
        ious = (c["iou"] for r in seeds for c in scored(r) if "iou" in c)
        rows.append([name, *map(cell, zip(*ious, strict=True))])
    count = len(rows[0]) - 1 if rows else 0
    names = protocol["classes"] or (CITYSCAPES if count == len(CITYSCAPES) else range(count))
    shown = [j for j in range(count + 1) if any(row[j] != "-" for row in rows)]
    head, *rows = ([row[j] for j in shown] for row in (["Method", *map(str, names)], *rows))
    mark_best(rows, [max] * (len(head) - 1))
    return Table(caption("IoU (%)", protocol), head, rows)


def cost_table(group: list[Result]) -> Table:
    def costs(r: Result) -> list[float | None]:
        outside = 100 - 100 * r["method_seconds"] / r["seconds"]
        trained = r["trained"] and r["trained"] / 1e3
        return [mean_score(r), r["seconds"], outside, r["peak_bytes"] / 1e9 or None, trained]

    head = ["Method", "Mean", "Seconds", "Outside the method (%)", "Peak GB", "Trained (thousands)"]
    runs = by_run(group).items()
    rows = [[name, *map(cell, zip(*map(costs, seeds), strict=True))] for name, seeds in runs]
    return Table(caption("Cost", group[0]["protocol"]), head, rows)


VIEWS = {
    "domains": domain_table,
    "estimates": estimate_table,
    "classes": class_table,
    "cost": cost_table,
}


def render(found: list[Result], style: str = "markdown", *views: str) -> str:
    """The views that these results have anything for."""
    tables = (VIEWS[v](group) for group in results.by_protocol(found) for v in views or ["domains"])
    return "\n".join(FORMATS[style](table) for table in tables if table.rows)


def warn(found: list[Result]) -> None:
    groups = results.by_protocol(found)
    for text in dict.fromkeys(text for group in groups for text in results.collapses(group)):
        files.note(f"warning: {text}")


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags = terminal.Parser(description=__doc__)
    add = flags.add_argument
    add("paths", nargs="+", type=terminal.existing, help="result files, or their folders")
    add("--format", choices=FORMATS, default="markdown", help="of the tables")
    add("--view", choices=VIEWS, default="domains", help="what they hold")
    add("--curve", type=Path, metavar="FILE", help="draw error along the stream, as .png or .pdf")
    add("--figures", type=Path, metavar="FOLDER", help="draw all figures that the results allow")
    args = flags.parse_args(argv)
    paths = [f for p in args.paths for f in (sorted(p.glob("[!.]*.json")) if p.is_dir() else [p])]
    if not (found := [results.read(path) for path in paths]):
        raise ValueError(f"found no result files in {args.paths[0]}")
    if args.curve or args.figures:
        terminal.require("matplotlib", "Figures")
    if not (text := render(found, args.format, args.view)):
        raise ValueError(f"these results hold nothing for --view {args.view}")
    print(text)
    warn(found)
    if args.curve:
        figures.save(figures.curve(found), args.curve)
    if args.figures:
        figures.draw(found, args.figures)


if __name__ == "__main__":
    main()

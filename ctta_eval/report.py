"""Turn result files into tables: one for each protocol, with mean and deviation over seeds.

python -m ctta_eval.report results --format latex
"""

import csv
import io
import json
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ctta_eval import cli

FORMAT = 1  # of result, state and saved-model files
SHORT = {
    "gaussian_noise": "gauss", "shot_noise": "shot", "impulse_noise": "impul",
    "defocus_blur": "defoc", "glass_blur": "glass", "motion_blur": "motion", "zoom_blur": "zoom",
    "brightness": "bright", "contrast": "contr", "elastic_transform": "elast", "pixelate": "pixel",
    "jpeg_compression": "jpeg",
}  # fmt: skip
CITYSCAPES = (
    "road", "sidewalk", "building", "wall", "fence", "pole", "light", "sign", "vegetation",
    "terrain", "sky", "person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle",
)  # fmt: skip
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
         "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
         "±": r"$\pm$"} | {c: "\\" + c for c in "&%$#_{}"}  # fmt: skip

Result = dict[str, Any]
Table = list[list[str]]  # the first row and the first column hold names


def versioned(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError(f"{path} was not written by an eval script")
    if content["format"] != FORMAT:
        raise ValueError(f"{path} has format {content['format']}; this release reads {FORMAT}")
    return content


def read(path: Path) -> Result:
    try:
        return versioned(json.loads(path.read_bytes()), path)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a result file: {error}") from error


def label(result: Result) -> str:
    notes = [result["recipe"]] * (result["recipe"] != "published")
    notes += [f"{key}={value}" for key, value in result["settings"].items()]
    return f"{result['method']} ({', '.join(notes)})" if notes else result["method"]


def grouped(results: Iterable[Result], *keys: str) -> list[list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(json.dumps([result[key] for key in keys], sort_keys=True), []).append(
            result
        )
    return list(groups.values())


def by_run(results: list[Result]) -> dict[str, list[Result]]:
    """Runs that differ only in their seed, under a label that tells them from the others."""
    flat = [
        r | {"unseeded": r["config"] | {"seed": 0}, "precision": r["config"]["precision"]}
        for r in results
    ]
    rows = {}
    for group in sorted(
        grouped(flat, "method", "unseeded", "batch_size", "code"),
        key=lambda g: g[0]["method"] != "source",
    ):
        first = group[0]
        name = label(first)
        for key, peers in (
            ("batch_size", flat),
            ("precision", flat),
            ("code", [r for r in flat if label(r) == name]),
        ):
            if len({r[key] for r in peers}) > 1:
                name += f", {key.replace('_', ' ')} {first[key]}"
        name += ", compiled" * first["config"]["compile"]
        rows[name] = list({r["config"]["seed"]: r for r in group}.values())
    return rows


def scored(result: Result, turn: int = 0) -> dict[tuple[int, str], float | None]:
    """The columns that count towards the mean, in one round or in all."""
    role = "frozen" if result["protocol"]["adapt_on"] else "adapt"
    columns = [c for c in result["columns"] if c["role"] == role and turn in (0, c["round"])]
    return {(c["round"], c["domain"]): c["score"] for c in columns}


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def cell(values: Sequence[float | None], spread: bool = False, sign: str = "") -> str:
    if not (known := [value for value in values if value is not None]):
        return "-"
    deviation = f" ± {statistics.stdev(known):.1f}" if spread and len(known) > 1 else ""
    return f"{statistics.fmean(known):{sign}.1f}{deviation}"


def domain_table(results: list[Result]) -> Table:
    protocol, runs = results[0]["protocol"], by_run(results)
    names = [name for _, name in scored(results[0], 1)]
    if protocol["stream"] == "mixed":
        names = list(dict.fromkeys(name for name, *_ in protocol["domains"]))
    source = next((r for r in results if r["method"] == "source"), None)
    turns = [*range(1, protocol["rounds"] + 1), 0] if protocol["rounds"] > 1 else [0]
    table = [
        [
            "method",
            *(SHORT.get(n, n) for n in names),
            "mean",
            "gain",
            *["clean"] * bool(protocol["probe"]),
        ]
    ]
    for name, seeds in runs.items():
        for turn in [0] if seeds[0]["method"] == "source" else turns:
            scores = [scored(r, turn) for r in seeds]
            row = [
                name + f", {len(seeds)} seeds" * (len(seeds) > 1) + f", round {turn}" * bool(turn)
            ]
            row += [cell([v for s in scores for (_, d), v in s.items() if d == n]) for n in names]
            means = [mean(s.values()) for s in scores]
            base = mean(scored(source, turn).values()) if source else None
            sign = -1 if protocol["metric"] == "error" else 1
            gain = mean(sign * (m - base) for m in means if m is not None and base is not None)
            row += [cell(means, spread=True), cell([gain], sign="+")]
            if protocol["probe"]:
                probes = (
                    [c for c in r["columns"] if c["role"] == "probe" and turn in (0, c["round"])]
                    for r in seeds
                )
                row.append(cell([columns[-1]["score"] for columns in probes]))
            table.append(row)
    for name, values, centre in published(protocol):
        padding = ["-"] * (len(table[0]) - len(names) - 2)
        table.append([f"{name} (quoted)", *(values or ["-"] * len(names)), centre, *padding])
    return table


def published(protocol: dict[str, Any]) -> list[tuple[str, list[str], str]]:
    """The papers' rows for exactly this protocol."""
    key = (
        f"{protocol['published']}/{protocol['metric']}"
        + f"/adapt-on-{protocol['adapt_on']}" * bool(protocol["adapt_on"])
    )
    with Path(__file__).with_name("published.csv").open(encoding="utf-8") as file:
        rows = [
            row for row in csv.DictReader(file) if row["protocol"] == key and not protocol["order"]
        ]
    return [
        (f"{row['method']}, {row['source']}", row["domains"].split(), row["mean"]) for row in rows
    ]


def class_table(results: list[Result]) -> Table:
    """Each class's IoU, averaged over domains, rounds and seeds."""
    if results[0]["protocol"]["metric"] != "mIoU":
        raise ValueError("only segmentation results have a score for each class")
    ious = {
        name: list(
            zip(
                *(
                    c["iou"]
                    for r in seeds
                    for c in r["columns"]
                    if c["role"] != "probe" and "iou" in c
                ),
                strict=True,
            )
        )
        for name, seeds in by_run(results).items()
    }
    count = len(next(iter(ious.values())))
    names = CITYSCAPES if count == len(CITYSCAPES) else [str(i) for i in range(count)]
    shown = [i for i in range(count) if any(mean(row[i]) is not None for row in ious.values())]
    return [
        ["IoU", *(names[i] for i in shown)],
        *([name, *(cell(row[i]) for i in shown)] for name, row in ious.items()),
    ]


def cost_table(results: list[Result]) -> Table:
    table = [
        ["method", "mean", "seconds", "outside the method %", "peak GB", "trained (thousands)"]
    ]
    for name, seeds in by_run(results).items():
        rows = [
            (
                mean(scored(r).values()),
                r["seconds"],
                100 - 100 * r["method_seconds"] / r["seconds"],
                r["peak_bytes"] / 1e9 or None,
                r["trained"] / 1e3,
            )
            for r in seeds
        ]
        table.append([name, *(cell(column) for column in zip(*rows, strict=True))])
    return table


VIEWS = {"domains": domain_table, "classes": class_table, "cost": cost_table}


def caption(protocol: dict[str, Any]) -> str:
    model, counts = protocol["model"], sorted({count for _, count, _ in protocol["domains"]})
    images = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
    stream = f"{protocol['stream']} stream" + f", order {protocol['order']}" * bool(
        protocol["order"]
    )
    stream += f", frozen after {protocol['adapt_on']} domains" * bool(protocol["adapt_on"])
    return (
        f"{protocol['metric']} (%) on {protocol['data']}; {images} images a domain; {stream}; "
        f"{model['name']} at {model['size']} px, weights {model['weights'][:8]}, "
        f"input mean {model['mean'][0]:.2f}"
    )


def csv_text(text: str) -> str:
    """Keep a spreadsheet from reading a name as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def layout(title: str, table: Table, style: str) -> str:
    def escape(text: str) -> str:
        text = " ".join(text.split())
        if style == "latex":
            return "".join(LATEX.get(c, c) for c in text)
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    if style == "csv":
        out = io.StringIO()
        rows = [
            [csv_text(c) if 0 in (i, j) else c for j, c in enumerate(row)]
            for i, row in enumerate(table)
        ]
        csv.writer(out, lineterminator="\n").writerows([[title], *rows])
        return out.getvalue()
    table = [[escape(text) for text in row] for row in table]
    if style == "latex":
        head, *body = (" & ".join(row) + r" \\" for row in table)
        start = rf"\begin{{table*}}\caption{{{escape(title)}}}"
        start += rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
        return "\n".join([start, head, r"\hline", *body, r"\end{tabular}\end{table*}", ""])
    widths = [max(*map(len, column), 3) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = (
        [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=False)]
        for row in table
    )
    return "\n".join([escape(title), "", *(f"| {' | '.join(row)} |" for row in padded), ""])


def render(results: list[Result], style: str = "markdown", view: str = "domains") -> str:
    groups = grouped(results, "protocol")
    return "\n".join(layout(caption(g[0]["protocol"]), VIEWS[view](g), style) for g in groups)


def main(argv: list[str] | None = None) -> None:
    flags = cli.Parser(description=__doc__)
    flags.add_argument("paths", nargs="+", type=cli.existing, help="result files, or their folders")
    flags.add_argument("--format", choices=["markdown", "latex", "csv"], default="markdown")
    flags.add_argument("--view", choices=VIEWS, default="domains")
    flags.add_argument("--curve", type=Path, metavar="PNG", help="also draw error along the stream")
    args = flags.parse_args(argv)
    with cli.plain_errors():
        paths = [
            f for p in args.paths for f in (sorted(p.glob("[!.]*.json")) if p.is_dir() else [p])
        ]
        if not (results := [read(path) for path in paths]):
            raise ValueError(f"found no result files in {args.paths[0]}")
        print(render(results, args.format, args.view))
        if args.curve:
            from ctta_eval import figures

            figures.curve(results).savefig(args.curve)


if __name__ == "__main__":
    main()

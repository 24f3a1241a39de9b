"""The papers' figures, from result files and the arrays that are stored beside them."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ctta_eval import files, results
from ctta_eval.results import Result
from ctta_eval.streams import IGNORE

SMOOTHING = 3  # points of a curve
MOST_TICKS = 60

type Arrays = dict[str, np.ndarray]
type Rows = dict[str, list[np.ndarray]]


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=150, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain(name: str) -> str:
    return results.SHORT.get(name, name).replace("$", r"\$")


def styles(names: list[str]) -> dict[str, dict[str, Any]]:
    """The source is grey. Beyond nine colours, the line and the marker change."""
    colours = [colormaps["tab10"](i) for i in (0, 1, 2, 3, 4, 5, 6, 8, 9)]
    looks = itertools.cycle(itertools.product(zip(("-", ":", "-."), "os^", strict=True), colours))
    found = {}
    for name in names:
        (line, mark), colour = (("--", "x"), "0.45") if name.startswith("Source") else next(looks)
        found[name] = {"color": colour, "linestyle": line, "marker": mark, "label": plain(name)}
    return found


def legend_below(figure: Figure) -> None:
    """Outside the axes, in as many columns as fit. The figure grows to hold it."""
    lines = {str(line.get_label()): line for axis in figure.axes for line in axis.lines}
    handles, names = list(lines.values()), list(lines)
    width, height = figure.get_size_inches()
    columns = max(1, min(len(names), int(width / (0.7 + 0.085 * max(map(len, names))))))
    figure.set_size_inches(width, height + 0.22 * -(-len(names) // columns))
    figure.legend(handles, names, loc="outside lower center", ncols=columns, frameon=False)


def name_ticks(axis: Any, places: Any, names: list[str]) -> None:
    every = -(-len(names) // MOST_TICKS)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    upright = {"rotation": 90, "fontsize": 8} if len(names) > 20 else slant
    axis.set_xticks(places[::every], [plain(name) for name in names[::every]], **upright)


def curve(found: list[Result]) -> Figure:
    """Error along the stream, averaged over seeds: a panel for each protocol."""
    groups = results.by_protocol(found)
    runs = [results.by_run(group) for group in groups]
    figure, axes = panels(len(groups), 1, 8, 3.4)
    looks = styles(list(dict.fromkeys(name for group in runs for name in group)))
    for group, named, (axis,) in zip(groups, runs, axes, strict=True):
        for name, seeds in named.items():
            hits, labels, images = np.mean([r["curve"] for r in seeds], 0).T
            window, known = np.ones(min(SMOOTHING, len(hits))), labels > 0
            hits, labels = (np.convolve(v, window, "same")[known] for v in (hits, labels))
            places, look = (images.cumsum() - images / 2)[known], looks[name] | {"marker": ""}
            axis.plot(places, 100 - 100 * hits / labels, **look)
        protocol = group[0]["protocol"]
        columns = [c for c in group[0]["columns"] if c["role"] != "probe"]
        edges = np.cumsum([0, *(c["images"] for c in columns)])
        if protocol["stream"] == "mixed":
            axis.set_xlabel("images")
        else:
            name_ticks(axis, (edges[1:] + edges[:-1]) / 2, [c["domain"] for c in columns])
            axis.set_xticks(edges, minor=True)
            axis.grid(axis="x", which="minor", color="0.88")
            axis.tick_params(axis="x", which="both", length=0)
        quantity = "pixel error (%)" if protocol["metric"] == "mIoU" else "error (%)"
        axis.set(xlim=(0, edges[-1]), ylim=(0, None), ylabel=quantity)
        title = f"{protocol['data']}; {results.stream_words(protocol)}"
        axis.set_title(plain(title), loc="left", fontsize=10, wrap=True)
    legend_below(figure)
    return figure


def cost(runs: dict[str, tuple[Result, Arrays]]) -> Figure:
    """MoASE++ Fig. 7."""
    figure, (axes,) = panels(1, 3, 2.7, 2.8)
    titles = "GFLOPs an image", "peak memory (GB)", "trained weights (millions)"
    for (result, arrays), look in zip(runs.values(), styles(list(runs)).values(), strict=True):
        trained = np.nan if result["trained"] is None else result["trained"]
        costs = arrays["flops"] / 1e9, result["peak_bytes"] / 1e9, trained / 1e6
        for axis, title, value in zip(axes, titles, costs, strict=True):
            axis.plot(value, results.mean_score(result), alpha=0.8, **look | {"linestyle": ""})
            axis.set(xlabel=title)
            axis.locator_params(axis="x", nbins=4)
    axes[0].set_ylabel(f"{result['protocol']['metric']} (%)")
    legend_below(figure)
    return figure


def shift(runs: dict[str, tuple[Result, Arrays]]) -> Figure:
    """MoASE++ Fig. 5."""
    figure, ((left, right),) = panels(1, 2, 4.4, 3.4)
    for (_, arrays), look in zip(runs.values(), styles(list(runs)).values(), strict=True):
        if "shift/js" in arrays:
            left.plot(np.arange(len(arrays["shift/js"])) + 1, arrays["shift/js"], ms=4, **look)
            right.plot(arrays["shift/spread"], ms=4, **look)
    left.set_ylabel("JS divergence from\nthe previous domain")
    right.set_ylabel("intra-class distance")
    for axis in (left, right):
        name_ticks(axis, range(len(arrays["domains"])), arrays["domains"].tolist())
    legend_below(figure)
    return figure


def routing(arrays: Arrays) -> Figure:
    """MoASE++ Fig. 10."""
    weights, top = arrays["routing/weights"], arrays["routing/top"]  # (domains, E), (E,)
    figure, ((axis,),) = panels(1, 1, 7, 2.2 + 0.2 * len(top))
    even = 1 / len(top)
    reach = np.abs(weights - even).max() + 1e-4
    image = axis.imshow(weights.T, "RdBu_r", vmin=even - reach, vmax=even + reach, aspect="auto")
    name_ticks(axis, range(len(weights)), arrays["domains"].tolist())
    experts = [f"expert {i} ({'high' if high else 'low'})" for i, high in enumerate(top, 1)]
    axis.set_yticks(range(len(top)), experts)
    figure.colorbar(image, label="mean routing weight")
    return figure


def bank(arrays: Arrays) -> Figure:
    filled = arrays["bank/filled"]  # (C, V)
    figure, ((axis,),) = panels(1, 1, 5.5, 4.2)
    colours = colormaps["tab10" if len(filled) <= 10 else "turbo"].resampled(len(filled))
    limits = {"vmin": -0.5, "vmax": len(filled) - 0.5}
    dots = axis.scatter(*arrays["bank/points"].T, c=filled.nonzero()[0], cmap=colours, **limits)
    figure.colorbar(dots, label="predicted class", ticks=MaxNLocator(integer=True))
    axis.set_title(f"The bank: {filled.sum()} of {filled.size} slots filled", fontsize=10)
    axis.set(xlabel="first principal component", ylabel="second principal component")
    return figure


def rows_of(arrays: Arrays, figure: str) -> Rows:
    rows = defaultdict(list)
    for key, array in arrays.items():
        if key.startswith(f"{figure}/"):
            rows[key.split("/")[1]].append(array)
    return rows


def gallery(arrays: Arrays, rows: Rows) -> Figure:
    """A column for each example: its image, and below it these rows."""
    rows = rows_of(arrays, "images") | rows
    height, width, _ = rows["image"][0].shape
    figure, axes = panels(len(rows), len(rows["image"]), 0.1 + 1.5 * width / height, 1.6)
    for (title, images), row in zip(rows.items(), axes, strict=True):
        for image, axis in zip(images, row, strict=True):
            axis.imshow(image.clip(0, 1), interpolation="nearest")
            axis.set(xticks=[], yticks=[])
        row[0].set_ylabel(textwrap.fill(plain(title), 16), fontsize=9)
    for name, axis in zip(arrays["examples"], axes[0], strict=True):
        axis.set_title(plain(name), fontsize=10)
    return figure


def overlay(image: np.ndarray, heat: np.ndarray) -> np.ndarray:
    return (image + colormaps["jet"](heat)[..., :3]) / 2


def blank_out(image: np.ndarray, kept: np.ndarray) -> np.ndarray:
    return image * kept[..., None]


def paint(labels: np.ndarray) -> np.ndarray:
    return colormaps["tab20"](labels % 20)[..., :3] * (labels != IGNORE)[..., None]


def of_models(group: list[Result]) -> Iterator[tuple[str, Figure]]:
    """The figures of one protocol's adapted models, for the runs whose arrays were stored."""
    runs: dict[str, tuple[Result, Arrays]] = {}
    for name, seeds in results.by_run(group).items():
        for result in seeds:
            if name not in runs and (path := result["path"].with_suffix(".npz")).exists():
                with np.load(path) as file:
                    runs[name] = result, dict(file)
    scenes: Rows = {}
    for name, (result, arrays) in runs.items():
        stem, images = result["path"].stem, rows_of(arrays, "images")["image"]
        if "routing/top" in arrays:
            yield f"{stem}-routing", routing(arrays)
        if "bank/points" in arrays:
            yield f"{stem}-bank", bank(arrays)
        for kind, blend in (("cam", overlay), ("masks", blank_out)):
            parts = rows_of(arrays, kind).items()
            if rows := {title: list(map(blend, images, row, strict=True)) for title, row in parts}:
                yield f"{stem}-{kind}", gallery(arrays, rows)
        if maps := rows_of(arrays, "scenes"):
            scenes["truth"] = list(map(paint, maps["truth"]))
            scenes[name] = list(map(paint, maps["predicted"]))
    if scenes:
        yield "scenes", gallery(arrays, scenes)
    if any("shift/js" in arrays for _, arrays in runs.values()):
        yield "shift", shift(runs)
    if runs and results.mean_score(group[0]) is not None:
        yield "cost", cost(runs)


def save(figure: Figure, path: Path) -> None:
    """With TrueType fonts in a PDF, since journals refuse Type 3."""
    with files.atomic(path) as part, rc_context({"pdf.fonttype": 42}):
        figure.savefig(part, format=path.suffix[1:] or "png")


def draw(found: list[Result], folder: Path) -> None:
    """Every figure as PNG and PDF. A second protocol's get a number."""
    labelled = [result for result in found if results.mean_score(result) is not None]
    drawn = {"curve": curve(labelled)} if labelled else {}
    for number, group in enumerate(results.by_protocol(found), 1):
        for title, figure in of_models(group):
            drawn[f"{title}-{number}" if title in drawn else title] = figure
    for (title, figure), suffix in itertools.product(drawn.items(), ("png", "pdf")):
        save(figure, folder / f"{title}.{suffix}")

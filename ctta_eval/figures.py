"""The papers' figures, drawn from a command's results and its adapted models."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import d_align
import data
import moase_pp
from ctta_eval import analysis, loop, report
from ctta_eval.runs import Run
from ctta_eval.task import Task

try:
    from matplotlib import colormaps
    from matplotlib.figure import Figure
except ImportError as error:
    raise ValueError("figures need one more package: pip install matplotlib") from error

SAMPLE = 200  # images a domain
Images = list[np.ndarray]


def panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), dpi=130, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def plain(name: str) -> str:
    return report.SHORT.get(name, name).replace("$", r"\$")


def curve(results: list[report.Result]) -> Figure:
    """Error along the stream, averaged over seeds: a panel for each protocol."""
    groups = report.grouped(results, "protocol")
    figure, axes = panels(len(groups), 1, 10, 3.6)
    for group, (axis,) in zip(groups, axes, strict=True):
        for name, seeds in report.by_run(group).items():
            hits, labels, images = np.mean([r["curve"] for r in seeds], 0).T
            window, known = np.ones(min(3, len(hits))), labels > 0
            hits, labels = (np.convolve(v, window, "same")[known] for v in (hits, labels))
            style = {"color": "0.45", "linestyle": "--"} if seeds[0]["method"] == "source" else {}
            axis.plot(
                (images.cumsum() - images / 2)[known],
                100 - 100 * hits / labels,
                label=plain(name),
                **style,
            )
        protocol, columns = (
            group[0]["protocol"],
            [c for c in group[0]["columns"] if c["role"] != "probe"],
        )
        edges = np.cumsum([0, *(c["images"] for c in columns)])
        if protocol["stream"] != "mixed":
            axis.set_xticks(
                (edges[1:] + edges[:-1]) / 2,
                [plain(c["domain"]) for c in columns],
                rotation=90 * (len(columns) > 15),
            )
            axis.set_xticks(edges, minor=True)
            axis.grid(axis="x", which="minor", color="0.88")
            axis.tick_params(axis="x", which="both", length=0)
        axis.set(
            xlim=(0, edges[-1]),
            ylim=(0, None),
            ylabel="pixel error (%)" if protocol["metric"] == "mIoU" else "error (%)",
        )
        axis.set_title(plain(protocol["data"]), loc="left")
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def cost(rows: dict[str, dict[str, float]], metric: str) -> Figure:
    """MoASE++ Fig. 7."""
    figure, (axes,) = panels(1, 3, 4, 3.4)
    for axis, key in zip(
        axes, ("GFLOPs an image", "peak memory (GB)", "trained weights (millions)"), strict=True
    ):
        for (name, row), marker in zip(rows.items(), itertools.cycle("os^Dv+x")):
            axis.scatter(row[key], row["score"], marker=marker, alpha=0.8, label=plain(name))
        axis.set(xlabel=key, ylabel=f"{metric} (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def shift(features: dict[str, list[Tensor]], labels: list[Tensor], names: list[str]) -> Figure:
    """MoASE++ Fig. 5."""
    figure, ((left, right),) = panels(1, 2, 6, 3.6)
    for name, domains in features.items():
        left.plot(
            range(1, len(names)),
            list(map(analysis.js_divergence, domains, domains[1:], strict=False)),
            "o-",
        )
        right.plot(
            list(map(analysis.intra_class, domains, labels, strict=False)), "o-", label=plain(name)
        )
    left.set_ylabel("JS divergence from the previous domain")
    right.set_ylabel("intra-class distance")
    for axis in (left, right):
        axis.set_xticks(range(len(names)), names, rotation=90)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def routing(weights: Tensor, top: Tensor, names: list[str]) -> Figure:
    """MoASE++ Fig. 10, from (domains, E) weights."""
    figure, ((axis,),) = panels(1, 1, 8, 3.2)
    even = 1 / len(top)
    reach = (weights - even).abs().max().item() + 1e-4
    image = axis.imshow(
        weights.T.cpu().numpy(), cmap="RdBu_r", vmin=even - reach, vmax=even + reach, aspect="auto"
    )
    axis.set_xticks(range(len(names)), names, rotation=90)
    axis.set_yticks(
        range(len(top)), [f"expert {i + 1} ({'high' if t else 'low'})" for i, t in enumerate(top)]
    )
    figure.colorbar(image, label="mean routing weight")
    return figure


def bank(memory: d_align.Bank) -> Figure:
    filled = memory.scores.isfinite().cpu()
    figure, ((axis,),) = panels(1, 1, 5.5, 4.2)
    if filled.sum() > 2:
        rows = memory.features.cpu()[filled]
        points = (rows - rows.mean(0)) @ torch.linalg.svd(rows - rows.mean(0), full_matrices=False)[
            2
        ][:2].T
        dots = axis.scatter(
            *points.T.numpy(),
            c=filled.nonzero()[:, 0].numpy(),
            cmap="tab10",
            vmin=-0.5,
            vmax=len(filled) - 0.5,
        )
        figure.colorbar(dots, label="predicted class")
    axis.set(
        title=f"The bank: {int(filled.sum())} of {filled.numel()} slots filled",
        xlabel="first principal component",
        ylabel="second",
    )
    return figure


def gallery(rows: dict[str, Images], names: list[str]) -> Figure:
    height, width, _ = next(iter(rows.values()))[0].shape
    figure, axes = panels(len(rows), len(names), 1.9 * width / height, 1.95)
    for (title, images), row in zip(rows.items(), axes, strict=True):
        for image, axis in zip(images, row, strict=True):
            axis.imshow(image.clip(0, 1), interpolation="nearest")
            axis.set(xticks=[], yticks=[])
        row[0].set_ylabel(plain(title), fontsize=9)
    for name, axis in zip(names, axes[0], strict=True):
        axis.set_title(name)
    return figure


def overlay(image: np.ndarray, heat: Tensor) -> np.ndarray:
    return (image + colormaps["jet"](heat.cpu().numpy())[..., :3]) / 2


def paint(labels: Tensor) -> np.ndarray:
    values = labels.cpu().numpy()
    return colormaps["tab20"](values % 20)[..., :3] * (values != data.IGNORE)[..., None]


def activation_maps(
    source: Any, tta: moase_pp.MoASEPP, inputs: list[Tensor], images: Images
) -> dict[str, Images]:
    """MoASE++ Fig. 2 and 9, all rows for the class that the adapted model predicts."""
    top, rows = tta.adapters[0].top, {"image": images}
    labels = [int(tta.predict(x).argmax()) for x in inputs]
    groups = {"source": None, "high experts": top, "low experts": ~top, "all experts": top | ~top}
    for title, experts in groups.items():
        model = source if experts is None else tta.teacher
        heat = [
            analysis.activation_map(model, *pair, experts)
            for pair in zip(inputs, labels, strict=True)
        ]
        rows[title] = list(map(overlay, images, heat, strict=False))
    return rows


def masked_views(tta: d_align.DAlign, inputs: list[Tensor], images: Images) -> dict[str, Images]:
    rows = {"image": images}
    for share in tta.config.masks:
        kept = [analysis.kept_pixels(tta, x, share).cpu().numpy()[..., None] for x in inputs]
        rows[f"{share:.0%} masked"] = list(map(np.multiply, images, kept, strict=False))
    return rows


def batches(task: Task, domain: data.Domain, count: int, size: int) -> list[tuple[Tensor, Tensor]]:
    device = next(task.source.model.parameters()).device
    arrays = map(data.load, data.stream([domain.first(min(count, len(domain)))], size))
    pairs = ([torch.from_numpy(array).to(device) for array in pair] for pair in arrays)
    return [(task.source.pixels(x), y.long()) for x, y in pairs]


def draw(task: Task, runs: list[tuple[Run, report.Result, Path]], out: Path) -> None:
    """Every figure that suits the task and the methods, from the first seed and order of each."""
    source, unique = task.source, dict.fromkeys(d.name for d in task.domains)
    groups = [[d for d in task.domains if d.name == name] for name in unique]
    domains = [group[len(group) // 2] for group in groups]  # a gradual stream's strongest severity
    names, shown = [plain(d.name) for d in domains], slice(None, None, -(-len(domains) // 5))

    def by_domain(read: Callable[[Any, Tensor], Tensor], tta: Any) -> list[Tensor]:
        count, size = (10, 1) if source.dense else (SAMPLE, 50)
        return [
            torch.cat([read(tta, x) for x, _ in batches(task, d, count, size)]) for d in domains
        ]

    examples = [batches(task, d, i + 1, 1)[-1] for i, d in enumerate(domains[shown])]
    inputs = [x for x, _ in examples]
    images = [x[0].permute(1, 2, 0).cpu().numpy() * source.std + source.mean for x in inputs]
    drawn = {"curve": curve([result for _, result, _ in runs])}
    costs, features, scenes = {}, {}, {"image": images}
    for run, result, path in runs:
        if (name := report.label(result)) in costs or not path.exists():  # another machine's run
            continue
        tta = run.build(source)
        tta.load_state_dict(loop.read_state(path, inputs[0].device)["state"])
        if source.dense:
            scenes[name] = [paint(loop.predictions(tta.predict(x), y)[0]) for x, y in examples]
        else:
            features[name] = by_domain(analysis.features, tta)
        if isinstance(tta, moase_pp.MoASEPP) and tta.adapters:
            weights = torch.stack([w.mean(0) for w in by_domain(analysis.routing, tta)])
            drawn[f"{path.stem}-routing"] = routing(weights, tta.adapters[0].top, names)
            if not source.dense:
                rows = activation_maps(source.model, tta, inputs, images)
                drawn[f"{path.stem}-cam"] = gallery(rows, names[shown])
        if isinstance(tta, d_align.DAlign):
            drawn[f"{path.stem}-bank"] = bank(tta.bank)
            if tta.network.masking:
                drawn[f"{path.stem}-masks"] = gallery(
                    masked_views(tta, inputs, images), names[shown]
                )
        x, y = batches(task, domains[0], result["batch_size"], result["batch_size"])[0]
        costs[name] = {
            "score": report.mean(report.scored(result).values()) or np.nan,
            "GFLOPs an image": analysis.step_flops(tta, x, y) / len(x) / 1e9,
            "peak memory (GB)": result["peak_bytes"] / 1e9,
            "trained weights (millions)": result["trained"] / 1e6,
        }
    drawn["cost"] = cost(costs, task.metric)
    if source.dense:
        drawn["scenes"] = gallery(
            scenes | {"truth": [paint(y[0]) for _, y in examples]}, names[shown]
        )
    else:
        drawn["shift"] = shift(
            features, [torch.from_numpy(d.labels[:SAMPLE]) for d in domains], names
        )
    folder = out / f"figures-{data.digest([path.stem for *_, path in runs])[:10]}"
    folder.mkdir(exist_ok=True)
    for title, figure in drawn.items():
        figure.savefig(folder / f"{title}.png")
    print(f"Figures are in {folder}")

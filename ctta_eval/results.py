"""Result files: reading every format, and naming and grouping what they hold."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ctta_eval import files
from ctta_eval.catalogue import METHODS

FORMAT = 2  # of result, state and saved-model files
RECIPES = {"stable": "stable, ours", "paper": "paper"}
SHORT = {
    "gaussian_noise": "gauss", "shot_noise": "shot", "impulse_noise": "impul",
    "defocus_blur": "defoc", "glass_blur": "glass", "motion_blur": "motion", "zoom_blur": "zoom",
    "brightness": "bright", "contrast": "contr", "elastic_transform": "elast", "pixelate": "pixel",
    "jpeg_compression": "jpeg",
}  # fmt: skip
# A collapse gives one class over this share of the predictions, and this much more than is due.
COLLAPSE_SHARE, COLLAPSE_EXCESS = 0.8, 0.4
COLLAPSE_IMAGES = 30  # fewer tell nothing, unless they are scenes

type Result = dict[str, Any]


def versioned(content: Any, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict) or "format" not in content:
        raise ValueError(f"{path} was not written by an eval script")
    if content["format"] not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} has format {content['format']}; this release reads up to {FORMAT}"
        )
    return content


def from_format_1(result: Result) -> Result:
    return result | {
        "format": 2,
        "seed": result["config"]["seed"],
        "reset_alignment": False,
        "protocol": result["protocol"] | {"label_shift": None, "classes": []},
        "columns": [column | {"top": None, "estimates": {}} for column in result["columns"]],
    }


def read(path: Path) -> Result:
    try:
        result = versioned(json.loads(path.read_bytes()), path)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a result file: {error}") from error
    return (from_format_1(result) if result["format"] == 1 else result) | {"path": path}


def write(path: Path, result: Result) -> None:
    with files.atomic(path) as part:
        part.write_text(json.dumps({"format": FORMAT} | result), "utf-8")


def label(result: Result, *more: str) -> str:
    """The method's name, which never stands without its recipe."""
    notes = [RECIPES[result["recipe"]]] if result["recipe"] in RECIPES else []
    notes += ["alignment reset at each domain"] * result["reset_alignment"]
    notes += [*(f"{key}={value}" for key, value in result["settings"].items()), *more]
    name = METHODS.get(result["method"], result["method"].rpartition(":")[2])
    return f"{name} ({', '.join(notes)})" if notes else name


def stream_words(protocol: dict[str, Any]) -> str:
    stream = f"{protocol['stream']} stream"
    if protocol["label_shift"]:
        stream += ", label shift {} {:g}".format(*protocol["label_shift"])
    stream += f", order {protocol['order']}" * bool(protocol["order"])
    stream += f", frozen after {protocol['adapt_on']} domains" * bool(protocol["adapt_on"])
    return stream


def grouped(results: Iterable[Result], key: Callable[[Result], object]) -> list[list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[json.dumps(key(result), sort_keys=True)].append(result)
    return list(groups.values())


def by_protocol(results: Iterable[Result]) -> list[list[Result]]:
    return grouped(results, lambda result: result["protocol"])


def precision(result: Result) -> str:
    return result["config"].get("precision", "fp32")


def by_run(results: list[Result]) -> dict[str, list[Result]]:
    """Runs that differ only in their seed, under a label that tells them from the others."""

    def identity(r: Result) -> object:
        # Editing a method file reruns the source too, which is one row while its scores agree.
        code = [c["score"] for c in r["columns"]] if r["method"] == "source" else r["code"]
        return r["method"], r["config"] | {"seed": 0}, r["batch_size"], r["reset_alignment"], code

    def notes(r: Result) -> list[str]:
        shown = [f"batch size {r['batch_size']}"] * (len(sizes) > 1)
        shown += [precision(r)] * (len(precisions) > 1)
        return shown + ["compiled"] * r["config"].get("compile", False)

    sizes, precisions = {r["batch_size"] for r in results}, set(map(precision, results))
    groups = sorted(grouped(results, identity), key=lambda group: group[0]["method"] != "source")
    namesakes, rows = Counter(label(g[0], *notes(g[0])) for g in groups), {}
    for first, *others in groups:
        name = label(first, *notes(first))
        if namesakes[name] > 1:
            name = label(first, *notes(first), f"code {first['code'][:6]}")
        if name in rows:  # the same code, given another benchmark's settings
            name += f", {first['path'].stem}"
        rows[name] = list({r["seed"]: r for r in (first, *others)}.values())
    return rows


def source_for(result: Result, sources: list[Result]) -> Result | None:
    """The source's run to compare with: at the same precision, if there is one."""
    return min(sources, key=lambda source: precision(source) != precision(result), default=None)


def scored(result: Result, turn: int = 0) -> list[dict[str, Any]]:
    """The columns that count towards the mean, in one round or in all."""
    role = "frozen" if result["protocol"]["adapt_on"] else "adapt"
    return [c for c in result["columns"] if c["role"] == role and turn in (0, c["round"])]


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def mean_score(result: Result, turn: int = 0) -> float | None:
    return mean(column["score"] for column in scored(result, turn))


def collapses(results: list[Result]) -> Iterator[str]:
    """Where a method predicts one class, which neither the source nor the labels account for."""
    sources = [r for r in results if r["method"] == "source"]
    for result in results if sources else []:
        before = {(c["round"], c["domain"]): c["top"] for c in sources[0]["columns"]}
        least, where = 1 if result["protocol"]["metric"] == "mIoU" else COLLAPSE_IMAGES, {}
        for c in result["columns"]:
            if c["images"] < least or not c["top"] or not c["top"][1]:
                continue
            (top, share, due), (its_top, its_share, _) = c["top"], before[c["round"], c["domain"]]
            if labelled := due is not None:
                excess = share - due
            else:  # the most that the source can have given this class
                excess = share - (its_share if its_top == top else min(its_share, 1 - its_share))
            if its_share <= COLLAPSE_SHARE < share and excess > COLLAPSE_EXCESS:
                where[c["domain"]] = labelled
        if where:
            name, places = label(result), ", ".join(where)
            yield (
                f"{name} collapsed to one class on {places}"
                if all(where.values())
                else f"{name} gives one class to most of {places}, and the source does not: "
                "unless those images are of one class, it has collapsed"
            )

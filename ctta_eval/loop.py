"""One run: a method over a stream, scored as it goes and resumable at any batch."""

import contextlib
import csv
import itertools
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import data
from ctta_eval import files, memory, report
from ctta_eval.oracle import Oracle
from ctta_eval.task import Task

SAVE_SECONDS = 30.0
CURVE_POINTS = 150


def read_state(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        state = torch.load(path, device, weights_only=True)
    except (RuntimeError, EOFError, OSError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is damaged; delete it to start that run again") from error
    return report.versioned(state, path)


def predictions(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 4:  # scored at the label map's size
        logits = logits.contiguous(memory_format=torch.channels_last)
        logits = F.interpolate(logits, labels.shape[1:], mode="bilinear")
    return logits.argmax(1)


def count(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(3, C): each class's hits, labels and predictions, less the pixels to be ignored."""
    valid = labels != data.IGNORE if labels.ndim > 1 else torch.ones_like(labels, dtype=torch.bool)
    rows = (labels, predicted == labels), (labels, valid & (labels >= 0)), (predicted, valid)
    counts = labels.new_zeros(3, classes)
    for row, (index, keep) in zip(counts, rows, strict=True):
        row.scatter_add_(0, index.flatten().clamp(0, classes - 1), keep.flatten().long())
    return counts


def summarise(counts: Tensor, metric: str) -> dict[str, Any]:
    hits, labels, predicted = counts.cpu().double()
    if not labels.any():
        return {"score": None}
    if metric == "mIoU":
        iou = 100 * hits / (labels + predicted - hits)
        return {
            "score": iou.nanmean().item(),
            "iou": [None if v.isnan() else v.item() for v in iou],
        }
    accuracy = 100 * (hits.sum() / labels.sum()).item()
    return {"score": 100 - accuracy if metric == "error" else accuracy}


def collapsed(counts: Tensor) -> bool:
    """Whether one class takes nearly all predictions, and far more than its share of the labels."""
    _, labels, predicted = counts.cpu()
    share = predicted / predicted.sum().clamp(min=1)
    excess = share - labels / labels.sum().clamp(min=1)
    return bool(predicted.sum() >= 30 and ((share > 0.8) & (excess > 0.4)).any())


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[int]]:
    """Note the first Ctrl-C or SIGTERM, so that the batch can finish; a second acts at once."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(number, before[signal.Signals(number)])

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def write_rows(path: Path, step: data.Step, logits: Tensor, labels: np.ndarray) -> None:
    confidence, predicted = (t.tolist() for t in logits.softmax(1).max(1))
    with path.open("a", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        if not file.tell():
            writer.writerow(["round", "domain", "image", "prediction", "confidence", "label"])
        for i, (which, index) in enumerate(zip(step.which, step.image, strict=True)):
            domain = step.domains[which]
            names = map(
                report.csv_text, (domain.name, domain.files[index] if domain.files else str(index))
            )
            label = labels[i] if labels[i] >= 0 else ""
            writer.writerow([step.round, *names, predicted[i], f"{confidence[i]:.4f}", label])


def evaluate(
    tta: Any,
    task: Task,
    steps: Callable[[], Iterator[data.Step]],
    spec: dict[str, Any],
    state_path: Path,
    csv_path: Path | None,
) -> dict[str, Any]:
    """Continue from `state_path` if it exists, and keep it current. Returns the measurements."""
    device, label = next(tta.parameters()).device, report.label(spec)
    total = sum(1 for _ in steps())
    state: dict[str, Any] = {
        "format": report.FORMAT, "spec": spec, "done": 0, "columns": {}, "csv_bytes": 0,
        "curve": torch.zeros(min(total, CURVE_POINTS), 3, dtype=torch.long, device=device),
        "seconds": 0.0, "method_seconds": 0.0, "peak_bytes": 0,
    }  # fmt: skip
    if state_path.exists():
        state = read_state(state_path, device)
        tta.load_state_dict(state.pop("method"))
        print(f"{label}: continuing from batch {state['done']} of {total}", file=sys.stderr)
    if csv_path:
        with csv_path.open("ab") as file:
            file.truncate(state["csv_bytes"])
    columns, curve = state["columns"], state["curve"]

    def fetch(step: data.Step) -> list[Tensor]:
        tensors = map(torch.from_numpy, data.load(step))
        return [t.pin_memory() if device.type == "cuda" else t for t in tensors]

    def save() -> None:
        state["csv_bytes"] = csv_path.stat().st_size if csv_path else 0
        state["peak_bytes"] = max(state["peak_bytes"], memory.peak(device))
        with files.atomic(state_path) as part:
            torch.save(state | {"method": tta.state_dict()}, part)

    def warn_if_collapsed(key: tuple[int, str]) -> None:
        if spec["method"] != "source" and collapsed(columns[key]["counts"]):
            tqdm.write(f"warning: {label} collapsed to one class on {key[1]}", sys.stderr)

    # The episodic protocol predicts after adapting, which would show the oracle its answers.
    again = spec["protocol"]["stream"] == "episodic" and spec["method"] not in ("source", "oracle")
    memory.reset_peak(device)
    workers = min(os.cpu_count() or 1, 8) if device.type != "cpu" else 1
    batches = data.prefetch(itertools.islice(steps(), state["done"], None), fetch, workers)
    bar = tqdm(
        batches, label, total, initial=state["done"], leave=False, unit="batch", disable=None
    )
    clock = shown = time.perf_counter()
    save_at = clock + SAVE_SECONDS
    with deferred_interrupt() as interrupted, bar:
        for step, (images, host_labels) in bar:
            x = task.source.pixels(images.to(device, non_blocking=True))
            labels = host_labels.to(device, non_blocking=True).long()
            start = time.perf_counter()
            if step.reset:
                tta.reset()
            if isinstance(tta, Oracle):
                tta.labels = labels
            logits = tta(x) if step.role == "adapt" else tta.predict(x)
            if step.reset and again:
                logits = tta.predict(x)
            state["method_seconds"] += time.perf_counter() - start

            predicted, parts = predictions(logits, labels), np.unique(step.which)
            for which in parts:
                name, rows = step.domains[which].name, step.which == which
                if (step.round, name) not in columns:
                    if columns and len(parts) == 1:
                        warn_if_collapsed(next(reversed(columns)))
                    columns[step.round, name] = {"counts": 0, "images": 0, "role": step.role}
                chosen = slice(None) if len(parts) == 1 else torch.from_numpy(rows)
                counts = count(predicted[chosen], labels[chosen], task.classes)
                columns[step.round, name]["counts"] += counts
                columns[step.round, name]["images"] += int(rows.sum())
                if step.role != "probe":
                    point = curve[state["done"] * len(curve) // total]
                    point[:2] += counts[:2].sum(1)
                    point[2] += int(rows.sum())
            if csv_path:
                write_rows(csv_path, step, logits, host_labels.numpy())

            now = time.perf_counter()
            state["done"], state["seconds"], clock = (
                state["done"] + 1,
                state["seconds"] + now - clock,
                now,
            )
            if now > shown + 1:
                (hits, labelled, _), shown = curve.sum(0).tolist(), now
                bar.set_postfix_str(
                    f"error {100 - 100 * hits / labelled:.1f}%" if labelled else "", False
                )
            if interrupted or now > save_at:
                save()
                save_at = now + max(SAVE_SECONDS, 50 * (time.perf_counter() - now))
            if interrupted:
                raise KeyboardInterrupt
    warn_if_collapsed(next(reversed(columns)))
    return {
        "columns": [
            {"round": turn, "domain": name, "images": c["images"], "role": c["role"]}
            | summarise(c["counts"], task.metric)
            for (turn, name), c in columns.items()
        ],
        "curve": curve.tolist(),
        "seconds": state["seconds"],
        "method_seconds": state["method_seconds"],
        "peak_bytes": max(state["peak_bytes"], memory.peak(device)),
    }

"""A run's counts so far, and the scores that they give."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ctta_eval.streams import IGNORE, Batch

CURVE_POINTS = 150


def predictions(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.ndim == 4:  # scored at the label map's size; a masked class must not become NaN
        logits = logits.nan_to_num(neginf=-1e30).contiguous(memory_format=torch.channels_last)
        logits = F.interpolate(logits, labels.shape[1:], mode="bilinear")
    return logits.argmax(1)


def count(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(3, C): each class's hits, labels and predictions, less the pixels to be ignored."""
    if labels.ndim > 1:
        predicted, labels = predicted[labels != IGNORE], labels[labels != IGNORE]
    rows = labels[predicted == labels], labels[labels >= 0], predicted
    return torch.stack([row.bincount(minlength=classes) for row in rows]).cpu()


def summarise(counts: Tensor, metric: str) -> dict[str, Any]:
    """The score; and the most predicted class, with its share of predictions and of labels."""
    hits, labels, predicted = counts.double()
    top = int(predicted.argmax())
    shares = [(row[top] / row.sum()).item() if row.any() else None for row in (predicted, labels)]
    summary: dict[str, Any] = {"score": None, "top": [top, *shares]}
    if not labels.any():
        return summary
    if metric == "mIoU":
        iou = 100 * hits / (labels + predicted - hits)
        each = [None if value.isnan() else value.item() for value in iou]
        return summary | {"score": iou.nanmean().item(), "iou": each}
    accuracy = 100 * (hits.sum() / labels.sum()).item()
    return summary | {"score": 100 - accuracy if metric == "error" else accuracy}


@dataclass
class Tally:
    """Holds only tensors and plain values, so that an unfinished run can store it."""

    total: int  # batches
    done: int = 0
    columns: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)  # by round, domain
    curve: dict[int, Tensor] = field(default_factory=dict)  # hits, labels and images at each point
    predicted: list[int] = field(default_factory=list)  # for each image, unless it is a scene
    confidence: list[float] = field(default_factory=list)
    seconds: float = 0.0
    method_seconds: float = 0.0
    peak_bytes: int = 0

    def add(
        self, batch: Batch, logits: Tensor, labels: Tensor, estimates: dict[str, float]
    ) -> None:
        step, predicted = batch.step, predictions(logits, labels)
        names = np.array([domain.name for domain, _ in step.images])
        for name in dict.fromkeys(names.tolist()):
            rows = torch.from_numpy(names == name)
            counts, images = count(predicted[rows], labels[rows], logits.shape[1]), int(rows.sum())
            empty = {"role": step.role, "counts": 0, "images": 0, "estimates": {}}
            column = self.columns.setdefault((step.round, name), empty)
            column["counts"] += counts
            column["images"] += images
            for key, value in estimates.items():
                total, weight = column["estimates"].get(key, (0, 0))
                column["estimates"][key] = total + images * float(value), weight + images
            if step.role != "probe":
                point = self.done * min(self.total, CURVE_POINTS) // self.total
                added = torch.tensor([*counts[:2].sum(1), images])
                self.curve[point] = added + self.curve.get(point, 0)
        if logits.ndim == 2:
            self.predicted += predicted.tolist()
            self.confidence += logits.softmax(1).amax(1).tolist()
        self.done += 1

    def progress(self) -> str:
        hits, labels, _ = sum(self.curve.values(), torch.zeros(3)).tolist()
        return f"error {100 - 100 * hits / labels:.1f}%" if labels else ""

    def result(self, metric: str) -> dict[str, Any]:
        columns = [
            {"round": turn, "domain": name, "images": c["images"], "role": c["role"]}
            | summarise(c["counts"], metric)
            | {"estimates": {key: total / n for key, (total, n) in c["estimates"].items()}}
            for (turn, name), c in self.columns.items()
        ]
        return {
            "columns": columns,
            "curve": [point.tolist() for point in self.curve.values()],
            "seconds": self.seconds,
            "method_seconds": self.method_seconds,
            "peak_bytes": self.peak_bytes,
        }

"""One run: a method over a stream, scored as it goes and resumable at any batch."""

import contextlib
import itertools
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ctta_eval import checkpoints, devices, files, results, streams
from ctta_eval.methods import Run
from ctta_eval.oracle import Oracle
from ctta_eval.protocol import Task
from ctta_eval.scores import Tally

SAVE_SECONDS = 30.0
SAVE_SHARE = 0.02  # of the time, at most, goes to saving


class Diverged(ValueError):
    """The method gave logits that predict nothing."""


def read_state(path: Path, device: torch.device | str = "cpu") -> dict[str, Any]:
    try:
        return results.versioned(torch.load(path, device, weights_only=True), path)
    except checkpoints.UNREADABLE as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and plain values; "
            "delete it to start that run again"
        ) from error


def write_state(path: Path, content: dict[str, Any]) -> None:
    with files.atomic(path) as part:
        torch.save({"format": results.FORMAT} | content, part)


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


def predicts_again(run: Run, stream: streams.Stream) -> bool:
    """The episodic protocol predicts after adapting, which would show the oracle its answers."""
    return stream.kind == "episodic" and run.method not in ("source", "oracle")


def checked(logits: Any, images: int, classes: int, where: str) -> Tensor:
    logits = getattr(logits, "logits", logits)
    if not isinstance(logits, Tensor) or logits.shape[:2] != (images, classes):
        given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"{where} gave {given}, not logits {images, classes}")
    if not logits.amax(1).isfinite().all():  # a class that is masked with -inf is fine
        raise Diverged(f"{where} gave NaN or infinite logits, so it has no score")
    return logits.detach().float()


def evaluate(
    run: Run, task: Task, stream: streams.Stream, spec: dict[str, Any], state: Path
) -> tuple[Any, Tally]:
    """The adapted method and its counts. Continues from the file `state`, and keeps it current."""
    source, label = task.source, results.label(spec)
    tta, device = run.build(source), next(source.model.parameters()).device
    tally = Tally(sum(1 for _ in stream.steps(task.domains, run.batch_size, task.probe)))
    if state.exists():
        tally = Tally(**read_state(state)["tally"])
        tta.load_state_dict(read_state(state, device)["method"])
        files.note(f"{label}: continuing from batch {tally.done} of {tally.total}")

    def answer(step: streams.Step, x: Tensor, labels: Tensor) -> Any:
        nonlocal tta
        if step.role != "adapt":
            return tta.predict(x)
        if stream.kind == "episodic" or (stream.kind == "reset" and step.first):
            if hasattr(tta, "reset"):
                tta.reset()
            else:
                tta = run.build(source)
        if run.reset_alignment and step.first:
            tta.reset_alignment()
        if isinstance(tta, Oracle):
            tta.labels = labels
        run.seed_globally(1 + tally.done)
        logits = tta(x)
        return tta.predict(x) if predicts_again(run, stream) else logits

    devices.reset_peak(device)
    steps = stream.steps(task.domains, run.batch_size, task.probe)
    workers = 1 if device.type == "cpu" else min(os.process_cpu_count() or 1, 8)
    batches = streams.load(itertools.islice(steps, tally.done, None), source.input.fit, workers)
    bar = tqdm(batches, label, tally.total, False, initial=tally.done, unit="batch", disable=None)
    began, save_at = time.perf_counter() - tally.seconds, time.perf_counter() + SAVE_SECONDS
    with deferred_interrupt() as interrupted, bar:
        for batch in bar:
            x, step = source.input.batch(batch.images, device), batch.step
            labels = torch.from_numpy(batch.labels).to(device).long()
            start = devices.clock(device)
            output = answer(step, x, labels)
            tally.method_seconds += devices.clock(device) - start
            where = f"{label}, on {step.images[0][0].name},"
            logits = checked(output, len(x), source.classes, where)
            estimates = getattr(tta, "estimates", {}) if step.role == "adapt" else {}
            tally.add(batch, logits, labels, estimates)
            tally.seconds = (now := devices.clock(device)) - began
            tally.peak_bytes = max(tally.peak_bytes, devices.peak(device))
            if not bar.disable:
                bar.set_postfix_str(tally.progress(), refresh=False)
            if run.saves and (interrupted or now > save_at):
                write_state(state, {"spec": spec, "tally": vars(tally), "method": tta.state_dict()})
                save_at = now + max(SAVE_SECONDS, (time.perf_counter() - now) / SAVE_SHARE)
            if interrupted:
                raise KeyboardInterrupt
    return tta, tally

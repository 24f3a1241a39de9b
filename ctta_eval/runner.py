"""All runs of a task: reuse the finished, share the rest across ranks, write the result files."""

import csv
import datetime
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ctta_eval import digests, files, loop, markup, readers, results
from ctta_eval.methods import CLASSES, Run
from ctta_eval.protocol import Task
from ctta_eval.scores import Tally
from ctta_eval.streams import Stream


@dataclass(frozen=True)
class Output:
    folder: Path
    command: str  # that makes these results again
    resume: bool = False  # a promise that this command is the one that was stopped
    save: bool = False
    predictions: bool = False


class Job(NamedTuple):
    run: Run
    stream: Stream
    spec: dict[str, Any]  # all that can change its score
    stem: Path  # of its files; a digest of the spec

    def file(self, suffix: str) -> Path:
        return self.stem.with_suffix(suffix)


def jobs(task: Task, streams: Sequence[Stream], runs: Sequence[Run], output: Output) -> list[Job]:
    """Refuses what cannot work, before any of it runs."""
    found = {}
    for stream, protocol in zip(streams, task.describe(streams), strict=True):
        for run in runs:
            predicts = task.probe or stream.adapt_on or loop.predicts_again(run, stream)
            if predicts and not hasattr(run.kind, "predict"):
                raise ValueError(f"this stream scores without adapting: {run.method} needs predict")
            if (output.save or output.resume) and not run.saves:
                raise ValueError(f"{run.method} needs its own state_dict to be saved or resumed")
            spec = json.loads(json.dumps(run.describe() | {"protocol": protocol}, default=repr))
            name = f"{run.method.rpartition(':')[2]}-{digests.of(spec)[:10]}"
            found[name] = Job(run, stream, spec, output.folder / name)
    unfinished = sorted(output.folder.glob("*.state"))
    if output.resume and unfinished and not any(path.stem in found for path in unfinished):
        if (state := loop.read_state(unfinished[0]))["format"] < results.FORMAT:
            raise ValueError(f"only release 0.1 can finish {unfinished[0]}; or leave out --resume")
        saved = state["spec"]
        changed = min((differences(saved, job.spec) for job in found.values()), key=len)
        raise ValueError(
            f"cannot resume {unfinished[0]}: this command changes {', '.join(changed)}"
        )
    return list(found.values())


def differences(a: Any, b: Any, path: str = "") -> list[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        return [d for key in sorted(a | b) for d in differences(a.get(key), b.get(key), key)]
    return [] if a == b else [path]


def write_predictions(path: Path, task: Task, job: Job, tally: Tally) -> None:
    steps = job.stream.steps(task.domains, job.run.batch_size, task.probe)
    images = ((step.round, domain, i) for step in steps for domain, i in step.images)
    names = task.source.names
    with files.atomic(path) as part, part.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["round", "domain", "image", "prediction", "confidence", "label", "class"])
        for (turn, domain, i), k, p in zip(images, tally.predicted, tally.confidence, strict=True):
            row = domain.rows[i]
            image = readers.short_name(domain.files[row]) if domain.files else str(row)
            label = domain.labels[i] if domain.classes else ""
            place, name = map(markup.csv_text, (domain.name, image)), names[k] if names else ""
            writer.writerow([turn, *place, k, f"{p:.4f}", label, markup.csv_text(name)])


def measure(task: Task, job: Job, wanted: list[str], command: str) -> None:
    tta, tally = loop.evaluate(job.run, task, job.stream, job.spec, job.file(".state"))
    if ".csv" in wanted:
        write_predictions(job.file(".csv"), task, job, tally)
    if ".pt" in wanted:
        config = asdict(tta.config if job.run.method in CLASSES else job.run.config)
        saved = {"method": job.run.method, "config": config, "state": tta.state_dict()}
        loop.write_state(job.file(".pt"), saved)
    if not job.file(".json").exists():  # a finished run is never rewritten
        device = next(task.source.model.parameters()).device
        cpu = f"{platform.machine()} {device.type.upper()}, {torch.get_num_threads()} threads"
        weights = tta.parameters() if isinstance(tta, torch.nn.Module) else None
        record = {
            "trained": weights and sum(p.numel() for p in weights if p.requires_grad),
            "command": command,
            "versions": {"python": platform.python_version()} | digests.versions(),
            "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        }
        results.write(job.file(".json"), job.spec | tally.result(task.metric) | record)
    job.file(".state").unlink(missing_ok=True)


def finish(task: Task, job: Job, output: Output) -> results.Result | str:
    """The result: read if it is on disk with all the files asked for. Or why there is none."""
    listed = output.predictions or not all(domain.classes for domain in task.domains)
    wanted = [".json"] + [".csv"] * listed + [".pt"] * (output.save and job.run.saves)
    with files.locked(job.stem):
        if all(job.file(suffix).exists() for suffix in wanted):
            files.note(f"{results.label(job.spec)}: reusing {job.file('.json')}")
        else:
            try:
                measure(task, job, wanted, output.command)
            except loop.Diverged as error:  # the rest of a sweep goes on
                return str(error)
    return results.read(job.file(".json"))


def run(task: Task, jobs: list[Job], output: Output) -> list[results.Result | str] | None:
    """Each job's outcome, in order. Under torchrun, ranks other than the first get None."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks == 1:
        return [finish(task, job, output) for job in jobs]
    dist.init_process_group("gloo", timeout=datetime.timedelta(days=30))
    shares: list[Any] = [None] * ranks
    dist.all_gather_object(shares, [finish(task, job, output) for job in jobs[rank::ranks]])
    dist.destroy_process_group()
    return None if rank else [shares[i % ranks][i // ranks] for i in range(len(jobs))]

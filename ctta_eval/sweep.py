"""All runs of one command: skip the finished, share the rest across ranks, print the tables."""

import datetime
import importlib.metadata
import json
import os
import platform
import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import data
from ctta_eval import files, loop, report, runs, tasks
from ctta_eval.catalogue import DENSE
from ctta_eval.task import Task, model_file


def environment(device: torch.device) -> dict[str, Any]:
    packages = [
        name
        for name in ("torch", "torchvision", "timm", "numpy", "transformers")
        if name in sys.modules
    ]
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {
        "command": shlex.join(sys.argv),
        "versions": {"python": platform.python_version()}
        | {p: importlib.metadata.version(p) for p in packages},
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
    }


def differences(a: Any, b: Any, path: str = "") -> list[str]:
    if isinstance(a, dict) and isinstance(b, dict):
        return [d for key in sorted(a | b) for d in differences(a.get(key), b.get(key), key)]
    return [] if a == b else [path]


def check_resume(out: Path, specs: dict[str, dict[str, Any]]) -> None:
    """`--resume` is a promise that this command is the one that was stopped."""
    unfinished = {path.stem: path for path in sorted(out.glob("*.state"))}
    if unfinished and not unfinished.keys() & specs.keys():
        path = next(iter(unfinished.values()))
        saved = loop.read_state(path, torch.device("cpu"))["spec"]
        changed = min((differences(saved, spec) for spec in specs.values()), key=len)
        raise ValueError(f"cannot resume {path}: this command changes {', '.join(changed)}")


def finish(
    run: runs.Run, spec: dict[str, Any], stem: Path, task: Task, args: Namespace
) -> dict[str, Any]:
    """The run's result: read if it is on disk with all the files asked for, else measured."""
    result, model, table, state = (stem.with_suffix(s) for s in (".json", ".pt", ".csv", ".state"))
    keep, listed = (
        args.save or args.figures,
        args.predictions or any(d.labels.min() < 0 for d in task.domains),
    )
    if result.exists() and (model.exists() or not keep) and (table.exists() or not listed):
        print(f"{report.label(spec)}: reusing {result}", file=sys.stderr)
        return report.read(result)
    tta, rows = run.build(task.source), stem.with_suffix(".rows")
    if listed and state.exists() and not rows.exists():
        raise ValueError(f"{state} was started without --predictions; finish it without them first")
    listed = listed or rows.exists()

    def steps() -> Any:
        return task.steps(args, spec["protocol"]["order"], spec["batch_size"])

    measured = loop.evaluate(tta, task, steps, spec, state, rows if listed else None)
    measured["trained"] = sum(p.numel() for p in tta.parameters() if p.requires_grad)
    if listed:
        rows.replace(table)
    if keep:
        with files.atomic(model) as part:
            saved = {"format": report.FORMAT, "method": run.method, "config": vars(tta.config)}
            torch.save(saved | {"state": tta.state_dict()}, part)
    if not result.exists():
        whole = (
            {"format": report.FORMAT} | spec | measured | environment(next(tta.parameters()).device)
        )
        with files.atomic(result) as part:
            part.write_text(json.dumps(whole), "utf-8")
    state.unlink(missing_ok=True)
    return report.read(result)


def main(args: Namespace, benchmark: str) -> None:
    rank, local_rank = (int(os.environ.get(key, 0)) for key in ("RANK", "LOCAL_RANK"))
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    device = runs.pick_device(args.device, local_rank)
    plan = runs.plan(args, args.dataset if benchmark == "cifar" else benchmark, device)
    if benchmark == "acdc" and (wrong := [run.method for run in plan if run.method not in DENSE]):
        raise ValueError(f"{wrong[0]} cannot segment; choose from {', '.join(DENSE)}")
    if args.figures:
        from ctta_eval import figures
    args.out.mkdir(parents=True, exist_ok=True)
    model_file(args)
    if ranks > 1:
        dist.init_process_group("gloo", timeout=datetime.timedelta(days=30))
        if local_rank:
            dist.barrier()  # one process a machine downloads and trains
    task: Task = getattr(tasks, benchmark)(args, device)
    if ranks > 1 and not local_rank:
        dist.barrier()

    protocol, specs, jobs = task.protocol(args), {}, {}
    for order in args.order:
        for run in plan:
            size = (
                args.batch_size
                if "batch_size" in args.given
                else getattr(args, "batch_sizes", {}).get(run.method, args.batch_size)
            )
            spec = json.loads(
                json.dumps(
                    run.describe() | {"batch_size": size, "protocol": protocol | {"order": order}}
                )
            )
            name = f"{run.method}-{data.digest(spec)[:10]}"
            specs[name], jobs[name] = spec, run
    if args.resume:
        check_resume(args.out, specs)
    if not rank:
        print(
            f"{len(jobs)} runs over {sum(map(len, task.domains)):,} images on {device}",
            file=sys.stderr,
        )
    task.source.model.to(device)
    results = {
        name: finish(jobs[name], specs[name], args.out / name, task, args)
        for name in [*jobs][rank::ranks]
    }
    if ranks > 1:
        shares: list[Any] = [None] * ranks
        dist.all_gather_object(shares, results)
        dist.destroy_process_group()
        results = {name: result for share in shares for name, result in share.items()}
    if rank:
        return
    ordered = [results[name] for name in jobs]
    print(report.render(ordered))
    if task.metric == "mIoU":
        print(report.render(ordered, view="classes"))
    if args.figures:
        figures.draw(task, [(jobs[n], results[n], args.out / f"{n}.pt") for n in jobs], args.out)
    print(f"Results are in {args.out}{os.sep}", task.last_word, sep="\n" if task.last_word else "")

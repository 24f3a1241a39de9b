"""The end of every eval script: run its task, then show the results."""

from collections.abc import Sequence
from dataclasses import replace

from ctta_eval import digests, files, report, runner
from ctta_eval.cli import Options
from ctta_eval.methods import Run
from ctta_eval.protocol import Task
lazy from ctta_eval import analysis, figures


def conduct(task: Task, runs: Sequence[Run], options: Options) -> None:
    output, device = options.output, options.sweep.device
    jobs = runner.jobs(task, options.streams, runs, output)
    images = sum(count for _, count, _ in jobs[0].spec["protocol"]["domains"])
    files.note(f"{len(jobs)} runs over {images:,} images on {device}")
    task.source.model.to(device)
    outcomes = runner.run(task, jobs, replace(output, save=output.save or options.figures))
    if outcomes is None:
        return
    found = [outcome for outcome in outcomes if not isinstance(outcome, str)]
    print(report.render(found, "markdown", "domains", "classes", "estimates"))
    report.warn(found)
    if options.figures and found:
        analysis.store(task, jobs)
        folder = output.folder / f"figures-{digests.of([job.stem.name for job in jobs])[:10]}"
        figures.draw(found, folder)
        print(f"Figures are in {folder}")
    print(f"Results are in {output.folder}")
    if failures := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        raise ValueError("; ".join(failures))

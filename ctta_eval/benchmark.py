"""Time each method's step on random weights and images, or with --data the input pipeline.

    python -m ctta_eval.benchmark --model vit_base_patch16_224 --method moasepp dalign

A "forward" is one plain fp32 pass of the same batch, timed between the steps.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import data
from ctta_eval import cli, generated, memory, models, report, runs
from ctta_eval.catalogue import DENSE, METHODS
from ctta_eval.corruptions import corrupt

SEGFORMER = {  # depths, widths, the head's width
    "segformer-b0": ([2, 2, 2, 2], [32, 64, 160, 256], 256),
    "segformer-b5": ([3, 6, 40, 3], [64, 128, 320, 512], 768),
}
WARM_UP = 2


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def random_model(args: argparse.Namespace) -> tuple[torch.nn.Module, tuple[int, int]]:
    if args.model not in SEGFORMER:
        if not timm.is_model(args.model):
            raise ValueError(f"{args.model} is not a timm name, nor one of {', '.join(SEGFORMER)}")
        return timm.create_model(args.model, num_classes=args.classes, img_size=args.size), (
            args.size,
            args.size,
        )
    library, (depths, widths, head) = models.transformers(), SEGFORMER[args.model]
    config = library.SegformerConfig(
        depths=depths, hidden_sizes=widths, decoder_hidden_size=head, num_labels=19
    )
    return library.SegformerForSemanticSegmentation(config), (args.size, round(args.size * 16 / 9))


@torch.no_grad()
def time_methods(args: argparse.Namespace) -> report.Table:
    device, dense = runs.pick_device(args.device), args.model in SEGFORMER
    model, shape = random_model(args)
    source = models.Source(
        model.to(device).eval(), args.model, args.size, *models.NORMALIZE["half"]
    )
    args.method = args.method or [m for m in (DENSE if dense else METHODS) if m != "oracle"]
    table = [["method", "images a second", "forwards a step", "peak GB"]]
    for run in runs.plan(
        args,
        "acdc" if dense else {10: "cifar10", 100: "cifar100"}.get(args.classes, "imagenet"),
        device,
    ):
        memory.reset_peak(device)
        tta, times = run.build(source), []
        for _ in range(WARM_UP + args.steps):
            x = torch.randn(args.batch_size, 3, *shape, device=device)
            times.append((seconds(model, x), seconds(tta, x)))
        plain, step = map(statistics.median, zip(*times[WARM_UP:], strict=True))
        figures = (
            f"{args.batch_size / step:.1f}",
            f"{step / plain:.2f}",
            f"{memory.peak(device) / 1e9:.1f}",
        )
        table.append([report.label(vars(run)), *figures])
        del tta
    return table


def time_data(args: argparse.Namespace) -> report.Table:
    small = torch.from_numpy(generated.demo(200, seed=0).read(np.arange(200))).permute(0, 3, 1, 2)
    images = torch.nn.functional.interpolate(small, args.size)
    times = {name: seconds(corrupt, images, name, 5, 0) for name in data.CORRUPTIONS}
    times["all 15 corruptions"] = statistics.fmean(times.values())
    with tempfile.TemporaryDirectory() as folder:
        for i, image in enumerate(
            corrupt(images, "gaussian_noise", 3, 0).permute(0, 2, 3, 1).numpy()
        ):
            Image.fromarray(image).save(Path(folder) / f"{i}.jpg", quality=85)
        steps = data.stream(
            [data.from_folder(Path(folder), [], data.fit(args.size))], args.batch_size
        )
        times["JPEG loading, one thread"] = seconds(list, data.prefetch(steps, data.load, 1))
    return [
        ["work", "images a second"],
        *([name, f"{len(images) / t:.0f}"] for name, t in times.items()),
    ]


def main(argv: list[str] | None = None) -> None:
    flags = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cli.method_flags(flags)
    flags.add_argument(
        "--model", default="vit_tiny_patch16_224", help=f"a timm ViT, {', '.join(SEGFORMER)}"
    )
    for name, default in (("size", 224), ("classes", 1000), ("batch-size", 16), ("steps", 3)):
        flags.add_argument(
            f"--{name}", type=cli.positive, default=default, help=f"default: {default}"
        )
    flags.add_argument("--data", action="store_true", help="time corruptions and JPEG loading")
    flags.set_defaults(recipe="stable", grid=None, seed=[1], given={"method"})
    args = flags.parse_args(argv)
    with cli.plain_errors():
        title = f"{'Input' if args.data else args.model} at {args.size} px, batch {args.batch_size}"
        print(report.layout(title, (time_data if args.data else time_methods)(args), "markdown"))


if __name__ == "__main__":
    main()

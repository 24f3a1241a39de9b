"""Time each method's step on random weights and images, or with --data the input pipeline.

    python -m ctta_eval.benchmark --model vit_base_patch16_224 --method moasepp dalign

A "forward" is one plain fp32 pass of the same batch, timed between the steps.
"""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

lazy import numpy as np
lazy import timm
lazy import torch
lazy from PIL import Image

from ctta_eval import cli, terminal
from ctta_eval.catalogue import DENSE, METHODS, rows
from ctta_eval.markup import Table, as_markdown
lazy from ctta_eval import (
    corruptions,
    devices,
    generated,
    methods,
    models,
    readers,
    results,
    streams,
    zero_shot,
)
lazy from ctta_eval.preprocess import NORMALIZE, Input

SEGFORMER = {  # depths, widths, the head's width
    "segformer-b0": ([2, 2, 2, 2], [32, 64, 160, 256], 256),
    "segformer-b5": ([3, 6, 40, 3], [64, 128, 320, 512], 768),
}
CLIP = "clip-b32"
WARM_UP = 2


def seconds(device: torch.device, work: Callable[..., object], *arguments: object) -> float:
    start = devices.clock(device)
    work(*arguments)
    return devices.clock(device) - start


def random_model(name: str, size: int, classes: int) -> torch.nn.Module:
    if name in SEGFORMER:
        library, (depths, widths, head) = models.hugging_face(), SEGFORMER[name]
        config = library.SegformerConfig(
            depths=depths, hidden_sizes=widths, decoder_hidden_size=head, num_labels=classes
        )
        return library.SegformerForSemanticSegmentation(config)
    if name == CLIP:
        library, token = models.hugging_face(), {"input_ids": torch.zeros(1, 1, dtype=torch.long)}
        clip = library.CLIPModel(library.CLIPConfig(vision_config={"image_size": size}))
        model = zero_shot.ZeroShot(clip, lambda *_, **__: token, ["thing"], ["{}"])
        model.text = torch.randn(classes, model.text.shape[1])
        return model
    if not timm.is_model(name):
        raise ValueError(f"{name} is not a timm name, nor one of {', '.join([*SEGFORMER, CLIP])}")
    return timm.create_model(name, num_classes=classes, img_size=size)


def time_methods(source: models.Source, sweep: methods.Sweep, steps: int) -> list[list[str]]:
    device, size, dense, table = sweep.device, source.input.size, source.input.dense, []
    shape = sweep.batch_size, 3, size, round(size * 16 / 9) if dense else size
    forward = torch.no_grad()(source.model.to(device).eval().__call__)
    for run in methods.plan(sweep, "acdc" if dense else methods.nearest_benchmark(source.classes)):
        tta, times = run.build(source), []
        devices.reset_peak(device)
        for _ in range(WARM_UP + steps):
            x = torch.randn(shape, device=device)
            times.append((seconds(device, forward, x), seconds(device, tta, x)))
        # Means, so that work which a method does only now and then counts.
        plain, step = map(statistics.fmean, zip(*times[WARM_UP:], strict=True))
        figures = f"{len(x) / step:.2f}", f"{step / plain:.2f}", f"{devices.peak(device) / 1e9:.1f}"
        table.append([results.label(run.describe()), *figures])
        del tta
    return table


def time_data(size: int, batch_size: int) -> list[list[str]]:
    cpu, shapes, corrupt = torch.device("cpu"), generated.demo(200, seed=0), corruptions.corrupt
    small = torch.from_numpy(np.stack([shapes.read(row) for row in shapes.rows]))
    images = torch.nn.functional.interpolate(small.permute(0, 3, 1, 2), size)
    times = {name: seconds(cpu, corrupt, images, name, 5, 0) for name in corruptions.BY_NAME}
    times["all 15 corruptions"] = statistics.fmean(times.values())
    with tempfile.TemporaryDirectory() as folder:
        for i, image in enumerate(corrupt(images, "gaussian_noise", 3, 0).permute(0, 2, 3, 1)):
            Image.fromarray(image.numpy()).save(Path(folder) / f"{i}.jpg", quality=85)
        steps = streams.Stream().steps([readers.from_folder(Path(folder))], batch_size)
        batches = streams.load(steps, Input(size, *NORMALIZE["none"]).fit)
        times["JPEG loading, one thread"] = seconds(cpu, list, batches)
    return [[name, f"{len(images) / time:.0f}"] for name, time in times.items()]


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags, names = terminal.Parser(description=__doc__), tuple(m for m in METHODS if m != "oracle")
    cli.add_method_flags(flags, names, cli.Preset("", 16, method="all that suit the model"))
    add, positive = flags.add_argument, terminal.positive
    models_help = f"a timm ViT, {', '.join([*SEGFORMER, CLIP])}"
    add("--model", default="vit_tiny_patch16_224", help=models_help)
    add("--size", type=positive, default=224, help="the input's height")
    add("--classes", type=positive, help="their number (default: 1000; for a SegFormer 19)")
    add("--batch-size", type=positive, default=16, help="images a step")
    add("--steps", type=positive, default=3, help="to time")
    add("--data", action="store_true", help="time corruptions and JPEG loading instead")
    args = flags.parse_args(argv)
    title = f"{'Input' if args.data else args.model} at {args.size} px, batch {args.batch_size}"
    if args.data:
        head, table = ["Work", "Images a second"], time_data(args.size, args.batch_size)
    else:
        dense = args.model in SEGFORMER
        classes = args.classes or (19 if dense else 1000)
        model = random_model(args.model, args.size, classes)
        taken = Input(args.size, *NORMALIZE["half"], dense=dense)
        source = models.Source(model, args.model, taken, classes=classes)
        sweep = methods.Sweep(
            rows(*args.method or (name for name in names if name in DENSE or not dense)),
            devices.pick(args.device),
            args.recipe,
            cli.settings(args.set),
            batch_size=args.batch_size,
            precision=args.precision,
        )
        head = ["Method", "Images a second", "Forwards a step", "Peak GB"]
        table = time_methods(source, sweep, args.steps)
    print(as_markdown(Table(title, head, table)))


if __name__ == "__main__":
    main()

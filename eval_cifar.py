"""CIFAR-10-C and CIFAR-100-C: 15 corruptions in turn, at severity 5, with no reset.

python eval_cifar.py --method moasepp                     a built-in demo, if there is no data
python eval_cifar.py --method moasepp dalign --download   CIFAR-10-C with a small model
python eval_cifar.py --preset paper --grid all --download   MoASE++ Table II, D-Align Table 2; GPU

With --preset paper: --grid cora is D-Align's Table 5 and --grid opd MoASE++'s Table IX, both on
cifar100; --grid sdd and --grid rank are MoASE++'s Fig. 8.
"""

from dataclasses import replace
from pathlib import Path

lazy import timm

from ctta_eval import cli, terminal
from ctta_eval.catalogue import rows
lazy from ctta_eval import checkpoints, experiment, generated, methods, models, train
lazy from ctta_eval.preprocess import NORMALIZE, Input
lazy from ctta_eval.protocol import Protocol, Task

if not __package__:
    import data
else:  # installed, where a top-level `data` would be in the way of a user's own
    from ctta_scripts import data  # type: ignore[no-redef]

# The quick preset fine-tunes its ViT on the clean training images; the paper's loads ViDA's.
QUICK = cli.Preset("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 40, images=1000, size=96)
SIDE = 384  # to which the papers enlarge the 32 px images, with no normalisation
PAPER = cli.Preset(
    "vit_base_patch16_384", 40, images=10_000, size=SIDE, normalize="none", recipe="paper",
    precision="fp32",
)  # fmt: skip
BATCH_SIZES = {  # as each method published, where that is not the paper preset's
    "cifar10": {"tent": 4, "cotta": 4},
    "cifar100": {"tent": 50, "cotta": 50, "vida": 50},
}
BATCH_SIZES_ON_BOTH = {"rem": 20, "roid": 200, "cora": 20, "dalign": 20}
TABLES = {
    "all": rows("tent", "cotta", "vida", "rem", "roid", "cora", "dalign", "moase", "moasepp"),
    "cora": rows("cotta", "cora"),
}
DEMO_TRAINING, DEMO_IMAGES, DEMO_SIZE = 3000, 400, 64


def published(dataset: str, source: models.Source) -> list[tuple[str, Protocol]]:
    """The papers' protocol. Their weights are known only from the file that --download keeps."""
    if source.name != PAPER.model or not (path := data.vida_checkpoint(dataset)).exists():
        return []
    protocol = Protocol(
        data=f"{data.CIFAR_C[dataset][0]}, severity 5",
        images=tuple((name, PAPER.images) for name in data.CORRUPTIONS),
        classes=data.CIFAR_CLASSES[dataset],
        model=PAPER.model,
        weights=models.weights_digest(checkpoints.read(path)[0]),
        input=Input(SIDE, *NORMALIZE["none"], "bilinear", source.input.crop),
    )
    return [(dataset, protocol)]


def source_model(
    options: cli.Options, dataset: str, training: Path | None, stores: list[data.Store]
) -> models.Source:
    """The given model; else the papers'; else a ViT fine-tuned on the first CIFAR in `stores`."""
    choice, device = options.model.over(options.default), options.sweep.device
    if training:
        return train.source(choice, data.read_set(training, train=True), device)
    if not needs_weights(choice):
        return models.load(options.model, options.default)
    if options.default.name == PAPER.model:
        if not (path := data.vida_checkpoint(dataset, stores[-1].download)).exists():
            raise ValueError(f"the paper preset needs {path}: add --download or --checkpoint")
        return models.load(replace(options.model, checkpoint=path), options.default)
    for store in stores:
        if images := data.clean_cifar(store, dataset, train=True):
            return train.source(choice, images, device)
    raise ValueError("a source model is needed: add --download, --train or --checkpoint")


def needs_weights(choice: models.Choice) -> bool:
    """A timm name alone is an ImageNet model."""
    return not choice.checkpoint and timm.is_model(choice.name or "")


def demo(options: cli.Options) -> Task:
    """Drawn shapes, for training and for the stream."""
    choice = options.model.over(replace(options.default, size=DEMO_SIZE))
    source = train.source(choice, generated.demo(DEMO_TRAINING, seed=0), options.sweep.device)
    clean = generated.demo(options.selection.images or DEMO_IMAGES, seed=1)
    task = data.corrupted_task(clean, source, options.selection)
    return replace(task, title=f"DEMO, not CIFAR-10-C: {task.title}")


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    dataset = cli.peek(argv, "--dataset", data.CIFAR_C)
    paper = replace(PAPER, batch_sizes=BATCH_SIZES[dataset] | BATCH_SIZES_ON_BOTH)
    flags = cli.Flags(globals(), argv, {"quick": QUICK, "paper": paper}, TABLES)
    flags.add_sources()
    flags.data.add_argument("--dataset", choices=data.CIFAR_C, default="cifar10", help="which one")
    flags.model.add_argument("--train", type=terminal.existing, metavar="SET", help=cli.TRAIN)
    args, options = flags.parse()
    runs, selection = methods.plan(options.sweep, dataset), options.selection
    store, name = data.Store(args.data_dir, args.download), data.CIFAR_C[dataset][0]
    places = [data.Store(path) for path in (args.clean, args.data_dir) if path]
    places.append(data.Store(None, args.download))  # of the clean training images
    bare = not args.train and needs_weights(options.model.over(options.default))

    if own := args.clean or args.domains:
        if (args.data_dir or args.download) and not bare:
            flags.error("--data-dir and --download have no use beside your own images and model")
        source = source_model(options, dataset, args.train, places)
        task = data.own_task(own, bool(args.clean), source, selection)
    elif folder := data.find_cifar_c(store, dataset):
        domains = data.cifar_c(folder, dataset, selection)
        source = source_model(options, dataset, args.train, places)
        task = Task(selection.title(name), source, domains, published=published(dataset, source))
    elif bare and (args.preset, dataset, args.data_dir) == ("quick", "cifar10", None):
        print(f"Found no {name}, so this is a demo. For the real one (3 GB), add --download.")
        task = demo(options)
    else:
        raise store.missing(name, "Add --download", f"{name}/{{labels,gaussian_noise,...}}.npy")
    vouched = bool(args.classes) or task.source.classes == len(data.CIFAR_CLASSES[dataset])
    experiment.conduct(data.finished(task, args.probe, selection, vouched), runs, options)


if __name__ == "__main__":
    main()

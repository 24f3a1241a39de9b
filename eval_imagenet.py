"""ImageNet-C and ImageNet-3DCC: each corruption in turn, at severity 5, with no reset.

python eval_imagenet.py --method dalign --data-dir ImageNet-C   whatever of it is on disk
python eval_imagenet.py --method dalign --clean imagenet/val    our corruptions of clean images
python eval_imagenet.py --preset paper --grid all --download    MoASE++ Table II, D-Align Table 1

With --preset paper, which needs a GPU: --grid all --adapt-on 5 is MoASE++'s Table V, and
--grid dalign is D-Align's Table 6.
"""

from dataclasses import replace

from ctta_eval import cli, terminal
from ctta_eval.catalogue import rows
lazy from ctta_eval import classes, experiment, methods, models, readers
lazy from ctta_eval.preprocess import NORMALIZE, Input
lazy from ctta_eval.protocol import Protocol, Task
lazy from ctta_eval.streams import Stream

if not __package__:
    import data
else:  # installed, where a top-level `data` would be in the way of a user's own
    from ctta_scripts import data  # type: ignore[no-redef]

QUICK = cli.Preset("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 30, images=300)
BATCH_SIZES = {"tent": 64, "cotta": 64, "vida": 50, "rem": 50, "roid": 64, "cora": 30, "dalign": 30}
PAPER = cli.Preset(
    "vit_base_patch16_224.augreg_in21k_ft_in1k", 16, BATCH_SIZES, images=5000, normalize="none",
    recipe="paper", precision="fp32",
)  # fmt: skip
SIDE = 224  # of the stored images, which are cropped already
RECROP = 224 / 256  # the papers enlarge and crop them again all the same
DATASETS = {
    "imagenet-c": ("ImageNet-C", data.CORRUPTIONS),
    "imagenet-3dcc": ("ImageNet-3DCC", data.IMAGENET_3DCC),
}
BASELINES = rows("tent", "cotta", "vida", "rem", "roid")
TABLES = {"all": BASELINES + rows("cora", "dalign", "moase", "moasepp", "oracle")}


def published() -> list[tuple[str, Protocol]]:
    protocol = Protocol(
        data="the ImageNet-C folder, RobustBench's images, severity 5",
        images=tuple((name, PAPER.images) for name in data.CORRUPTIONS),
        classes=tuple(classes.imagenet()),
        model=PAPER.model,
        weights=None,
        input=Input(SIDE, *NORMALIZE["none"], "bilinear", RECROP, cropped=0),
    )
    return [("imagenet-c", replace(protocol, stream=Stream(adapt_on=n))) for n in (None, 5)]


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(globals(), argv, {"quick": QUICK, "paper": PAPER}, TABLES)
    flags.add_sources().add_argument("--dataset", choices=DATASETS, help="(default: imagenet-c)")
    flags.data.add_argument("--ids", type=terminal.existing, help="a file of <wnid>/<image> lines")
    args, options = flags.parse()
    runs, selection = methods.plan(options.sweep, "imagenet"), options.selection

    if own := args.clean or args.domains:
        if args.ids or args.data_dir or args.download:
            flags.error("--ids, --data-dir and --download are not for your own images")
        source = models.load(options.model, options.default)
        task = data.own_task(own, bool(args.clean), source, selection)
    else:
        (name, corruptions), paper = DATASETS[args.dataset or "imagenet-c"], args.preset == "paper"
        store, every = data.Store(args.data_dir, args.download), paper or bool(selection.only)
        folders = data.imagenet_folders(store, name, selection.names(corruptions), every)
        listing = args.ids or (data.robustbench_ids(args.download) if paper else None)
        ids = readers.lines(listing) if listing else []
        domains = selection.by_severity(lambda s: [data.imagenet_c(f, s, ids) for f in folders])
        source = models.load(options.model, options.default)
        taken = replace(source.input, cropped=max(SIDE, source.input.size))
        if paper:
            taken = replace(taken, interpolation="bilinear", crop=RECROP, cropped=0)
        title = f"the {name} folder" + ", RobustBench's images" * data.are_robustbenchs(ids)
        source = replace(source, input=taken)
        task = Task(selection.title(title), source, domains, published=published())
    vouched = bool(args.classes) or source.classes == len(classes.imagenet())
    experiment.conduct(data.finished(task, args.probe, selection, vouched), runs, options)


if __name__ == "__main__":
    main()

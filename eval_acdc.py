"""Segmentation, from Cityscapes to ACDC: fog, night, rain and snow in turn, one scene at a time.

python eval_acdc.py --data-dir ACDC                             SegFormer-B0 at low resolution
python eval_acdc.py --train day --domains conditions            your own scenes, with a small ViT
python eval_acdc.py --data-dir ACDC --preset paper --grid all   MoASE++ Table III; needs a GPU

With --preset paper: --grid experts --rounds 1 is Table VI, --grid balance Table VII and
--grid modules Table VIII. Logits are enlarged to the label map before they are scored.
"""

from dataclasses import replace

from ctta_eval import cli, terminal
from ctta_eval.catalogue import rows
lazy from ctta_eval import experiment, methods, models, readers, train
lazy from ctta_eval.preprocess import NORMALIZE, Input
lazy from ctta_eval.protocol import Protocol, Task
lazy from ctta_eval.streams import Stream

if not __package__:
    import data
else:  # installed, where a top-level `data` would be in the way of a user's own
    from ctta_scripts import data  # type: ignore[no-redef]

HEIGHT = 540  # of the paper's 960 x 540 input
QUICK = cli.Preset("nvidia/segformer-b0-finetuned-cityscapes-1024-1024", 1, images=200, size=240)
PAPER = cli.Preset(
    "nvidia/segformer-b5-finetuned-cityscapes-1024-1024", 1, size=HEIGHT, rounds=3,
    recipe="paper", precision="fp32",
)  # fmt: skip
ENCODER = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"  # that --train starts from
CONDITIONS, SCENES, CLASSES = ("fog", "night", "rain", "snow"), 400, 19  # of the train split
TABLES = {"all": rows("tent", "cotta", "moase", "moasepp")}


def published(source: models.Source) -> list[tuple[str, Protocol]]:
    protocol = Protocol(
        data="ACDC",
        images=tuple((name, SCENES) for name in CONDITIONS),
        classes=source.names,  # they only head the table of IoUs
        model=PAPER.model,
        weights=None,
        input=Input(HEIGHT, *NORMALIZE["imagenet"], dense=True),
        stream=Stream(rounds=PAPER.rounds),
    )
    return [("acdc", protocol)]


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(globals(), argv, {"quick": QUICK, "paper": PAPER}, TABLES, dense=True)
    flags.add_sources(download=False)
    flags.model.add_argument("--train", type=terminal.existing, metavar="SET", help=cli.TRAIN)
    args, options = flags.parse()
    runs, selection = methods.plan(options.sweep, "acdc"), options.selection
    store, own = data.Store(args.data_dir), args.clean or args.domains
    if own and args.data_dir:
        flags.error("--data-dir is for ACDC, not for your own scenes")
    root = None if own else readers.locate(store.root, "rgb_anon")
    if not (own or root):
        remedy = "Register and download it at https://acdc.vision.ee.ethz.ch"
        tree = "ACDC/{rgb_anon,gt}/{fog,night,rain,snow}/train/<sequence>/*.png"
        raise store.missing("ACDC", remedy, tree)

    if args.train:
        choice = options.model.over(replace(options.default, name=ENCODER))
        scenes = data.read_set(args.train, len(choice.names) or CLASSES)
        source = train.source(choice, scenes, options.sweep.device)
    else:
        source = models.load(options.model, options.default, dense=True)
    if root:
        if source.classes != CLASSES:
            raise ValueError(f"{source.name} has {source.classes} classes, but ACDC has {CLASSES}")
        domains = (data.acdc(root, name, CLASSES) for name in selection.names(CONDITIONS))
        task = Task("ACDC", source, selection.as_they_are(domains), published=published(source))
    else:
        task = data.own_task(own, bool(args.clean), source, selection)
    task = data.finished(replace(task, metric="mIoU"), args.probe, selection, vouched=True)
    experiment.conduct(task, runs, options)


if __name__ == "__main__":
    main()

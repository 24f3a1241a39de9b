"""Your own images and classifier. The classes and the preprocessing are the model's.

python eval_own.py photos --model google/vit-base-patch16-224 --method moasepp dalign
python eval_own.py test --corrupt --train train     fine-tune a small ViT, then corrupt the test set

IMAGES is one set, or a folder with a set for each domain, which are taken in order of name. A set
is a folder for each class, a folder of unlabelled images, or an .npz of `images` and `labels`.
Baselines take their published settings for the benchmark with the nearest number of classes.
"""

from ctta_eval import cli, terminal
from ctta_eval.catalogue import rows
lazy from ctta_eval import experiment, methods, models, train

if not __package__:
    import data
else:  # installed, where a top-level `data` would be in the way of a user's own
    from ctta_scripts import data  # type: ignore[no-redef]

PRESET = cli.Preset("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 32)
TABLES = {"all": rows("tent", "cotta", "vida", "rem", "roid", "dalign", "moasepp")}


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(globals(), argv, {"quick": PRESET}, TABLES)
    flags.usage = "%(prog)s IMAGES [flags]"
    flags.data.add_argument("path", type=terminal.existing, metavar="IMAGES", help="see above")
    flags.data.add_argument("--corrupt", action="store_true", help="one set, by our 15 corruptions")
    flags.model.add_argument("--train", type=terminal.existing, metavar="SET", help=cli.TRAIN)
    args, options = flags.parse()

    if args.train:
        images = data.read_set(args.train, train=True)
        source = train.source(options.model.over(options.default), images, options.sweep.device)
    else:
        source = models.load(options.model, options.default)
    runs = methods.plan(options.sweep, methods.nearest_benchmark(source.classes))
    task = data.own_task(args.path, args.corrupt, source, options.selection)
    task = data.finished(task, args.probe, options.selection, vouched=bool(args.classes))
    experiment.conduct(task, runs, options)


if __name__ == "__main__":
    main()

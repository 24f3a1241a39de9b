"""Adapting CLIP's image encoder under a zero-shot head, whose classes are the folders' names.

python eval_clip.py --folder photos                             any folder of classes, continually
python eval_clip.py --preset paper --grid all --dataset pacs    D-Align Table 3, for one data set

The paper preset is WATT's protocol: reset before each batch, adapt to it, then predict it.
"""

from dataclasses import replace

from ctta_eval import cli, terminal
from ctta_eval.catalogue import rows
lazy from ctta_eval import classes, experiment, methods, readers, zero_shot
lazy from ctta_eval.protocol import Protocol, Task
lazy from ctta_eval.streams import Domain, Selection, Stream

if not __package__:
    import data
else:  # installed, where a top-level `data` would be in the way of a user's own
    from ctta_scripts import data  # type: ignore[no-redef]

MODEL = "openai/clip-vit-base-patch32"  # with its own preprocessing, at 224 px
QUICK = cli.Preset(MODEL, 32, images=1000, method="dalign")
PAPER = cli.Preset(MODEL, 128, method="dalign", recipe="paper", precision="fp32", stream="episodic")
DATASETS = {  # title, and each domain's count
    "cifar10": ("CIFAR-10", {"cifar10": 10_000}),
    "cifar10.1": ("CIFAR-10.1", {"cifar10.1": 2000}),
    "cifar100": ("CIFAR-100", {"cifar100": 10_000}),
    "visda": ("VisDA-C", {"train": 152_397, "validation": 55_388}),
    "officehome": ("OfficeHome",
                   {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real_World": 4357}),
    "pacs": ("PACS", {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}),
    "vlcs": ("VLCS", {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376}),
}  # fmt: skip
CIFAR_RATE, OTHER_RATE = 1e-3, 1e-4  # WATT's, for the norm layers
DOMAINBED = "https://github.com/facebookresearch/DomainBed"
VISDA = "https://github.com/VisionLearningGroup/taskcv-2017-public"
TABLES = {"all": rows("tent", "dalign")}


def benchmark(dataset: str, store: data.Store, selection: Selection) -> list[Domain]:
    title, counts = DATASETS[dataset]
    names = selection.names(list(counts))
    if dataset == "cifar10.1":
        return [data.cifar_10_1(store)]
    if dataset not in data.CIFAR_C:
        remedy = f"Get it through {VISDA if dataset == 'visda' else DOMAINBED}"
        return data.styles(store, title, names, remedy)
    if not (found := data.clean_cifar(store, dataset, train=False)):
        raise store.missing(title, "Add --download", "torchvision's folder")
    return [found]


@terminal.plain_errors()
def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(globals(), argv, {"quick": QUICK, "paper": PAPER}, TABLES, weights=False)
    add = flags.add_sources().add_argument
    add("--dataset", choices=DATASETS, help="(default: cifar10)")
    add("--folder", type=terminal.existing, help="your images: one folder of classes")
    flags.model.add_argument("--templates", type=terminal.existing, help="prompts, each with {}")
    args, options = flags.parse()
    own, dataset = args.folder or args.clean or args.domains, args.dataset or "cifar10"
    if options.model.checkpoint:
        flags.error("--model takes a CLIP's Hugging Face id or folder, not a file")
    if own and (args.data_dir or args.download):
        flags.error("--data-dir and --download are not for your own images")
    rate = CIFAR_RATE if dataset.startswith("cifar") and not own else OTHER_RATE
    rates = {"tent": {"lr": rate}, "rem": {"lr": rate}, "dalign": {"norm_lr": rate}}
    runs, selection = methods.plan(options.sweep, "clip", rates), options.selection

    if args.domains:
        paths = data.domain_paths(own, options.model.names, 0)
        sets = [data.read_set(paths[name]) for name in selection.names([*paths])]
    elif own:
        sets = [data.read_set(own)]
    else:
        sets = benchmark(dataset, data.Store(args.data_dir, args.download), selection)
    if not (names := options.model.names or classes.all_names(sets)):
        raise ValueError("CLIP needs class names: give folders of classes, or --classes FILE")
    prompts = tuple(readers.lines(args.templates)) if args.templates else zero_shot.TEMPLATES
    source = zero_shot.load(options.model.name or MODEL, names, prompts)

    if args.clean:
        task = data.corrupted_task(sets[0], source, selection)
    elif own:
        selection.names([domain.name for domain in sets])
        task = Task(f"your images in {own.name}", source, selection.as_they_are(sets))
    else:
        title, counts = DATASETS[dataset]
        images, usual = tuple(counts.items()), tuple(classes.all_names(sets))
        watt = Protocol(title, images, usual, MODEL, None, source.input, Stream("episodic"))
        published = [(dataset, watt)] if prompts == zero_shot.TEMPLATES else []
        task = Task(title, source, selection.as_they_are(sets), published=published)
    task = data.finished(replace(task, metric="accuracy"), args.probe, selection, vouched=True)
    experiment.conduct(task, runs, options)


if __name__ == "__main__":
    main()

"""A task is a source model and its domains. These steps are common to all benchmarks."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import data
from ctta_eval import files, generated, models
from ctta_eval.models import Source
from data import Domain

GRADUAL = (1, 2, 3, 4, 5, 4, 3, 2, 1)
# A run that sets any of these no longer follows the paper preset's protocol.
DEPARTURES = {
    "model", "normalize", "size", "classes", "clean", "domains", "folder", "only", "severity",
    "images", "stream", "ids", "train", "rounds", "templates",
}  # fmt: skip


@dataclass(frozen=True)
class Task:
    source: Source
    domains: list[Domain]
    classes: int
    title: str
    metric: str = "error"
    probe: Domain | None = None
    last_word: str = ""

    def steps(self, args: Namespace, order: int, batch_size: int) -> Iterator[data.Step]:
        return data.stream(
            self.domains, batch_size, args.stream, order, args.rounds, args.adapt_on, self.probe
        )

    def protocol(self, args: Namespace) -> dict[str, Any]:
        """All that must agree for two runs to share a table."""
        official = args.preset == "paper" and not args.given & DEPARTURES
        return {
            "data": self.title,
            "domains": [[d.name, len(d), d.digest] for d in self.domains],
            "probe": self.probe and [len(self.probe), self.probe.digest],
            "model": self.source.describe(),
            "published": args.dataset if official else None,
            "metric": self.metric,
        } | {key: getattr(args, key) for key in ("preset", "stream", "rounds", "adapt_on")}


def data_dir(args: Namespace) -> Path:
    return (args.data_dir or files.home() / "data").expanduser().absolute()


def model_file(args: Namespace) -> None:
    """Read `--model FILE` as a checkpoint for the preset's architecture."""
    if Path(args.model).is_file() and not args.checkpoint:
        args.checkpoint, args.model = Path(args.model), args.presets[args.preset]["model"]


def load_model(args: Namespace, dense: bool = False) -> Source:
    return models.load(args.model, args.checkpoint, args.size, args.normalize, dense)


def choose(names: Sequence[str], args: Namespace) -> Sequence[str]:
    if unknown := [name for name in args.only or [] if name not in names]:
        raise ValueError(f"there is no domain {unknown[0]}; choose from {', '.join(names)}")
    return args.only or names


def limit(domain: Domain, args: Namespace) -> Domain:
    """A count that was asked for must exist; a preset's count is only a cap."""
    return domain.first(
        (args.images if "images" in args.given else min(args.images, len(domain))) or None
    )


def by_severity(read: Callable[[int], list[Domain]], args: Namespace) -> list[Domain]:
    severities = GRADUAL if args.stream == "gradual" else (args.severity,)
    domains = {severity: [limit(d, args) for d in read(severity)] for severity in set(severities)}
    return [domain for severity in severities for domain in domains[severity]]


def corruptions(clean: Domain, args: Namespace) -> list[Domain]:
    clean, names = limit(clean, args), choose(data.CORRUPTIONS, args)
    return by_severity(lambda s: [generated.corrupted(clean, name, s) for name in names], args)


def as_they_are(domains: list[Domain], args: Namespace) -> list[Domain]:
    if args.stream == "gradual" or "severity" in args.given:
        raise ValueError("these domains have no severities to choose from")
    return [limit(domain, args) for domain in domains]


def domain_paths(args: Namespace) -> list[Path]:
    """What `--domains` holds: in the benchmark's order if all are corruptions, else by name."""
    root = args.domains
    parts = (
        [p for p in data.entries(root) if p.is_dir() or p.suffix == ".npz"] if root.is_dir() else []
    )
    if len(parts) == 1 and parts[0].is_dir() and data.holds_domains(parts[0]):
        return domain_paths(Namespace(**vars(args) | {"domains": parts[0]}))
    paths = {data.name_of(p): p for p in parts or [root]}
    names = (
        [n for n in data.CORRUPTIONS if n in paths]
        if paths.keys() <= {*data.CORRUPTIONS}
        else [*paths]
    )
    return [paths[name] for name in choose(names, args)]


def class_names(paths: Sequence[Path], args: Namespace, known: Sequence[str] = ()) -> Sequence[str]:
    """`--classes`; else `known`, if the folders are named from it; else their sorted names."""
    if args.classes:
        names = data.lines(args.classes)
        if len(set(names)) < len(names):
            raise ValueError(f"{args.classes} names a class twice")
        return names
    folders = [f for path in paths if path.is_dir() for f in data.subfolders(data.unwrap(path))]
    names = sorted({data.name_of(folder) for folder in folders})
    if known and (not names or set(names) & set(known)):
        return known
    if all(name.isdecimal() for name in names) and names != sorted(names, key=int):
        raise ValueError(
            f"the classes in {paths[0]} sort differently as text and as numbers; give --classes"
        )
    return names


def read_sets(paths: Sequence[Path], names: Sequence[str], source: Source) -> list[Domain]:
    """Each path is an .npz or a folder. Small square images are enlarged later, on the device."""
    folders = [path for path in paths if path.is_dir()]
    sizes = (
        data.open_image(f, header_only=True).size for p in folders for f in data.image_files(p)
    )
    side = 1
    for width, height in sizes:
        side = max(side, min(width, source.size) if width == height else source.size)
    shape = data.fit(side, source.crop, source.interpolation)
    return [data.from_folder(p, names, shape) if p.is_dir() else data.from_npz(p) for p in paths]


def own_images(args: Namespace, source: Source, names: Sequence[str]) -> tuple[list[Domain], str]:
    """The domains and the title for `--clean` or `--domains`."""
    if args.clean:
        clean = read_sets([args.clean], names, source)[0]
        return corruptions(clean, args), generated_title(clean.name, args)
    return as_they_are(
        read_sets(domain_paths(args), names, source), args
    ), f"your domains in {args.domains.name}"


def generated_title(name: str, args: Namespace) -> str:
    return f"generated corruptions of {name}{severity_note(args)}"


def severity_note(args: Namespace) -> str:
    return "" if args.stream == "gradual" else f", severity {args.severity}"


def checked(task: Task, args: Namespace, usual: int, names: Sequence[str] = ()) -> Task:
    """Add the probe, and refuse a head whose class count does not fit the labels."""
    if args.probe and task.source.dense:
        task = replace(task, probe=limit(data.scene_folder(args.probe, task.classes), args))
    elif args.probe:
        task = replace(task, probe=limit(read_sets([args.probe], names, task.source)[0], args))
    if args.adapt_on and (
        args.stream == "mixed" or args.adapt_on >= len({d.name for d in task.domains})
    ):
        raise ValueError("--adapt-on must leave at least one separate domain to score")
    needed = 1 + max(int(d.labels.max()) for d in [*task.domains, *filter(None, [task.probe])])
    fits = task.classes in ((len(names),) if names else (usual, needed))
    if needed and not task.source.dense and (needed > task.classes or not fits):
        raise ValueError(
            f"{task.source.name} has {task.classes} classes, the data {len(names) or needed}"
            + ("; --classes lists the model's in order" if names else "")
        )
    return task

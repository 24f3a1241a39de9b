"""The benchmarks and users' files as domains: where each is found or fetched, and its layout."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

lazy import numpy as np
lazy from torchvision import datasets

lazy from ctta_eval import checkpoints, classes, digests, files, generated, readers
lazy from ctta_eval.models import Source
lazy from ctta_eval.protocol import Task
lazy from ctta_eval.streams import Domain, Selection

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur",
    "zoom_blur", "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate",
    "jpeg_compression",
)  # fmt: skip
ZENODO = "https://zenodo.org/records"
DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="


@dataclass(frozen=True)
class Store:
    """Where the data sets lie, and whether what is missing may be fetched."""

    given: Path | None = None
    download: bool = False

    @property
    def root(self) -> Path:
        return (self.given or files.home() / "data").absolute()

    def of(self, name: str) -> Path:
        """The data set's own folder, if the root is its parent."""
        return self.root / name if (self.root / name).is_dir() else self.root

    def missing(self, name: str, remedy: str, tree: str) -> ValueError:
        return ValueError(f"found no {name} in {self.root}. {remedy}. Expected: {tree}")


# CIFAR

CIFAR_C = {  # name, archive and md5
    "cifar10": ("CIFAR-10-C", f"{ZENODO}/2535967/files/CIFAR-10-C.tar",
                "56bf5dcef84df0e2308c6dcbcbbd8499"),
    "cifar100": ("CIFAR-100-C", f"{ZENODO}/3555552/files/CIFAR-100-C.tar",
                 "11f0ed0f1191edbf9fa23466ae6021d3"),
}  # fmt: skip
VIDA = {  # the Drive ids of ViDA's source models, which both papers use
    "cifar10": "1pAoz4Wwos74DjWPQ5d-6ntyjQkmp9FPE",
    "cifar100": "1yRekkpkIdwX_LFsOh4Ba9ndaECnY-UC-",
}
CIFAR_WORDS = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "cifar100": """apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy
        bridge bus butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud
        cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish forest fox girl
        hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree
        motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck
        pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal
        shark shrew skunk skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper
        table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
        willow_tree wolf woman worm""",
}
CIFAR_CLASSES = {dataset: tuple(words.split()) for dataset, words in CIFAR_WORDS.items()}


def find_cifar_c(store: Store, dataset: str) -> Path | None:
    name, url, md5 = CIFAR_C[dataset]
    folder = readers.locate(store.of(name), "labels.npy")
    if folder and folder.name in {other for other, *_ in CIFAR_C.values()} - {name}:
        folder = None
    if folder is None and store.download:
        return readers.locate(files.download_archive(url, store.root / name, md5), "labels.npy")
    return folder


def cifar_c(folder: Path, dataset: str, selection: Selection) -> list[Domain]:
    """The official files, in which the five severities are stacked."""
    labels, names = readers.load_array(folder / "labels.npy"), CIFAR_CLASSES[dataset]

    def domain(name: str, severity: int) -> Domain:
        images = readers.load_array(path := folder / f"{name}.npy")
        if images.shape != (len(labels), 32, 32, 3) or len(labels) % 5:
            raise ValueError(
                f"{path} has shape {images.shape}; expected five severities of 32 px images, "
                f"one for each of the {len(labels)} labels"
            )
        part = slice((severity - 1) * len(labels) // 5, severity * len(labels) // 5)
        return readers.from_arrays(name, images[part], labels[part], names, path)

    chosen = selection.names(CORRUPTIONS)
    return selection.by_severity(lambda severity: [domain(name, severity) for name in chosen])


def clean_cifar(store: Store, dataset: str, train: bool) -> Domain | None:
    """torchvision's CIFAR, if it is in the store."""
    kind, root = datasets.CIFAR10 if dataset == "cifar10" else datasets.CIFAR100, store.root
    if store.download and not readers.locate(root, kind.base_folder):
        files.download_archive(kind.url, root / f"{dataset}-clean", kind.tgz_md5)
    inside = root.name == kind.base_folder
    parent = root.parent if inside else readers.locate(root, kind.base_folder)
    if parent is None:
        return None
    try:
        found = kind(parent, train)
    except RuntimeError as error:
        raise ValueError(f"{parent / kind.base_folder} is incomplete or damaged") from error
    return readers.from_arrays(dataset, found.data, np.array(found.targets), found.classes, parent)


def vida_checkpoint(dataset: str, download: bool = False) -> Path:
    path = files.home() / "models" / f"vida_{dataset}.t7"
    return files.download(DRIVE + VIDA[dataset], path, check=checkpoints.read) if download else path


# ImageNet

IMAGENET_C = {  # archive: md5, and its corruptions
    "noise": ("e80562d7f6c3f8834afb1ecf27252745", CORRUPTIONS[:3]),
    "blur": ("2d8e81fdd8e07fef67b9334fa635e45c", CORRUPTIONS[3:7]),
    "weather": ("33ffea4db4d93fe4a428c40a6ce0c25d", CORRUPTIONS[7:11]),
    "digital": ("89157860d7b10d5797849337ca2e5c03", CORRUPTIONS[11:]),
}
IMAGENET_3DCC = (
    "near_focus", "far_focus", "bit_error", "color_quant", "flash", "fog_3d", "h265_abr",
    "h265_crf", "iso_noise", "low_light", "xy_motion_blur", "z_motion_blur",
)  # fmt: skip
ROBUSTBENCH = (
    "https://raw.githubusercontent.com/RobustBench/robustbench/master/robustbench/helper_files/"
    "imagenet_test_image_ids.txt",
    "8de8bbba2cf05cb54190e49247375985",
)
ROBUSTBENCH_LINES = "eb6fc582906df765"  # the digest of that list, however it was saved


def robustbench_ids(download: bool) -> Path:
    path = files.home() / "imagenet_test_image_ids.txt"
    if not (download or path.exists()):
        raise ValueError("the paper preset needs RobustBench's 5,000 ids: add --download or --ids")
    return files.download(ROBUSTBENCH[0], path, ROBUSTBENCH[1])


def are_robustbenchs(ids: list[str]) -> bool:
    return digests.of(ids) == ROBUSTBENCH_LINES


def imagenet_archive(corruption: str) -> tuple[str, str, str]:
    """The name, address and md5 of the archive that holds it."""
    for name, (md5, corruptions) in IMAGENET_C.items():
        if corruption in corruptions:
            return name, f"{ZENODO}/2235448/files/{name}.tar", md5
    return corruption, f"https://datasets.epfl.ch/3dcc/imagenet_3dcc/{corruption}.tar.gz", ""


def imagenet_folders(store: Store, name: str, wanted: Sequence[str], every: bool) -> list[Path]:
    """Each corruption's folder, with or without the archives' `noise/`, `blur/` level."""
    found, tree = [], f"{name}/<corruption>/5/<wnid>/*.JPEG"
    for corruption in wanted:
        markers = [f"{corruption}/{severity}" for severity in range(1, 6)]
        parent = readers.locate(store.of(name), *markers)
        if parent is None and store.download:
            part, url, md5 = imagenet_archive(corruption)
            target = store.root if store.root.name == name else store.root / name
            parent = readers.locate(files.download_archive(url, target / part, md5), *markers)
        if parent:
            found.append(parent / corruption)
        elif every:
            raise store.missing(corruption, "Add --download", tree)
    if not found:
        raise store.missing(name, "Add --download, or use --clean FOLDER", tree)
    return found


def imagenet_c(folder: Path, severity: int, ids: Sequence[str]) -> Domain:
    """One corruption of ImageNet-C or -3DCC: the listed images in order, or else all on disk."""
    if not (level := folder / str(severity)).is_dir():
        raise ValueError(f"{folder} has no folder for severity {severity}")
    if not ids:
        return replace(readers.from_folder(level), name=folder.name)
    paths = [os.path.join(level, *name.split("/")) for name in ids]
    if missing := [path for path in paths if not os.path.isfile(path)]:
        raise ValueError(f"{len(missing)} listed images are missing, first {missing[0]}")
    return readers.from_files(folder.name, paths, [name.partition("/")[0] for name in ids])


# ACDC


def acdc(root: Path, condition: str, classes: int) -> Domain:
    """One condition of the train split, in sorted order."""
    scenes = readers.image_files(root / "rgb_anon" / condition / "train")
    names = (readers.short_name(scene).removesuffix("_rgb_anon.png") for scene in scenes)
    maps = [str(root / "gt" / condition / "train" / f"{n}_gt_labelTrainIds.png") for n in names]
    return readers.from_scenes(condition, scenes, maps, classes)


# CLIP's data sets

VLCS_CLASSES = ("bird", "car", "chair", "dog", "person")
OTHER_NAMES = {  # of domains, in the original archives
    "Real_World": "Real World", "Caltech101": "CALTECH", "LabelMe": "LABELME", "SUN09": "SUN",
    "VOC2007": "PASCAL",
}  # fmt: skip


def cifar_10_1(store: Store) -> Domain:
    if not (folder := readers.locate(store.root, "cifar10.1_v6_data.npy")):
        remedy = "Get it from https://github.com/modestyachts/CIFAR-10.1"
        raise store.missing("CIFAR-10.1", remedy, "CIFAR-10.1/cifar10.1_v6_{data,labels}.npy")
    x, labels = (readers.load_array(folder / f"cifar10.1_v6_{n}.npy") for n in ("data", "labels"))
    domain = readers.from_arrays("cifar10.1", x, labels, CIFAR_CLASSES["cifar10"], folder)
    return readers.interleaved(domain)


def styles(store: Store, title: str, names: Sequence[str], remedy: str) -> list[Domain]:
    """Domains that are each a folder of classes."""
    spellings = [(name, OTHER_NAMES.get(name, name)) for name in names]
    if not (root := readers.locate(store.of(title), *spellings[-1])):
        raise store.missing(title, remedy, f"{title}/{{{','.join(names)}}}/<class>/*.jpg")
    folders = [root / (name if (root / name).is_dir() else other) for name, other in spellings]
    sets = (vlcs_splits(f) if (f / "full").is_dir() else readers.from_folder(f) for f in folders)
    return [replace(domain, name=name) for name, domain in zip(names, sets, strict=True)]


def vlcs_splits(folder: Path) -> Domain:
    """The original archive numbers its classes. Its `train` and `crossval` repeat `full`."""
    labels = {
        path: name
        for number, name in enumerate(VLCS_CLASSES)
        for split in ("full", "test")
        for path in readers.image_files(folder / split / str(number))
    }
    return readers.from_files(folder.name, [*labels], [*labels.values()]).shuffled()


# Users' files


def read_set(path: Path, scene_classes: int = 0, train: bool = False) -> Domain:
    """Scenes with this many classes; or else an .npz, torchvision's CIFAR, or a folder."""
    if scene_classes:
        return readers.scene_folder(path, scene_classes)
    if not path.is_dir():
        return readers.from_npz(path)
    if any("cifar" in folder.name for folder in (path, *readers.subfolders(path))):
        for dataset in CIFAR_C:
            if stock := clean_cifar(Store(path), dataset, train):
                return stock
    return readers.from_folder(path)


def domain_paths(root: Path, names: Sequence[str], count: int) -> dict[str, Path]:
    """The sets in `root`, or `root` itself if it is one set, given the model's classes."""
    found = readers.entries(root) if root.is_dir() else []
    parts = [Path(e) for e in found if e.is_dir() or e.name.lower().endswith(".npz")]
    stems = [readers.name_of(part) for part in parts]
    inner = [readers.subfolders(part) if part.is_dir() else None for part in parts]
    if not parts or {"images", "labels"} <= set(stems):
        return {readers.name_of(root): root}
    if len(parts) == 1 and inner[0] is not None:  # an archive's extra level, if it holds domains
        nested = sum(bool(readers.subfolders(folder)) for folder in inner[0]) > 1
        if nested or any(parts[0].glob("*.npz", case_sensitive=False)):
            return domain_paths(parts[0], names, count)
    known = [i is not None for i in classes.lookup(names or classes.usual(count), stems)]
    flat = all(folders == [] for folders in inner)  # folders of images: classes, or bare domains
    if None not in inner and (all(known) or (flat and any(known))):
        return {readers.name_of(root): root}
    if flat and not names and len(parts) == count:
        raise ValueError(f"the folders in {root} could be classes or domains; {classes.ADVICE}")
    readers.left_out([e.path for e in found if Path(e) not in parts], "which are in no domain")
    if len(paths := dict(zip(stems, parts, strict=True))) < len(parts):
        twice = next(stem for stem in stems if stems.count(stem) > 1)
        raise ValueError(f"{root} has two domains named {twice}; rename one of them")
    official = paths.keys() <= set(CORRUPTIONS)
    return {name: paths[name] for name in CORRUPTIONS if name in paths} if official else paths


def corrupted_task(clean: Domain, source: Source, selection: Selection) -> Task:
    clean, names = selection.limit(clean), selection.names(CORRUPTIONS)

    def corrupted(severity: int) -> list[Domain]:
        return [generated.corrupted(clean, name, severity, source.input.fit) for name in names]

    title = selection.title(f"generated corruptions of {clean.name}")
    return Task(title, source, selection.by_severity(corrupted))


def own_task(path: Path, corrupt: bool, source: Source, selection: Selection) -> Task:
    """Our corruptions of one clean set, or else the domains in `path` as they are."""
    if corrupt:
        return corrupted_task(read_set(path, scene_classes(source)), source, selection)
    paths = domain_paths(path, source.names, source.classes)
    domains = (read_set(paths[name], scene_classes(source)) for name in selection.names([*paths]))
    return Task(f"your domains in {path.name}", source, selection.as_they_are(domains))


def scene_classes(source: Source) -> int:
    return source.classes if source.input.dense else 0


def finished(task: Task, probe: Path | None, selection: Selection, vouched: bool) -> Task:
    """With the probe, and with the labels matched to the model's classes."""
    if probe:
        task = replace(task, probe=selection.limit(read_set(probe, scene_classes(task.source))))
    return task.matched(vouched)

"""Folders, arrays and scenes as `Domain`s. Paths of images are strings, which list faster."""

import os
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from ctta_eval import digests, files, images
from ctta_eval.streams import IGNORE, UNLABELLED, Domain

NAMES_UNDER = ("classes", "class_names", "label_names", "target_names", "names")
CLUTTER = (".", "__MACOSX", "Thumbs.db", "desktop.ini")


def lines(path: Path) -> list[str]:
    """The non-blank lines of a list of ids or names."""
    try:
        text = normalize("NFC", path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not (found := [line.strip() for line in text.splitlines() if line.strip()]):
        raise ValueError(f"{path} is empty")
    return found


def name_of(path: Path) -> str:
    """A class's or domain's name, with accents spelled the same on every system."""
    return normalize("NFC", path.name if path.is_dir() else path.stem)


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        visible = [entry for entry in found if not entry.name.startswith(CLUTTER)]
    return sorted(visible, key=lambda entry: normalize("NFC", entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in entries(folder) if entry.is_dir()]


def all_files(folder: str | Path) -> list[str]:
    return [p for e in entries(folder) for p in (all_files(e.path) if e.is_dir() else [e.path])]


def is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in images.SUFFIXES


def left_out(paths: Sequence[str], reason: str) -> None:
    if paths:
        files.note(f"left out {len(paths):,} of the files, {reason}, such as {paths[0]}")


def image_files(folder: Path) -> list[str]:
    found = all_files(folder)
    left_out([path for path in found if not is_image(path)], "which Pillow does not read")
    return [path for path in found if is_image(path)]


def locate(root: Path, *markers: str) -> Path | None:
    """The folder that holds one of `markers`: `root`, or one up to two levels below it."""
    level = [root] if root.is_dir() else []
    for depth in range(3):
        level = [p for folder in level for p in subfolders(folder)] if depth else level
        found = [folder for folder in level if any((folder / m).exists() for m in markers)]
        if len(found) > 1:
            raise ValueError(f"both {found[0]} and {found[1]} could be meant; pass one of them")
        if found:
            return found[0]
    return None


def from_files(
    name: str, paths: list[str], labels: Sequence[str] = (), absent: Iterable[str] = ()
) -> Domain:
    """`labels` name the files' classes. The `absent` classes need have no files."""
    if not paths:
        raise ValueError(f"found no images for {name}")
    index = {label: i for i, label in enumerate(sorted({*labels, *absent}))}
    numbers = np.array([index[label] for label in labels] or [UNLABELLED] * len(paths))

    def read(row: int) -> np.ndarray:
        return images.read_rgb(paths[row])

    def content(rows: np.ndarray) -> str:
        used = [paths[row] for row in rows.tolist()]
        return digests.of(digests.of_files(used), [short_name(path) for path in used])

    return Domain(name, numbers, tuple(index), np.arange(len(paths)), read, content, paths)


def short_name(path: str) -> str:
    return "/".join(path.rsplit(os.sep, 2)[-2:])


def from_folder(folder: Path) -> Domain:
    """A folder per class, interleaved by a fixed shuffle; or unlabelled images."""
    paths, root, inner = image_files(folder), folder, subfolders(folder)
    if len(inner) == 1 and len(subfolders(inner[0])) > 1:  # the level that unpacking often adds
        root, inner = inner[0], subfolders(inner[0])
    names, skip = {p.name: name_of(p) for p in inner}, len(os.path.join(root, ""))
    labels = [names.get(path[skip:].partition(os.sep)[0], "") for path in paths]
    if not any(labels):
        return from_files(name_of(folder), paths)
    if not all(labels):
        loose = paths[labels.index("")]
        raise ValueError(f"{loose} lies beside the class folders, so its class is unknown")
    return from_files(name_of(folder), paths, labels, names.values()).shuffled()


def load_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path}, which is truncated or wrong: {error}") from error


def from_arrays(
    name: str, x: np.ndarray, labels: np.ndarray | None, classes: Sequence[str], origin: object
) -> Domain:
    """Labels are numbers, which `classes` may name, or names."""
    if x.ndim != 4 or x.shape[3] != 3 or x.dtype != np.uint8 or not len(x):
        raise ValueError(f"{origin}: expected uint8 images (N, H, W, 3), not {x.dtype} {x.shape}")

    def content(rows: np.ndarray) -> str:
        return digests.of(rows, digests.of_all(x[row] for row in rows))

    rows = np.arange(len(x))
    domain = Domain(name, np.full(len(x), UNLABELLED), (), rows, x.__getitem__, content)
    if labels is None:
        return domain
    if labels.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"{origin}: {len(x)} images need as many labels, not {labels.shape}")
    if labels.dtype.kind in "US":
        names, labels = np.unique(labels.astype(str), return_inverse=True)
        classes = names.tolist()
    if not (labels >= 0).all() or (labels % 1).any():
        raise ValueError(f"{origin}: labels are class numbers from 0, or names")
    numbers = np.array(labels, np.int64).ravel()
    if classes and numbers.max() >= len(classes):
        raise ValueError(f"{origin} names {len(classes)} classes, but has label {numbers.max()}")
    return replace(domain, labels=numbers, classes=tuple(classes) or range(numbers.max() + 1))


def interleaved(domain: Domain) -> Domain:
    """Give a set that is stored class by class a fixed shuffle, as a folder of classes gets."""
    in_runs = np.count_nonzero(np.diff(domain.labels)) < len(np.unique(domain.labels))
    return domain.shuffled() if domain.classes and in_runs else domain


def from_npz(path: Path) -> Domain:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            keys = set(archive)
            if not (keys >= {"images", "labels"} or keys == {"images"}):
                raise ValueError(f"it needs the arrays images and labels, not {sorted(keys)}")
            names = next((archive[key] for key in NAMES_UNDER if key in keys), np.array([]))
            x, labels = archive["images"], archive.get("labels")
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if unread := keys - {"images", "labels", *NAMES_UNDER}:
        files.note(f"left out the arrays {', '.join(sorted(unread))} of {path}")
    classes = names.astype(str).ravel().tolist()
    return interleaved(from_arrays(name_of(path), x, labels, classes, path))


def from_scenes(name: str, scenes: list[str], maps: list[str], classes: int) -> Domain:
    """Images, and a label map for each."""
    domain = from_files(name, scenes)
    if classes > IGNORE:
        raise ValueError(f"label maps hold at most {IGNORE} classes, not the model's {classes}")
    for scene, path in zip(scenes, maps, strict=True):
        if not os.path.isfile(path):
            raise ValueError(f"{scene} has no label map {path}")
    masks = all(np.isin(images.read_map(path, classes), (0, IGNORE)).all() for path in maps)
    if masks and classes != 2:
        raise ValueError(f"{name}'s label maps hold only 0 and 255, of {classes} classes")
    if masks:
        files.note(f"{name}: the label maps hold only 0 and 255, so 255 is read as class 1")

    def read_map(row: int) -> np.ndarray:
        labels = images.read_map(maps[row], classes)
        return labels // IGNORE if masks else labels

    def content(rows: np.ndarray) -> str:
        return digests.of(domain.content(rows), digests.of_files([maps[i] for i in rows]), masks)

    zeros = np.zeros(len(scenes), int)
    return replace(domain, labels=zeros, classes=range(classes), content=content, read_map=read_map)


def scene_folder(folder: Path, classes: int) -> Domain:
    """`images/`, and `labels/` with a map of the same stem for each."""
    root = locate(folder, "images")
    if root is None or not (root / "labels").is_dir():
        raise ValueError(f"{folder} needs the folders images/ and labels/")

    def by_stem(part: Path) -> dict[Path, str]:
        found: dict[Path, str] = {}
        for path in image_files(part):
            stem = Path(path).relative_to(part).with_suffix("")
            if found.setdefault(stem, path) != path:
                raise ValueError(f"{found[stem]} and {path} have one stem; keep one of them")
        return found

    scenes, maps = by_stem(root / "images"), by_stem(root / "labels")
    paired = [maps.pop(stem, f"{root / 'labels' / stem}.png") for stem in scenes]
    left_out([*maps.values()], "which are label maps without an image")
    return from_scenes(name_of(folder), [*scenes.values()], paired, classes)

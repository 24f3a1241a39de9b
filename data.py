"""Benchmarks as streams: readers that give `Domain`s, and `stream`, which orders their batches.

A reader checks what it can at once, and reads pixels only when a batch asks for them.
"""

import hashlib
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from PIL import Image, ImageOps

CORRUPTIONS = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur",
    "zoom_blur", "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate",
    "jpeg_compression",
)  # fmt: skip
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
MAX_PIXELS = 150_000_000
UNLABELLED, IGNORE = -1, 255  # an image's label; a pixel's label

Reader = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Domain:
    name: str
    labels: np.ndarray  # (N,); zeros when there are label maps
    read: Reader  # indices (B,) -> uint8 (B, H, W, 3)
    digest: str  # tells one set of images from another
    files: Sequence[str] = ()
    maps: Reader | None = None  # indices (B,) -> uint8 (B, H, W)
    prepare: Callable[[], object] = lambda: None  # called on the main thread before `read`

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> Domain:
        if count and count > len(self):
            raise ValueError(f"{count} images were asked for, but {self.name} has only {len(self)}")
        return replace(self, labels=self.labels[:count])


def digest(*parts: Any) -> str:
    chunks = (p.tobytes() if isinstance(p, np.ndarray) else repr(p).encode() for p in parts)
    return hashlib.sha256(b"\0".join(chunks)).hexdigest()[:16]


def lines(path: Path) -> list[str]:
    """The non-blank lines of a list of ids or names."""
    try:
        text = normalize("NFC", path.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def name_of(path: Path) -> str:
    """A class's or domain's name, with accents spelled the same on every system."""
    return normalize("NFC", path.name if path.is_dir() else path.stem)


def entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=lambda path: normalize("NFC", path.name))


def subfolders(folder: Path) -> list[Path]:
    return [p for p in entries(folder) if p.is_dir()]


def image_files(folder: Path) -> list[Path]:
    nested = (image_files(p) if p.is_dir() else [p] for p in entries(folder))
    return [p for group in nested for p in group if p.suffix.lower() in IMAGE_SUFFIXES]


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


def unwrap(folder: Path) -> Path:
    """Step inside the single extra folder that unpacking an archive often adds."""
    inner = subfolders(folder)
    return inner[0] if len(inner) == 1 and len(subfolders(inner[0])) > 1 else folder


def holds_domains(folder: Path) -> bool:
    """Whether a lone folder wraps domains, as opposed to being a domain that holds classes."""
    inner = entries(folder)
    return (
        any(p.suffix == ".npz" for p in inner)
        or sum(p.is_dir() and bool(subfolders(p)) for p in inner) > 1
    )


def open_image(path: Path, header_only: bool = False) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise OSError(f"it has over {MAX_PIXELS // 10**6} megapixels")
            return image if header_only else ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error


def read_rgb(path: Path) -> Image.Image:
    image = open_image(path)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def fit(side: int, crop: float = 1.0, method: str = "bicubic", always: bool = False) -> Callable:
    """Resize the shorter side to side / crop and cut out the centre, as ImageNet models expect.

    A square image that is no larger than `side` is taken as cropped already, unless `always`.
    """

    def apply(image: Image.Image) -> Image.Image:
        cropped = image.width == image.height <= side and not always
        short = side if cropped else int(side / crop)
        width, height = (short * length // min(image.size) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        image = image.resize((width, height), Image.Resampling[method.upper()])
        return image.crop((left, top, left + side, top + side))

    return apply


def stack(arrays: list[np.ndarray], names: Sequence[object]) -> np.ndarray:
    for array, name in zip(arrays, names, strict=True):
        if array.shape != arrays[0].shape:
            raise ValueError(f"{name} and {names[0]} differ in size, so they cannot share a batch")
    return np.stack(arrays)


def from_files(name: str, paths: list[Path], labels: Sequence[int], shape: Callable) -> Domain:
    def read(index: np.ndarray) -> np.ndarray:
        chosen = [paths[i] for i in index]
        return stack([np.asarray(shape(read_rgb(path))) for path in chosen], chosen)

    if not paths:
        raise ValueError(f"found no images for {name}")
    files, sizes = [f"{p.parent.name}/{p.name}" for p in paths], [p.stat().st_size for p in paths]
    return Domain(name, np.array(labels), read, digest(files, sizes, list(labels)), files)


def from_folder(folder: Path, classes: Sequence[str], shape: Callable) -> Domain:
    """A folder per class, or unlabelled images. Classes are interleaved by a fixed shuffle."""
    inner, index = subfolders(unwrap(folder)), {name: i for i, name in enumerate(classes)}
    if not classes or not inner:
        paths = image_files(folder)
        return from_files(folder.name, paths, [UNLABELLED] * len(paths), shape)
    if strangers := [p for p in inner if name_of(p) not in index]:
        raise ValueError(f"{strangers[0]} is not one of the model's {len(classes)} classes")
    if loose := [p for p in entries(inner[0].parent) if p.suffix.lower() in IMAGE_SUFFIXES]:
        raise ValueError(f"{loose[0]} lies beside the class folders, so its class is unknown")
    pairs = [(path, index[name_of(p)]) for p in inner for path in image_files(p)]
    pairs = [pairs[i] for i in np.random.RandomState(0).permutation(len(pairs))]
    return from_files(folder.name, [p for p, _ in pairs], [label for _, label in pairs], shape)


def load_array(path: Path, key: str | None = None) -> np.ndarray:
    """A memory-mapped .npy, or one array of an .npz."""
    try:
        if key is None:
            return np.load(path, mmap_mode="r")
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return arrays[key]
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {path}, which is truncated or wrong: {error}") from error


def from_arrays(
    name: str, images: Callable[[], np.ndarray], labels: np.ndarray, origin: object
) -> Domain:
    """`images` is called for every batch, so a memory map never keeps its pages."""
    x, labels = images(), np.asarray(labels)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if x.ndim != 4 or x.shape[3] != 3 or x.dtype != np.uint8 or not len(x):
        raise ValueError(f"{origin}: expected uint8 images (N, H, W, 3), not {x.dtype} {x.shape}")
    if labels.shape != x.shape[:1] or labels.dtype.kind not in "iu" or labels.min() < 0:
        raise ValueError(
            f"{origin}: {len(x)} images need as many class numbers from 0, "
            f"not {labels.dtype} {labels.shape}"
        )
    labels = labels.astype(np.int64)
    sample = x[:: max(len(x) // 64, 1)]
    return Domain(name, labels, lambda index: np.asarray(images()[index]), digest(sample, labels))


def from_npz(path: Path) -> Domain:
    """The arrays `images` and `labels`."""
    images = load_array(path, "images")
    return interleaved(from_arrays(name_of(path), lambda: images, load_array(path, "labels"), path))


def interleaved(domain: Domain) -> Domain:
    """Give a set that is stored class by class a fixed shuffle, as a folder of classes gets."""
    if np.count_nonzero(np.diff(domain.labels)) >= len(np.unique(domain.labels)):
        return domain
    order = np.random.RandomState(0).permutation(len(domain))
    return replace(
        domain, labels=domain.labels[order], read=lambda index: domain.read(order[index])
    )


def cifar_c(folder: Path, severity: int, names: Sequence[str] = CORRUPTIONS) -> list[Domain]:
    """The official files, in which the five severities are stacked."""
    labels = load_array(folder / "labels.npy")
    part = slice((severity - 1) * len(labels) // 5, severity * len(labels) // 5)

    def domain(name: str) -> Domain:
        path = folder / f"{name}.npy"
        if (shape := load_array(path).shape) != (len(labels), 32, 32, 3) or len(labels) % 5:
            raise ValueError(
                f"{path} has shape {shape}; expected five severities of 32 px images, "
                f"one for each of the {len(labels)} labels"
            )
        return from_arrays(name, lambda: load_array(path)[part], labels[part], path)

    return [domain(name) for name in names]


def imagenet_c(
    folder: Path, severity: int, wnids: Sequence[str], ids: Sequence[str], shape: Callable
) -> Domain:
    """One corruption of ImageNet-C or -3DCC: the listed images in order, or else all on disk."""
    level = folder / str(severity)
    if not level.is_dir():
        raise ValueError(f"{folder} has no folder for severity {severity}")
    if not ids:
        return replace(from_folder(level, wnids, shape), name=folder.name)
    index = {name: i for i, name in enumerate(wnids)}
    if missing := [i for i in ids if i.split("/")[0] not in index or not (level / i).is_file()]:
        raise ValueError(f"{len(missing)} listed images are missing, first {level / missing[0]}")
    labels = [index[i.split("/")[0]] for i in ids]
    return from_files(folder.name, [level / i for i in ids], labels, shape)


def from_scenes(name: str, pairs: list[tuple[Path, Path]], classes: int) -> Domain:
    """Images and label maps, which hold class numbers as grey levels or palette indices."""

    def read_map(path: Path) -> np.ndarray:
        values = np.asarray(open_image(path))
        if values.ndim == 3 and (values[..., :3] == values[..., :1]).all():
            values = values[..., 0]
        if values.ndim != 2:
            raise ValueError(f"{path} holds colours; a label map holds class numbers")
        if ((values >= classes) & (values != IGNORE)).any():
            raise ValueError(f"{path} has labels beyond the model's {classes} classes and {IGNORE}")
        return values.astype(np.uint8)

    def maps(index: np.ndarray) -> np.ndarray:
        return stack([read_map(pairs[i][1]) for i in index], [pairs[i][1] for i in index])

    for image, label in pairs:
        if not label.is_file():
            raise ValueError(f"{image} has no label map {label}")
    domain = from_files(name, [image for image, _ in pairs], [0] * len(pairs), lambda image: image)
    sizes = [label.stat().st_size for _, label in pairs]
    return replace(domain, maps=maps, digest=digest(domain.digest, sizes))


def scene_folder(folder: Path, classes: int) -> Domain:
    """`images/`, and `labels/` with a map of the same stem for each."""
    root = locate(folder, "images")
    if root is None or not (root / "labels").is_dir():
        raise ValueError(f"{folder} needs the folders images/ and labels/")
    images, labels = root / "images", root / "labels"
    maps = {p.relative_to(labels).with_suffix(".png"): p for p in image_files(labels)}
    keys = {p: p.relative_to(images).with_suffix(".png") for p in image_files(images)}
    return from_scenes(
        folder.name, [(p, maps.get(k, labels / k)) for p, k in keys.items()], classes
    )


def acdc(root: Path, condition: str, classes: int) -> Domain:
    """One condition of ACDC's train split, in sorted order."""
    images, gt = (root / part / condition / "train" for part in ("rgb_anon", "gt"))
    pairs = [
        (p, gt / p.parent.name / f"{p.stem.removesuffix('_rgb_anon')}_gt_labelTrainIds.png")
        for p in image_files(images)
    ]
    return from_scenes(condition, pairs, classes)


class Step(NamedTuple):
    """One batch. A method sees only its pixels."""

    domains: list[Domain]
    which: np.ndarray  # (B,) each image's place in `domains`
    image: np.ndarray  # (B,) its place in that domain
    round: int = 1
    reset: bool = False  # start again from the source before this batch
    role: str = "adapt"  # or only predict: "frozen" or "probe"


def stream(
    domains: list[Domain],
    batch_size: int,
    kind: str = "continual",
    order: int = 0,
    rounds: int = 1,
    adapt_on: int | None = None,
    probe: Domain | None = None,
) -> Iterator[Step]:
    """Domains of one name, such as a gradual stream's severities, stay together.

    A non-zero `order` seeds a shuffle of the names. After `adapt_on` names the model is frozen.
    The `probe` follows each domain, and is only predicted.
    """
    names, rng = list(dict.fromkeys(d.name for d in domains)), np.random.RandomState(order)
    names = [names[i] for i in rng.permutation(len(names))] if order else names
    groups = [[d for d in domains if d.name == name] for name in names]
    groups = [[d for group in groups for d in group]] if kind == "mixed" else groups

    def steps(group: list[Domain], turn: int, role: str) -> Iterator[Step]:
        adapt = role == "adapt"
        which = np.repeat(np.arange(len(group)), [len(d) for d in group])
        index = np.concatenate([np.arange(len(d)) for d in group])
        place = rng.permutation(len(index)) if kind == "mixed" and adapt else np.arange(len(index))
        if kind == "sorted" and role != "probe":
            place = np.concatenate([d.labels for d in group]).argsort(kind="stable")
        for start in range(0, len(place), batch_size):
            part = place[start : start + batch_size]
            reset = adapt and (kind == "episodic" or (kind == "reset" and start == 0))
            yield Step(group, which[part], index[part], turn, reset, role)

    for turn in range(1, rounds + 1):
        for i, group in enumerate(groups):
            yield from steps(group, turn, "frozen" if adapt_on and i >= adapt_on else "adapt")
            if probe:
                after = "mixed" if kind == "mixed" else group[0].name
                yield from steps([replace(probe, name=f"clean after {after}")], turn, "probe")


def load(step: Step) -> tuple[np.ndarray, np.ndarray]:
    """A batch's images (B, H, W, 3), and its labels (B,) or label maps (B, H, W)."""
    parts = [(step.domains[w], step.image[step.which == w]) for w in np.unique(step.which)]
    images = [d.read(index) for d, index in parts]
    labels = [d.maps(index) if d.maps else d.labels[index] for d, index in parts]
    if len({x.shape[1:] for x in images}) > 1:
        raise ValueError("the domains' images differ in size, so they cannot share a batch")
    back = step.which.argsort(kind="stable").argsort()
    return np.concatenate(images)[back], np.concatenate(labels)[back]


def prefetch(
    steps: Iterable[Step], fetch: Callable[[Step], Any], workers: int
) -> Iterator[tuple[Step, Any]]:
    """Run `fetch` a few steps ahead on threads; Pillow and NumPy release the interpreter lock."""
    pending: deque[tuple[Step, Future]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for step in steps:
            for domain in step.domains:
                domain.prepare()
            pending.append((step, pool.submit(fetch, step)))
            if len(pending) > workers:
                ready, future = pending.popleft()
                yield ready, future.result()
        yield from ((ready, future.result()) for ready, future in pending)

"""Domains, which part of them is used, and the order in which their batches arrive."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ctta_eval import digests

UNLABELLED, IGNORE = -1, 255  # an image's label; a pixel's label
GRADUAL = (1, 2, 3, 4, 5, 4, 3, 2, 1)
ASPECT_TOLERANCE = 0.02  # between a scene and its label map, which may be a rounded reduction
SPELLS = 10  # a Dirichlet stream shares each class out over this many spells of time

type Fit = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Domain:
    """Pixels are read only when a batch asks for them."""

    name: str
    labels: np.ndarray  # (N,); zeros when there are label maps
    classes: tuple[str, ...] | range  # the labels' names; a range of bare numbers; () unlabelled
    rows: np.ndarray  # (N,) each image's place in its array or list of files
    read: Callable[[int], np.ndarray]  # row -> uint8 (H, W, 3)
    content: Callable[[np.ndarray], str]  # rows -> a digest of their pixels and label maps
    files: Sequence[str] = ()  # by row
    read_map: Callable[[int], np.ndarray] | None = None  # row -> uint8 (H, W)
    prepare: Callable[[], object] = lambda: None  # called on the main thread before `read`

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, index: np.ndarray | slice) -> Domain:
        return replace(self, labels=self.labels[index], rows=self.rows[index])

    def shuffled(self) -> Domain:
        return self.take(np.random.RandomState(0).permutation(len(self)))

    def example(self, i: int, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """The i-th image, and its label or label map."""
        image = fit(self.read(row := self.rows[i]))
        if not self.read_map:
            return image, self.labels[i]
        (height, width, _), (rows, columns) = image.shape, (labels := self.read_map(row)).shape
        if abs(width * rows / (height * columns) - 1) > ASPECT_TOLERANCE:
            raise ValueError(f"{self.files[row]} is {width}x{height}, its labels {columns}x{rows}")
        return image, labels

    def digest(self) -> str:
        return digests.of(self.content(self.rows), self.labels)


@dataclass(frozen=True)
class Selection:
    """Which of a data set's domains, severities and images are used."""

    only: Sequence[str] = ()
    severities: tuple[int, ...] = ()  # none asked for: the strongest
    images: int | None = None  # a count that was asked for must exist; 0: all
    cap: int | None = None  # otherwise, at most this many

    def names(self, available: Sequence[str]) -> Sequence[str]:
        if unknown := [name for name in self.only if name not in available]:
            raise ValueError(f"there is no domain {unknown[0]}; choose from {', '.join(available)}")
        return self.only or available

    def limit(self, domain: Domain) -> Domain:
        if self.images and self.images > len(domain):
            raise ValueError(
                f"{self.images} images were asked for, but {domain.name} has only {len(domain)}"
            )
        return domain.take(slice(self.cap if self.images is None else self.images or None))

    def by_severity(self, read: Callable[[int], list[Domain]]) -> list[Domain]:
        severities = self.severities or (5,)
        domains = {level: [self.limit(d) for d in read(level)] for level in set(severities)}
        return [domain for level in severities for domain in domains[level]]

    def as_they_are(self, domains: Iterable[Domain]) -> list[Domain]:
        if self.severities:
            raise ValueError("these domains have no severities to choose from")
        return [self.limit(domain) for domain in domains]

    def title(self, name: str) -> str:
        first, *others = self.severities or (5,)
        return name if others else f"{name}, severity {first}"


class Step(NamedTuple):
    """One batch. A method sees only its pixels."""

    images: list[tuple[Domain, int]]  # each one's domain, and its place there
    round: int = 1
    first: bool = False  # of its domain
    role: str = "adapt"  # or only predict: "frozen" or "probe"


@dataclass(frozen=True)
class Stream:
    kind: str = "continual"
    order: int = 0  # seeds a shuffle of the domains, unless 0, and the label shift
    rounds: int = 1
    adapt_on: int | None = None  # the model is frozen after this many domains
    label_shift: tuple[str, float] | None = None  # long-tail, dirichlet or subset, and its number

    def shifted(self, domains: list[Domain]) -> list[Domain]:
        """The domains with their classes in other proportions, or in another order."""
        if not self.label_shift:
            return domains
        (kind, number), rng = self.label_shift, np.random.default_rng(self.order)
        present = rng.permutation(np.unique(np.concatenate([d.labels for d in domains])))
        if kind == "subset" and number > len(present):
            raise ValueError(f"a subset of {number} classes was asked for, of only {len(present)}")
        rank = np.zeros(present.max() + 1, int)  # the same in every domain
        rank[present] = np.arange(len(present))

        def chosen(ranks: np.ndarray) -> np.ndarray:
            if kind == "subset":
                return ranks < number
            if kind == "long-tail":  # the last class keeps one image in `number`
                return rng.random(len(ranks)) < number ** (-ranks / max(len(present) - 1, 1))
            shares = rng.dirichlet([number] * SPELLS, len(present))
            spells = rng.multinomial(1, shares[ranks]).argmax(1)  # when each image arrives
            return spells.argsort(kind="stable")

        domains = [d.take(chosen(rank[d.labels])) for d in domains]
        if empty := [d.name for d in domains if not len(d)]:
            raise ValueError(f"the label shift leaves no images in {empty[0]}")
        return domains

    def steps(
        self, domains: list[Domain], batch_size: int, probe: Domain | None = None
    ) -> Iterator[Step]:
        """Domains of one name, such as a gradual stream's severities, stay together."""
        domains, rng = self.shifted(domains), np.random.RandomState(self.order)
        names = list(dict.fromkeys(d.name for d in domains))
        names = [names[i] for i in rng.permutation(len(names))] if self.order else names
        groups = {name: [d for d in domains if d.name == name] for name in names}
        if self.kind == "mixed":
            groups = {"mixed": [d for group in groups.values() for d in group]}

        def batches(group: list[Domain], turn: int, role: str) -> Iterator[Step]:
            images = [(domain, i) for domain in group for i in range(len(domain))]
            if self.kind == "mixed" and role == "adapt":
                images = [images[i] for i in rng.permutation(len(images))]
            if self.kind == "sorted" and role != "probe":
                images.sort(key=lambda image: image[0].labels[image[1]])
            for start in range(0, len(images), batch_size):
                yield Step(images[start : start + batch_size], turn, start == 0, role)

        for turn in range(1, self.rounds + 1):
            for i, (name, group) in enumerate(groups.items()):
                frozen = self.adapt_on and i >= self.adapt_on
                yield from batches(group, turn, "frozen" if frozen else "adapt")
                if probe:
                    yield from batches([replace(probe, name=f"clean after {name}")], turn, "probe")


class Batch(NamedTuple):
    step: Step
    images: Sequence[np.ndarray]  # uint8 (H, W, 3) each
    labels: np.ndarray  # (B,), or label maps (B, H, W)


def load(steps: Iterable[Step], fit: Fit, workers: int = 1) -> Iterator[Batch]:
    """Read a few steps ahead on threads; Pillow and NumPy release the interpreter lock."""

    def prepared(step: Step) -> Step:
        for domain, _ in step.images:
            domain.prepare()
        return step

    def read(step: Step) -> Batch:
        images, labels = zip(*(domain.example(i, fit) for domain, i in step.images), strict=True)
        if len({array.shape for array in labels}) > 1:
            raise ValueError("scenes of different sizes cannot share a batch; use batch size 1")
        return Batch(step, images, np.stack(labels))

    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(read, map(prepared, steps), buffersize=workers)

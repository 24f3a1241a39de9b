"""Which of the model's outputs each of the data's classes is. Names decide; nothing is guessed."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from unicodedata import normalize

import numpy as np
lazy from timm.data import ImageNetInfo

from ctta_eval import files
from ctta_eval.streams import Domain

ADVICE = "give --classes FILE, which lists the model's classes in order as the data names them"
COVERED = 0.9  # bare class numbers must reach this share of the model's
SHOWN = 30  # classes of a printed mapping


@functools.cache
def imagenet() -> dict[str, str]:
    """Each of the 1,000 wnids, with its words, such as "tench, Tinca tinca"."""
    info = ImageNetInfo()
    return {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}


def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize("NFKC", name).casefold()).strip()


def natural(name: str) -> list[str]:
    """Sorts class2 before class10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def lookup(own: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Each name's place in the model's `own`: as spelled, or else if only one class goes by it."""
    exact, loose = {name: i for i, name in enumerate(own)}, defaultdict(set)
    for i, name in enumerate(own):
        words = imagenet().get(name, name)
        for alias in (name, words, *words.split(",")):
            loose[plain(alias)].add(i)
    if len(exact) < len(own):  # a name that two classes share decides nothing
        exact = {name: i for name, i in exact.items() if own.count(name) == 1}
    unique = {alias: min(places) for alias, places in loose.items() if len(places) == 1}
    if set(names) == set(map(str, range(len(own)))):  # folders 0, 1, 2 and so on
        unique = {name: int(name) for name in names} | unique
    return [exact.get(name, unique.get(plain(name))) for name in names]


def usual(count: int) -> list[str]:
    """The names that go without saying for a model with this many classes."""
    return list(imagenet()) if count == len(imagenet()) else []


def named(domains: Sequence[Domain]) -> list[tuple[str, ...]]:
    """The domains' distinct lists of class names."""
    return list(dict.fromkeys(d.classes for d in domains if isinstance(d.classes, tuple)))


def all_names(domains: Sequence[Domain]) -> list[str]:
    return sorted({name for names in named(domains) for name in names})


def only_order(domains: Sequence[Domain], count: int) -> Sequence[str]:
    """For a model that names no classes: the data's, if every usual way to number them agrees."""
    names = all_names(domains)
    if names and set(names) <= set(usual(count)):
        return usual(count)
    if names and len(names) != count:
        raise ValueError(f"the model has {count} classes, the data {len(names)}; {ADVICE}")
    stored = [list(order) for order in named(domains) if len(order) == count]
    for other in (sorted(names, key=str.casefold), sorted(names, key=natural), *stored):
        if differ := [pair for pair in zip(names, other, strict=True) if pair[0] != pair[1]]:
            raise ValueError(
                f"the model does not name its classes, and either {differ[0][0]} or "
                f"{differ[0][1]} could come first; {ADVICE}"
            )
    return names


def match(
    domains: list[Domain], own: Sequence[str], count: int, vouched: bool
) -> tuple[list[Domain], tuple[str, ...]]:
    """The domains labelled by the model's `count` outputs, and those outputs' names.

    `vouched`: bare numbers are known to be the model's, even if most of its classes are absent.
    """
    reach = max((len(d.classes) for d in domains if isinstance(d.classes, range)), default=0)
    if reach > count or (0 < reach <= COVERED * count and not vouched):
        raise ValueError(f"the model has {count} classes, the data {reach}; {ADVICE}")
    names, how = all_names(domains), "by name" if own else "in sorted order"
    own = tuple(own or only_order(domains, count))
    place = dict(zip(names, lookup(own, names) if names else [], strict=True))
    if strangers := [name for name, i in place.items() if i is None]:
        raise ValueError(f"{strangers[0]} is not one of the model's {count} classes; {ADVICE}")
    if names:
        pairs = [f"{i} {name}" for name, i in sorted(place.items(), key=lambda pair: pair[1] or 0)]
        more = f", and {len(pairs) - SHOWN} more" * (len(pairs) > SHOWN)
        files.note(f"classes, matched {how}: {', '.join(pairs[:SHOWN])}{more}")
    if reach and not any(d.read_map for d in domains):
        files.note("classes: labels without names are taken as the model's class numbers")

    def relabelled(domain: Domain) -> Domain:
        if not domain.classes or isinstance(domain.classes, range):
            return domain
        numbers = np.array([place[name] for name in domain.classes])
        return replace(domain, labels=numbers[domain.labels], classes=own)

    return [relabelled(domain) for domain in domains], own

"""Streams against their definitions."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctta_eval import readers, streams
from ctta_eval.streams import Stream


def numbered(name, number, count, classes=5):
    """Each image's pixels say which domain and image it is."""
    images = np.zeros((count, 1, 1, 3), np.uint8)
    images[:, 0, 0, :2] = [(number, i % 256) for i in range(count)]
    return readers.from_arrays(name, images, (np.arange(count) * 7 + number) % classes, (), name)


def labels_of(stream, domains):
    found = {}
    for domain, i in (image for step in stream.steps(domains, 50) for image in step.images):
        found.setdefault(domain.name, []).append(int(domain.labels[i]))
    return list(found.values())


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 12), st.integers(0, 3),
    st.integers(1, 2), st.sampled_from([None, ("dirichlet", 0.1)]),
)  # fmt: skip
@pytest.mark.parametrize("kind", ["continual", "mixed", "sorted"])
def test_a_stream_gives_each_image_once_a_round(kind, sizes, batch, order, rounds, shift):
    domains = [numbered(f"d{i}", i, size) for i, size in enumerate(sizes)]
    seen, firsts, by_domain = [], 0, {}
    steps = Stream(kind, order, rounds, label_shift=shift).steps(domains, batch)
    for step, images, labels in streams.load(steps, np.asarray, workers=2):
        assert 0 < len(images) <= batch
        firsts += step.first
        for image, label, (domain, _) in zip(images, labels, step.images, strict=True):
            number, i, _ = image[0, 0].tolist()
            assert label == (i * 7 + number) % 5 and domain.name == f"d{number}"
            seen.append((step.round, number, i))
            by_domain.setdefault((step.round, number), []).append(label)
    expected = [(r + 1, d, i) for r in range(rounds) for d, n in enumerate(sizes) for i in range(n)]
    assert (sorted(seen) if order or shift or kind != "continual" else seen) == expected
    assert firsts == rounds * (1 if kind == "mixed" else len(sizes))
    assert kind != "sorted" or all(labels == sorted(labels) for labels in by_domain.values())


def test_loading_runs_only_a_few_steps_ahead():
    taken, steps = [], Stream().steps([numbered("a", 0, 100)], 1)
    next(streams.load((taken.append(step) or step for step in steps), np.asarray, workers=2))
    assert 2 <= len(taken) <= 3


def test_orders_freezing_and_the_probe():
    domains = [numbered(name, i, 4) for i, name in enumerate("abcdef")]
    first, again, other = (
        [s.images[0][0].name for s in Stream(order=o).steps(domains, 4)] for o in (1, 1, 2)
    )
    assert first == again != other and sorted(first) == list("abcdef") != first
    assert len({d.name for d, _ in next(Stream("mixed").steps(domains, 8)).images}) > 2
    steps = Stream(adapt_on=1).steps(domains[:2], 4, probe=domains[2])
    assert [(s.images[0][0].name, s.role) for s in steps] == [
        ("a", "adapt"), ("clean after a", "probe"), ("b", "frozen"), ("clean after b", "probe"),
    ]  # fmt: skip


@given(st.integers(0, 50), st.integers(1, 5))
def test_a_subset_keeps_the_same_whole_classes_in_every_domain(order, count):
    stream = Stream(order=order, label_shift=("subset", count))
    a, b = map(Counter, labels_of(stream, [numbered("a", 0, 50), numbered("b", 1, 50)]))
    assert a == b and list(a.values()) == [10] * count


def test_a_long_tail_falls_geometrically_to_its_ratio():
    domains = [numbered("a", 0, 12_000, classes=3), numbered("b", 1, 12_000, classes=3)]
    a, b = (
        Counter(x).most_common() for x in labels_of(Stream(label_shift=("long-tail", 16)), domains)
    )
    assert [label for label, _ in a] == [label for label, _ in b]
    assert [count for _, count in a] == pytest.approx([4000, 1000, 250], rel=0.15)


def test_a_smaller_dirichlet_alpha_gives_longer_runs_of_one_class():
    def repeats(alpha):
        domain = numbered("a", 0, 2000).shuffled()
        (labels,) = labels_of(Stream(label_shift=("dirichlet", alpha)), [domain])
        return np.mean([a == b for a, b in itertools.pairwise(labels)])

    assert repeats(1000) == pytest.approx(1 / 5, abs=0.03) and repeats(0.1) > 0.5 > repeats(1)

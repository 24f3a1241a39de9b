"""What an eval script hands to the runner: a task, and the protocols that have published rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ctta_eval import classes
from ctta_eval.models import Source
from ctta_eval.preprocess import Input
from ctta_eval.streams import Domain, Stream


@dataclass(frozen=True)
class Protocol:
    """A run gets the published rows when its protocol equals theirs."""

    data: str
    images: tuple[tuple[str, int | None], ...]  # each domain's count, in order
    classes: tuple[str, ...]
    model: str
    weights: str | None  # their digest; None: the named model's own
    input: Input
    stream: Stream = Stream()


@dataclass(frozen=True)
class Task:
    title: str
    source: Source
    domains: list[Domain]
    metric: str = "error"
    probe: Domain | None = None  # clean images that are only predicted, after each domain
    published: Sequence[tuple[str, Protocol]] = ()  # under their keys in published.csv

    def matched(self, vouched: bool = False) -> Task:
        """With the labels numbered as the model numbers its classes."""
        if self.probe and not self.probe.classes:
            raise ValueError(f"the probe {self.probe.name} has no labels to score")
        source, probes = self.source, [self.probe] if self.probe else []
        sets, names = classes.match(self.domains + probes, source.names, source.classes, vouched)
        probe = sets.pop() if probes else None
        return replace(self, source=replace(source, names=names), domains=sets, probe=probe)

    def check(self, stream: Stream) -> None:
        by_class = stream.label_shift or stream.kind == "sorted"
        if by_class and any(d.read_map or not d.classes for d in self.domains):
            raise ValueError("a sorted stream or a label shift needs a class for every image")
        separate = 1 if stream.kind == "mixed" else len({d.name for d in self.domains})
        if stream.adapt_on and stream.adapt_on >= separate:
            raise ValueError("freezing the model must leave at least one separate domain to score")

    def describe(self, streams: Sequence[Stream]) -> list[dict[str, Any]]:
        """For each stream, all that must agree for two runs to share a table."""
        source, model = self.source, self.source.describe()
        distinct = {(d.name, d.content): d for d in self.domains}  # a gradual stream repeats them
        content = {key: domain.digest() for key, domain in distinct.items()}
        probe = self.probe and [len(self.probe), self.probe.digest()]
        images = tuple((d.name, len(d)) for d in self.domains)
        weights = model["weights"] if source.from_file else None
        ours = Protocol(self.title, images, source.names, source.name, weights, source.input)

        def described(stream: Stream) -> dict[str, Any]:
            self.check(stream)
            keys = [key for key, theirs in self.published if theirs == replace(ours, stream=stream)]
            domains = stream.shifted(self.domains)
            return {
                "data": self.title,
                "domains": [[d.name, len(d), content[d.name, d.content]] for d in domains],
                "probe": probe,
                "model": model,
                "classes": source.names if source.input.dense else (),  # for the table of IoUs
                "published": keys[0] if keys else None,
                "metric": self.metric,
                "stream": stream.kind,
                "order": stream.order,
                "rounds": stream.rounds,
                "adapt_on": stream.adapt_on,
                "label_shift": stream.label_shift,
            }

        return [described(stream) for stream in streams]

"""Tent (Wang et al., ICLR 2021): the norm layers minimise the prediction's entropy.

Scores the prediction from before the update. Rates are those that ViDA used on ViTs and WATT on
CLIP; segmentation takes CoTTA's.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Generator, Tensor

from ctta_eval.baselines import base


@dataclass(frozen=True)
class Config(base.Config):
    PAPER: ClassVar = {
        "cifar100": {"lr": 3e-4},
        "imagenet": {"optimizer": "sgd", "lr": 1e-4},
        "acdc": {"lr": 7.5e-6},
        "clip": {"lr": 1e-4},
    }


class Tent(base.Source):
    Settings = Config

    def prepare(self) -> list[tuple[Any, float]]:
        return [(base.norm_weights(self.model), self.config.lr)]

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.run(self.model, x)
        return logits, base.cross_entropy(logits, logits).mean(), self.memory

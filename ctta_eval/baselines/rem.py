"""REM (Han et al., ICML 2025): consistency and ranked entropy over progressively masked views.

Scores the unmasked prediction from before the update.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

import d_align
from ctta_eval.baselines import base


@dataclass(frozen=True)
class Config(base.Config):
    masks: tuple[float, ...] = (0.1, 0.2)
    margin: float = 0.0  # a share of the largest entropy, log C


class REM(base.Source):
    Settings = Config

    def prepare(self) -> list[tuple[Any, float]]:
        self.network = d_align.Network(self.model, masking=True, bf16=self.bf16)
        return [(d_align.early_norms(self.model, 0.75), self.config.lr)]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.network(base.checked(x)).views[0]

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        views = self.network(x, self.config.masks).views
        ecl = sum(d_align.ecl(views[i], views[i + 1 :]) for i in range(len(views) - 1))
        erl = d_align.erl(views, self.config.margin * math.log(views[0].shape[1]))
        return views[0], ecl + erl, self.memory

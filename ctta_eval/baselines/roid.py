"""ROID (Marsden et al., WACV 2024): weighted soft likelihood ratio, consistency, a pull to the
source, and prior correction.

Scores the prior-corrected prediction from before the update.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from ctta_eval.baselines import base
from d_align import entropy


@dataclass(frozen=True)
class Config(base.Config):
    PAPER: ClassVar = {"imagenet": {"optimizer": "sgd", "lr": 2.5e-4}}

    pull: float = 0.01


def min_max(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


class ROID(base.Source):
    Settings = Config

    def prepare(self) -> list[tuple[Any, float]]:
        return [(base.norm_weights(self.model), self.config.lr)]

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.run(self.model, x)
        p = logits.detach().softmax(1)
        (batch, classes), prior = p.shape, p.mean(0)
        marginal = self.memory if self.steps else torch.full_like(prior, 1 / classes)
        diversity = min_max(1 - F.cosine_similarity(marginal[None], p))
        weights = torch.exp(3 * diversity * min_max(-entropy(logits.detach())))
        kept = (diversity >= diversity.mean()).nonzero()[:, 0]

        q = logits[kept].softmax(1).clamp(max=0.99)
        losses = -(q * torch.log(q / (1 - q) + 1e-5)).sum(1)
        if len(kept):
            view = self.augment(x[kept], rng, degrade=False)
            losses = losses + base.symmetric_ce(self.run(self.model, view), logits[kept])
        smoothing = max(1 / batch, 1 / classes) / prior.max()
        corrected = logits * (prior + smoothing) / (1 + smoothing * classes)
        return corrected, weights[kept] @ losses / batch, marginal.lerp(prior, 0.1)

    def after_step(self, rng: Generator) -> None:
        torch._foreach_lerp_(self.weights, self.sources, self.config.pull)

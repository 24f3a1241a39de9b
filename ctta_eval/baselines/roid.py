"""ROID (Marsden et al., WACV 2024): weighted soft likelihood ratio, consistency, a pull to the
source, and prior correction.

Scores the prior-corrected prediction from before the update.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.utils.checkpoint import checkpoint

from ctta_eval.baselines import base
from d_align import entropy

MAX_PIXELS = 40 * 384**2  # of the images whose activations are kept at once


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

    def in_parts(self, x: Tensor) -> Tensor:
        """The same logits and gradients, but a large batch is recomputed part by part."""
        parts = x.split(max(MAX_PIXELS // x[0, 0].numel(), 1))
        norms = (m for m in self.model.modules() if isinstance(m, nn.BatchNorm2d))
        if len(parts) == 1 or not all(norm.track_running_stats for norm in norms):
            return self.run(self.model, x)
        return torch.cat([checkpoint(self.run, self.model, p, use_reentrant=False) for p in parts])

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        logits = self.in_parts(x)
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
            losses = losses + base.symmetric_ce(self.in_parts(view), logits[kept])
        smoothing = max(1 / batch, 1 / classes) / prior.max()
        corrected = logits * (prior + smoothing) / (1 + smoothing * classes)
        return corrected, weights[kept] @ losses / batch, marginal.lerp(prior, 0.1)

    def after_step(self, rng: Generator) -> None:
        torch._foreach_lerp_(self.weights, self.sources, self.config.pull)

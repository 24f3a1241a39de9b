"""CoTTA (Wang et al., CVPR 2022): a mean teacher over all weights, with stochastic restoration.

Scores the teacher, averaged over views wherever the source model is unsure.
"""

import copy
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

import moase_pp
from ctta_eval.baselines import base, tent


@dataclass(frozen=True)
class Config(base.Config):
    PAPER: ClassVar = tent.Config.PAPER | {
        "imagenet": {"optimizer": "sgd", "lr": 1e-4, "restore": 0.001, "confidence": 0.1,
                     "symmetric": True},
        "acdc": {"lr": 7.5e-6, "confidence": 0.69},
    }  # fmt: skip

    ema: float = 0.999
    restore: float = 0.01
    confidence: float = 0.92  # of the source; below it, the teacher averages views
    views: int = 32
    symmetric: bool = False


class CoTTA(base.MeanTeacher):
    Settings = Config

    def prepare(self) -> list[tuple[Any, float]]:
        base.use_batch_statistics(self.model)
        return [(self.model.parameters(), self.config.lr)]

    def finish(self) -> None:
        super().finish()
        for name, weight in self.model.named_parameters():  # not the class token or the positions
            weight.requires_grad_(name.endswith(("weight", "bias")))
        self.anchor = copy.deepcopy(self.teacher)
        if self.bf16:
            moase_pp.cast_frozen(self.anchor)

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        confidence = self.run(self.anchor, x).softmax(1).amax(1, keepdim=True)
        target = self.run(self.teacher, x)
        if target.ndim == 4:
            unsure = confidence < self.config.confidence
            target = torch.where(unsure, self.multiscale(x, target.shape[2:]), target)
            return target, F.cross_entropy(self.run(self.model, x), target.argmax(1)), self.memory
        if confidence.mean() < self.config.confidence:
            views = (self.augment(x, rng) for _ in range(self.config.views))
            target = torch.stack([self.run(self.teacher, view) for view in views]).mean(0)
        return target, self.distil(self.run(self.model, x), target), self.memory

    def multiscale(self, x: Tensor, size: torch.Size) -> Tensor:
        """The log of the teacher's mean prediction over 7 scales, each also flipped."""
        views = []
        for quarters in range(2, 9):
            scaled = F.interpolate(x, scale_factor=quarters / 4, mode="bilinear")
            for flip in ([], [3]):
                logits = self.run(self.teacher, scaled.flip(flip)).flip(flip)
                views.append(F.interpolate(logits, size, mode="bilinear").softmax(1))
        return torch.stack(views).mean(0).clamp(min=1e-30).log()

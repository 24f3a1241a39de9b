"""ViDA (Liu et al., ICLR 2024): a mean teacher with a low- and a high-rank adapter on each of the
attention's linear layers, weighted by the teacher's uncertainty.

Scores the teacher. The published rows start from adapters warmed up on source data; these start
at zero, so expect smaller gains.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from ctta_eval.baselines import base
from moase_pp import find_blocks


@dataclass(frozen=True)
class Config(base.Config):
    PAPER: ClassVar = {
        "cifar100": {"lr": 3e-4, "adapter_lr": 1e-6},
        "imagenet": {"optimizer": "sgd", "lr": 5e-7, "adapter_lr": 2e-7, "adapter_ema": 0.8,
                     "restore": 0.0, "threshold": 0.2, "symmetric": True},
    }  # fmt: skip

    lr: float = 1e-4
    adapter_lr: float = 1e-5
    ema: float = 0.999
    adapter_ema: float = 0.999
    restore: float = 0.1
    views: int = 10
    threshold: float = 0.05  # of uncertainty; above it the high-rank adapter leads
    symmetric: bool = False


class Adapters(nn.Module):
    """The rank-1 and rank-128 adapters of one linear layer, stacked."""

    gains: Tensor

    def __init__(self, layer: nn.Linear, rng: Generator) -> None:
        super().__init__()
        down = [torch.randn(rank, layer.in_features, generator=rng) / rank**2 for rank in (1, 128)]
        self.down = nn.Parameter(torch.cat(down))
        self.up = nn.Parameter(torch.zeros(layer.out_features, 129))
        self.register_buffer("gains", torch.ones(129))

    def add(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], self.down), self.up * self.gains)


class ViDA(base.MeanTeacher):
    Settings = Config

    def prepare(self) -> list[tuple[Any, float]]:
        backbone, rng = list(self.model.parameters()), Generator().manual_seed(self.config.seed)
        adapters = nn.ModuleList()
        for block in find_blocks(self.model):
            attention = next(m for m in block.children() if not isinstance(m, nn.LayerNorm))
            for layer in [m for m in attention.modules() if isinstance(m, nn.Linear)]:
                layer.vida = pair = Adapters(layer, rng)
                layer.register_forward_hook(pair.add)
                adapters.append(pair)
        return [(backbone, self.config.lr), (adapters.parameters(), self.config.adapter_lr)]

    def decays(self) -> list[float]:
        return [self.config.ema, self.config.adapter_ema]

    def allot(self, lead: Tensor) -> None:
        """Weight the high-rank adapters by 1 + lead and the low-rank ones by 1 - lead."""
        gains = torch.cat([(1 - lead).expand(1), (1 + lead).expand(128)])
        for module in self.modules():
            if isinstance(module, Adapters):
                module.gains = gains

    def predict(self, x: Tensor) -> Tensor:
        self.allot(self.memory)
        return super().predict(x)

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        self.allot(self.memory)
        views = (self.augment(x, rng) for _ in range(self.config.views))
        uncertainty = (
            0.1 * torch.stack([self.run(self.teacher, view) for view in views]).var(0).mean()
        )
        lead = torch.where(uncertainty >= self.config.threshold, uncertainty, -uncertainty)
        self.allot(lead)
        target = self.run(self.teacher, x)
        return target, self.distil(self.run(self.model, x), target), lead

"""What the baselines share: the API, the optimiser and the mean teacher."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

import moase_pp


@dataclass(frozen=True)
class Config:
    """Defaults are the CIFAR-10 settings; `PAPER` lists what other benchmarks change."""

    PAPER: ClassVar[dict[str, dict[str, Any]]] = {}

    optimizer: Literal["adam", "sgd"] = "adam"  # SGD has Nesterov momentum 0.9
    lr: float = 1e-3
    mean: tuple[float, ...] | None = None  # of the input, for augmentation; None: the model's own
    std: tuple[float, ...] | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool = False
    seed: int = 1

    def __post_init__(self) -> None:
        moase_pp.check_fields(self)

    @classmethod
    def paper(cls, benchmark: str) -> Self:
        return cls(**cls.PAPER.get(benchmark, {}))


class Source(nn.Module):
    """No adaptation. A baseline overrides `prepare`, to choose what learns, and `loss`."""

    Settings: ClassVar[Any] = Config
    scale: Tensor
    steps: int
    memory: Tensor  # whatever a baseline carries from one batch to the next

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        super().__init__()
        self.config: Any = replace(config or self.Settings(), **overrides)
        self.model = copy.deepcopy(model).float().requires_grad_(False)
        device = next(model.parameters()).device
        self.bf16 = moase_pp.use_bf16(self.config.precision, device)
        self.register_buffer(
            "scale", moase_pp.pixel_scale(model, self.config.mean, self.config.std)
        )
        self.groups = [(list(weights), lr) for weights, lr in self.prepare()]
        self.weights: list[Tensor] = [p.requires_grad_() for group, _ in self.groups for p in group]
        self.to(device).eval()
        if self.bf16:
            moase_pp.cast_frozen(self.model)
        self.sources = [p.detach().clone() for p in self.weights]
        self.finish()
        for network in self.children() if self.config.compile else []:
            network.compile()
        self.reset()

    def prepare(self) -> list[tuple[Any, float]]:
        """The weights that learn, in groups with their rates."""
        return []

    def finish(self) -> None:
        """Make whatever else needs the prepared model."""
        self.changing, self.scored = self.weights, self.model

    def loss(self, x: Tensor, rng: Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The logits to report, the loss, and the next value of `memory`."""
        raise NotImplementedError

    def after_step(self, rng: Generator) -> None:
        """Runs after the optimiser, without gradients."""

    def run(self, model: nn.Module, x: Tensor) -> Tensor:
        return moase_pp.run(model, x, self.bf16)

    def augment(self, x: Tensor, strengths: tuple[float, float, float], rng: Generator) -> Tensor:
        strength = torch.stack([x.new_full((), value) for value in strengths])
        return moase_pp.augment(x, strength, self.scale, rng)[0]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.run(self.scored, x.float())

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        if not self.weights or not len(x):
            return self.predict(x)
        rng = Generator(x.device).manual_seed(hash((self.config.seed, self.steps)))
        with torch.autocast(x.device.type, enabled=False):
            logits, loss, memory = self.loss(x.detach().to(torch.float32, copy=True), rng)
            loss.backward()
        if not moase_pp.all_finite([logits, loss, *(p.grad for p in self.weights)]):
            self.optimizer.zero_grad()
            return self.predict(x)
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.after_step(rng)
        self.steps, self.memory = self.steps + 1, memory.detach()
        return logits.detach()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.inference_mode(False)
    @torch.no_grad()
    def reset(self) -> None:
        for i, weight in enumerate(self.changing):
            weight.copy_(self.sources[i % len(self.sources)])
        groups = [{"params": group, "lr": lr} for group, lr in self.groups] or [{"params": []}]
        self.optimizer = (
            torch.optim.Adam(groups, fused=True)
            if self.config.optimizer == "adam"
            else torch.optim.SGD(groups, momentum=0.9, nesterov=True, foreach=True)
        )
        self.steps, self.memory = 0, self.scale.new_zeros(())

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        tensors = [t.detach() for t in (*self.changing, self.memory)]
        state = {"tensors": tensors, "optimizer": self.optimizer.state_dict(), "steps": self.steps}
        return copy.deepcopy(state)

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        *tensors, memory = state["tensors"]
        moase_pp.copy_all(self.changing, tensors)
        self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.steps, self.memory = state["steps"], memory.to(self.scale.device, copy=True)


class MeanTeacher(Source):
    """Scores an average of the student. Its config needs `ema` and `restore`."""

    def finish(self) -> None:
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        twin = dict(zip(self.model.parameters(), self.teacher.parameters(), strict=True))
        self.averages: list[Tensor] = [twin[p] for p in self.weights]  # type: ignore[index]
        self.changing, self.scored = self.weights + self.averages, self.teacher

    def distil(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (
            symmetric_ce(student, teacher).mean()
            if self.config.symmetric
            else cross_entropy(student, teacher).mean()
        )

    def after_step(self, rng: Generator) -> None:
        torch._foreach_lerp_(self.averages, self.weights, 1 - self.config.ema)
        moase_pp.restore(self.weights, self.sources, self.config.restore, rng)


def norm_weights(model: nn.Module) -> list[Tensor]:
    """Every norm layer's scale and shift. Batch norms switch to each batch's statistics."""
    norms = [
        m for m in model.modules() if isinstance(m, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d)
    ]
    for norm in norms:
        if isinstance(norm, nn.BatchNorm2d):
            norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    if not norms:
        raise ValueError(f"{type(model).__name__} has no norm layers to adapt")
    return [p for norm in norms for p in norm.parameters()]


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """For each image or pixel, against the target logits' softmax."""
    return F.cross_entropy(logits, target.softmax(1), reduction="none")


def symmetric_ce(a: Tensor, b: Tensor) -> Tensor:
    return (cross_entropy(a, b) + cross_entropy(b, a)) / 2

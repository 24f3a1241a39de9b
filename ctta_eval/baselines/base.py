"""What the baselines share: the API, the optimiser, the mean teacher and the views."""

import copy
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torchvision.transforms.v2 import functional as T

import moase_pp

COLOUR = [  # `view` applies these in a random order, each with a value drawn from its range
    (T.adjust_brightness, 0.6, 1.4),
    (T.adjust_contrast, 0.7, 1.3),
    (T.adjust_saturation, 0.5, 1.5),
    (T.adjust_hue, -0.06, 0.06),
    (T.adjust_gamma, 0.7, 1.3),
]


@dataclass(frozen=True)
class Config:
    """Defaults are the CIFAR-10 settings; `PAPER` lists what other benchmarks change."""

    PAPER: ClassVar[dict[str, dict[str, Any]]] = {}

    optimizer: Literal["adam", "sgd"] = "adam"  # SGD has Nesterov momentum 0.9
    lr: float = 1e-3
    mean: tuple[float, ...] | None = None  # of the input, for augmentation; None: the model's own
    std: tuple[float, ...] | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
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
        overrides.pop("compile", None)  # saved configs of releases before 0.3 hold it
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

    def augment(self, x: Tensor, rng: Generator, degrade: bool = True) -> Tensor:
        """`view` of an input on any scale. A wrong mean and std widen the range, and never clip."""
        pixels = x * self.scale[1] + self.scale[0]
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        pixels = torch.lerp(low, high, view((pixels - low) / (high - low), rng, degrade))
        return (pixels - self.scale[0]) / self.scale[1]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        return self.run(self.scored, checked(x))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        if not len(checked(x)) or not self.weights:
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
        pairs = zip(self.model.parameters(), self.teacher.parameters(), strict=True)
        self.twin: dict[Tensor, Tensor] = dict(pairs)
        self.changing = self.weights + [self.twin[p] for p in self.weights]
        self.scored = self.teacher

    def decays(self) -> list[float]:
        """The average's decay for each group of weights."""
        return [self.config.ema]

    def distil(self, student: Tensor, teacher: Tensor) -> Tensor:
        return (
            symmetric_ce(student, teacher).mean()
            if self.config.symmetric
            else cross_entropy(student, teacher).mean()
        )

    def after_step(self, rng: Generator) -> None:
        for (group, _), decay in zip(self.groups, self.decays(), strict=True):
            torch._foreach_lerp_([self.twin[p] for p in group], group, 1 - decay)
        moase_pp.restore(self.weights, self.sources, self.config.restore, rng)


def checked(x: Tensor) -> Tensor:
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(f"expected float images (B, C, H, W), not {x.dtype} {tuple(x.shape)}")
    return x


def view(x: Tensor, rng: Generator, degrade: bool) -> Tensor:
    """CoTTA's view of pixels in [0, 1], one draw a batch. ROID's has no `degrade`: blur, noise."""

    def uniform(low: float, high: float) -> float:
        return low + (high - low) * torch.rand((), generator=rng, device=x.device).item()

    for i in torch.randperm(len(COLOUR), generator=rng, device=x.device).tolist():
        adjust, low, high = COLOUR[i]
        x = adjust(x, uniform(low, high))
    height, width = x.shape[2:]
    shift = [round(uniform(-side / 8, side / 8)) for side in (width, height)]
    x = T.pad(x, [width // 2, height // 2], padding_mode="edge" if degrade else "reflect")
    x = T.affine(x, uniform(-15, 15), shift, uniform(0.9, 1.1), [0], T.InterpolationMode.BILINEAR)
    x = T.center_crop(x.flip(3) if uniform(0, 1) < 0.5 else x, [height, width])
    if degrade:
        x = T.gaussian_blur(x, [5, 5], [uniform(0.001, 0.5)])
        x = x + 0.005 * torch.randn(x.shape, generator=rng, device=x.device)
    return x.clamp(0, 1)


def use_batch_statistics(model: nn.Module) -> None:
    """A CNN's batch norms take each batch's statistics. SegFormer's keeps the source's."""
    if not any(isinstance(m, nn.LayerNorm) for m in model.modules()):
        for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None


def norm_weights(model: nn.Module) -> list[Tensor]:
    """Every norm layer's scale and shift, with the statistics set for adapting."""
    use_batch_statistics(model)
    norms = [
        m for m in model.modules() if isinstance(m, nn.LayerNorm | nn.GroupNorm | nn.BatchNorm2d)
    ]
    if not norms:
        raise ValueError(f"{type(model).__name__} has no norm layers to adapt")
    return [p for norm in norms for p in norm.parameters()]


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """For each image or pixel, against the target logits' softmax."""
    return F.cross_entropy(logits, target.softmax(1), reduction="none")


def symmetric_ce(a: Tensor, b: Tensor) -> Tensor:
    return (cross_entropy(a, b) + cross_entropy(b, a)) / 2

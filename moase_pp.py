"""MoASE++: continual test-time adaptation of a vision transformer, in one file.

"MoASE++: Mixture of Activation Sparsity Experts with Domain-Adaptive On-policy Distillation for
Continual Test Time Adaptation". An independent implementation; MIT licence.

    tta = MoASEPP(model)                            # our stable recipe; `model` is copied
    tta = MoASEPP(model, Config.paper("cifar10"))   # as printed
    logits = tta(x)                                 # predict, then adapt
    logits = tta.predict(x)                         # predict only
    tta.losses                                      # the latest update's terms

    Eq. 2       activation_scores       Eq. 11-13   reverse_kl
    Eq. 3, 8    sdd_masks               Eq. 14      consistency_loss
    Eq. 1, 4-9  MoASE                   Eq. 16, 17  Policy
    Sec. 5.2    augment                 Eq. 10, 15, 18, Sec. 5.3   MoASEPP.step

Departures from the paper in both recipes:
- Experts have a ReLU between Eq. 4's two layers, as in AdaptFormer, which the paper builds on.
- Student and teacher start equal, where Eq. 18 has no gradient. In the paper recipe, `tie_break`
  adds seeded noise to the student's experts; the stable recipe has a real signal instead.

What the stable recipe adds is at the end of the file. The paper's recipes work without it.
"""

import copy
import inspect
import math
import random
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, cast, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode

# Table I: HS, EMA alpha, views, temperature, weight. Section 7.1: the rate, and when it halves.
PAPER = {
    "cifar10": (48, 0.999, 2, 1.0, 0.5, 1e-4, 0),
    "cifar100": (192, 0.998, 1, 2.5, 0.1, 1e-4, 0),
    "imagenet": (192, 0.995, 1, 2.0, 0.3, 1e-4, 0),
    "acdc": (64, 0.999, 1, 1.5, 0.1, 2e-4, 3200),
}
BETAS = 0.9, 0.99  # Adam's (Section 7.1)


@dataclass(frozen=True)
class Config:
    """The defaults are our stable recipe; `paper` and `moase` give the printed ones."""

    # The adapter (Section 4.2). The first four are Table VIII's switches.
    moe: bool = True  # off: no adapters
    sdd: Literal["token", "channel", "off"] = "token"  # what SDD selects (Fig. 8a)
    dar: bool = False  # off: the router sees every token
    asg: bool = False  # off: fixed keep ratios
    experts: int = 4  # E
    top_experts: int | None = None  # |E_a|, which keep high activations; None: E / 2
    rank: int | tuple[int, ...] = 16  # r_i, Table I's HS: one for all experts, or one each
    score: Literal["l2", "mean"] = "l2"  # R in Eq. 2
    eta: float = 0.1  # Eq. 8
    tie_break: float = 0.0  # std of the student's second expert layers at the start
    # DA-OPD (Section 5)
    opd: bool = True  # off: plain MoASE
    policy: bool = False  # off: strengths are uniform, and a stable classifier only masks
    views: int = 1  # V
    temperature: float = 1.0  # T
    opd_weight: float = 1.0  # omega in Eq. 15
    ema: float = 0.0  # alpha in Eq. 10
    proximal: float = 0.0  # weight of plain MoASE's distance between student and teacher experts
    # Optimisation (Sections 5.3 and 7.1). A rate of 0 freezes its weights.
    lr: float = 1e-3  # adapters
    norm_lr: float = 0.0  # the blocks' norm layers
    backbone_lr: float = 0.0  # everything else
    halve_every: int = 0  # steps; 0: never
    restore: float = 0.0  # chance that a trained element returns to its source value, a step
    # Our stabiliser
    window: int = 128  # the images from which it estimates; 0: no stabiliser
    skew_limit: float = 0.7  # higher takes more streams for even; 0: the classes are even
    sharpen: float = 0.5  # temperature of the target; 0: as it is
    pull: float = 0.02  # the share by which weights return to the source, an update; 0: never
    mask: float = 0.25  # the share of tokens that the student's view lacks
    lens_lr: float = 0.06  # of the filter in front of a model that learns; 0: no lens
    prototypes: float = 0.8  # the most that their scores count in a logit; 0: no prototypes
    recall: bool = True  # off: the mix of classes under earlier looks is not used
    # Running
    mean: tuple[float, ...] | None = None  # x = (pixels - mean) / std; None: the model's own
    std: tuple[float, ...] | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    seed: int = 1

    def __post_init__(self) -> None:
        check_fields(self)
        if max(self.ema, self.restore, self.pull, self.mask, self.prototypes) >= 1:
            raise ValueError("ema, restore, pull, mask and prototypes must be below 1")
        if not (self.experts and self.views and self.temperature):
            raise ValueError("experts, views and temperature must be above 0")
        valid = [isinstance(r, int) and r > 0 for r in self.ranks()] == [True] * self.experts
        if not valid or self.top_experts not in (None, *range(self.experts + 1)):
            raise ValueError(f"rank and top_experts do not fit {self.experts} experts")

    def ranks(self) -> list[int]:
        return [*self.rank] if isinstance(self.rank, tuple | list) else [self.rank] * self.experts

    @classmethod
    def paper(cls, benchmark: str) -> Self:
        if benchmark not in PAPER:
            raise ValueError(f"no paper recipe for {benchmark!r}; choose from {', '.join(PAPER)}")
        rank, ema, views, temperature, weight, lr, halve_every = PAPER[benchmark]
        return cls(
            dar=True, asg=True, policy=True, rank=rank, tie_break=1e-4,
            ema=ema, views=views, temperature=temperature, opd_weight=weight,
            lr=lr, norm_lr=lr, backbone_lr=lr, halve_every=halve_every, restore=0.01,
            window=0, skew_limit=0.0, sharpen=0.0, pull=0.0,
        )  # fmt: skip

    @classmethod
    def moase(cls, benchmark: str | None = None) -> Self:
        """Plain MoASE, without DA-OPD: as published for a benchmark, or else stable."""
        if benchmark is None:
            return cls(opd=False)
        return replace(cls.paper(benchmark), opd=False, proximal=0.5)


# Section 4.2: the mixture of activation sparsity experts

Q_MIN, Q_MAX = 0.05, 0.95  # Eq. 8
STEEPNESS = 10  # of the sigmoid that stands in for Eq. 3's step in the backward pass
ADAPTER_SCALE = 0.8  # of Eq. 9's output, where it joins the block's


def activation_scores(features: Tensor, score: str) -> Tensor:
    """Eq. 2: (B, N, D) -> (B, N)."""
    features = features.detach().float()
    return features.norm(dim=-1) if score == "l2" else features.abs().mean(-1)


def sdd_masks(scores: Tensor, ratios: Tensor, top: Tensor) -> Tensor:
    """Eq. 3 with Eq. 8's budgets: scores (B, N), ratios (B, E), polarities (E,) -> (B, N, E)."""
    count = scores.shape[1]
    rising = scores.argsort(1).argsort(1)[..., None]
    place = torch.where(top, count - 1 - rising, rising)  # 0 for an expert's first choice
    hard = (place < (count * ratios[:, None]).floor()).float()
    if not ratios.requires_grad:
        return hard
    soft = torch.sigmoid(STEEPNESS * (ratios[:, None] - (place + 0.5) / count))
    return hard + (soft - soft.detach())  # straight through, so that the ASG learns


class MoASE(nn.Module):
    """One block's adapter, parallel to its MLP. The experts' layers are stacked into two."""

    top: Tensor  # (E,) each expert's polarity
    ratios: Tensor  # (E,) q_i
    owner: Tensor  # (E, R) which hidden units belong to which expert

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.config, count = config, config.experts
        high = count // 2 if config.top_experts is None else config.top_experts
        ranks = config.ranks()
        ratios = [(i + 1) / (2 * n) for n in (high, count - high) for i in range(n)]  # Sec. 4.2.2
        self.register_buffer("top", torch.arange(count) < high)
        self.register_buffer("ratios", torch.tensor(ratios))
        self.register_buffer("owner", torch.eye(count).repeat_interleave(torch.tensor(ranks), 1))
        self.first = nn.Parameter(nn.init.kaiming_normal_(torch.empty(sum(ranks), width)))
        self.second = nn.Parameter(torch.zeros(width, sum(ranks)))
        self.dar, self.asg = nn.Linear(width, count), nn.Linear(width, count)
        for weight in (*self.dar.parameters(), *self.asg.parameters()):
            nn.init.zeros_(weight)
        self.pending: list[Tensor] = []  # the output, between the two hooks

    def forward(self, features: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, D). Leaves `routing` (B, E) and `masks` (B, N, E) to be read."""
        config, count = self.config, features.shape[1]
        scores = activation_scores(features, config.score)
        low = max(count // 2, 1) if config.dar else count  # K_low
        chosen = torch.zeros_like(scores).scatter(1, scores.topk(low, largest=False)[1], 1 / low)
        routing = self.dar((chosen[:, None] @ features)[:, 0]).float().softmax(-1)  # Eq. 6
        offsets = self.asg(features.mean(1)).float() if config.asg else torch.zeros_like(routing)
        ratios = (self.ratios + config.eta * offsets).clamp(Q_MIN, Q_MAX)  # Eq. 7 and 8
        if config.sdd == "channel":
            scores = activation_scores(features.mT, config.score)
        masks = sdd_masks(scores, ratios, self.top)
        if config.sdd == "off":
            masks = torch.ones_like(masks)
        if not torch.compiler.is_exporting():
            self.routing, self.masks = routing.detach(), masks.detach()
        # Eq. 5 and 9 only scale each expert's output, so one product sums over the experts.
        gates = (ADAPTER_SCALE * routing[:, None] * masks) @ self.owner  # (B, N or D, R)
        hidden = F.linear(features, self.first).relu()  # Eq. 4: (B, N, R)
        if config.sdd == "channel":
            return hidden @ (self.second * gates).mT
        return F.linear(hidden * gates, self.second)

    def read(self, norm: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        """Hook: take the residual stream on its way into the block's second norm."""
        (stream,) = *args, *kwargs.values()
        self.pending[:] = [self(stream.flatten(1, -2))]

    def write(self, block: nn.Module, args: Any, output: Any) -> Any:
        """Hook: add the experts' output to the block's."""
        if isinstance(output, tuple):
            return self.write(block, args, output[0]), *output[1:]
        return output + self.pending.pop().view(output.shape)


# Section 5: domain-adaptive on-policy distillation

MASKED = -1e3  # logits below this mark classes that the model has switched off


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(1).clamp(min=MASKED)  # or a masked class would give 0 * inf


def reverse_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Eq. 11-13 times T^2, from logits (B, C) or (B, C, H, W)."""
    log_p, log_q = log_softmax(student / temperature), log_softmax(teacher / temperature)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(1).mean()


def consistency_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Eq. 14."""
    return -(teacher.softmax(1) * log_softmax(student)).sum(1).mean()


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * log_softmax(logits)).sum(1)


class Policy(nn.Module):
    """pi_phi: a Gaussian over the augmenter's strengths."""

    STRENGTHS = 3  # geometry, colour and noise
    WIDTH, FIRST_STD, LR = 32, 0.5, 1e-4
    PENALTY = 0.1 / STRENGTHS  # lambda_str in Eq. 16
    ENTROPY_WEIGHT = 1e-3  # beta_pi in Eq. 17
    MOMENTUM = 0.9  # of the baseline
    baseline: Tensor  # b in Eq. 17

    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(2, self.WIDTH), nn.ReLU(), nn.Linear(self.WIDTH, self.WIDTH), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(self.WIDTH, self.STRENGTHS))
        self.log_std = nn.Parameter(torch.full((self.STRENGTHS,), math.log(self.FIRST_STD)))
        self.register_buffer("baseline", torch.zeros(()))

    def forward(self, logits: Tensor, views: int, rng: Generator) -> tuple[Tensor, Tensor]:
        """Strengths a (V, 3) in (0, 1), and their log-probabilities (V,) up to a constant."""
        logits = logits.detach()
        state = torch.stack([entropy(logits).mean(), logits.softmax(1).amax(1).mean()])
        mean, std = self.net(state), self.log_std.exp()
        noise = torch.randn(views, self.STRENGTHS, generator=rng, device=logits.device)
        # REINFORCE needs the sample as a constant: attached, it cancels the mean's gradient.
        sample = (mean + std * noise).detach()
        log_prob = -(((sample - mean) / std) ** 2 / 2 + self.log_std).sum(1)
        return (sample.tanh() + 1) / 2, log_prob

    def loss(self, strengths: Tensor, log_prob: Tensor, kl: Tensor) -> Tensor:
        """Minus Eq. 17, given each view's KL (V,). Moves the baseline."""
        reward = -kl - self.PENALTY * strengths.square().sum(1)  # Eq. 16
        advantage = reward - self.baseline
        self.baseline.lerp_(reward.mean(), 1 - self.MOMENTUM)
        return -(advantage * log_prob).mean() - self.ENTROPY_WEIGHT * self.log_std.sum()


# The augmenter at full strength
ROTATION, SHIFT, ZOOM = math.radians(15), 1 / 16, 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE, BLUR_STD = 0.2, 0.15, 0.25, 0.06, 0.5
NOISE_STD = 0.02


def augment(x: Tensor, strength: Tensor, scale: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """param_augment(x, a), with a draw for each image; also returns the maps given to `warp`.

    x is (B, C, H, W), strength (3,), and scale the input's mean and std, (2, C, 1, 1).
    """
    (batch, channels, height, width), (geometry, colour, noise) = x.shape, strength
    draws = 2 * torch.rand(9, batch, generator=rng, device=x.device) - 1
    angle, zoom, dx, dy = geometry * draws[:4]
    flip = torch.where(draws[4] + 1 < geometry, -1.0, 1.0)
    cos, sin = (f(ROTATION * angle) / (1 + ZOOM * zoom) for f in (torch.cos, torch.sin))
    across = flip * cos, -sin * height / width, 2 * SHIFT * dx  # the grid spans 2
    down = flip * sin * width / height, cos, 2 * SHIFT * dy
    theta = torch.stack([*across, *down], 1).view(batch, 2, 3)
    pixels = torch.addcmul(scale[0], warp(x, theta), scale[1])

    # Hue turns colours about the grey axis; saturation scales their distance from it.
    bright, contrast, saturation, hue = (colour * draws[5:])[..., None, None]
    eye, turn = torch.eye(channels, device=x.device), math.tau * HUE * hue
    quarter_turn = (eye.roll(1, 0) - eye.roll(1, 1)) / math.sqrt(3)
    chroma = turn.cos() * (eye - 1 / channels) + turn.sin() * quarter_turn
    mix = (1 + CONTRAST * contrast) * (1 / channels + (1 + SATURATION * saturation) * chroma)
    grey = -CONTRAST * contrast * pixels.mean((1, 2, 3))[:, None, None]
    gain = 1 + BRIGHTNESS * bright
    pixels = torch.baddbmm(gain * grey, gain * mix, pixels.flatten(2)).view(x.shape)
    side = 1 / (2 + torch.exp(0.5 / (BLUR_STD * colour) ** 2))  # a three-tap Gaussian's outer tap
    for dim, size in ((2, height), (3, width)):
        flow = pixels.diff(dim=dim).mul_(side)
        pixels.narrow(dim, 0, size - 1).add_(flow)
        pixels.narrow(dim, 1, size - 1).sub_(flow)

    pixels.addcmul_(torch.randn(x.shape, generator=rng, device=x.device), NOISE_STD * noise)
    return pixels.sub_(scale[0]).div_(scale[1]), theta


def warp(x: Tensor, theta: Tensor) -> Tensor:
    """Apply affine maps (B, 2, 3) to images or dense logits; an image's logits do not move."""
    if x.ndim == 2:
        return x
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def restore(weights: list[Tensor], sources: list[Tensor], chance: float, rng: Generator) -> None:
    """Stochastic restoration. Drawing positions is far cheaper than drawing a mask."""
    rounding = random.Random(rng.initial_seed())
    for weight, source in zip(weights, sources, strict=True):
        draws = int(-math.log1p(-chance) * weight.numel() + rounding.random())  # some coincide
        index = torch.randint(weight.numel(), (draws,), generator=rng, device=weight.device)
        weight.view(-1)[index] = source.view(-1)[index]


class Lesson(NamedTuple):
    """What one step learns from. In the paper it is the batch and the teacher's logits."""

    x: Tensor
    target: Tensor
    prior: Tensor | float = 0.0  # added to the student's logits, so that it is not learned
    pace: float = 1.0  # multiplies the rates


class MoASEPP(nn.Module):
    """Adapts a copy of `model`, which maps images (B, C, H, W) to logits (B, K) or (B, K, h, w)."""

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        super().__init__()
        overrides.pop("compile", None)  # saved configs of releases before 0.3 hold it
        self.config = c = replace(config or Config(), **overrides)
        self.student = own_copy(model)
        device = next(self.student.parameters()).device
        self.scale = pixel_scale(self.student, c.mean, c.std).to(device)
        self.bf16 = use_bf16(c.precision, device)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(c.seed)
            self.policy = Policy().to(device)
            self.rates = add_adapters(self.student, c, device)
        if not (c.window or any(self.rates.values())):
            raise ValueError("nothing would learn: lr, norm_lr or backbone_lr must be above 0")
        if self.bf16:
            cast_frozen(self.student)
        shared = {id(p): p for name, p in self.student.named_parameters() if name not in self.rates}
        self.teacher = copy.deepcopy(self.student, shared).requires_grad_(False)
        self.stabiliser = Stabiliser(self.student, c) if c.window else None
        self.sources = [self.student.get_parameter(name).detach().clone() for name in self.rates]
        self.first_policy = copy.deepcopy(self.policy.state_dict())
        self.eval().reset()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's prediction from before this batch's update."""
        x = checked(x)
        with torch.autocast(x.device.type, enabled=False):
            rng = Generator(x.device).manual_seed(hash((self.config.seed, self.steps)))
            if self.stabiliser:
                logits, adapted = self.stabiliser.adapt(self, x, rng)
            else:
                logits = run(self.teacher, x, self.bf16)
                adapted = len(x) > 0 and self.step(Lesson(x, logits), rng)
        self.steps += adapted
        return logits

    def step(self, lesson: Lesson, rng: Generator) -> bool:
        """Section 5.3. Changes nothing and returns False if a gradient is not finite."""
        c, losses = self.config, {}
        self.optimizer.zero_grad()

        # Eq. 18, with a backward pass for each term so that only one view is in memory.
        clean = lesson.target
        if not (self.stabiliser and c.opd):  # the stable recipe needs only the views
            clean = run(self.student, lesson.x, self.bf16) + lesson.prior
            losses["cons"] = backward(consistency_loss(clean, lesson.target))  # Eq. 14
        if c.proximal and c.moe:
            losses["proximal"] = backward(c.proximal * self.expert_distance())
        if c.opd:
            strengths, log_prob = self.policy(clean, c.views, rng)  # Section 5.2
            if not c.policy:
                strengths = torch.rand(strengths.shape, generator=rng, device=clean.device)
            kl = torch.stack([self.distil(lesson, strength, rng) for strength in strengths])
            losses["da_opd"] = c.opd_weight * kl.mean()  # Eq. 15
        if not all_finite([*losses.values(), *(p.grad for p in self.weights)]):
            return False

        # The student, then the policy, then the teacher.
        halvings = self.steps // c.halve_every if c.halve_every else 0
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate"] * lesson.pace / 2**halvings
        self.optimizer.step()
        if c.opd and c.policy:
            self.policy_optimizer.zero_grad()
            losses["policy"] = backward(self.policy.loss(strengths, log_prob, kl))  # Eq. 17
            self.policy_optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.weights, 1 - c.ema)  # Eq. 10
            if c.restore:
                restore(self.weights, self.sources, c.restore, rng)
        self.losses = losses
        return True

    def distil(self, lesson: Lesson, strength: Tensor, rng: Generator) -> Tensor:
        """Eq. 13 on one view. Backpropagates that view's share of Eq. 15."""
        c = self.config
        if self.stabiliser:
            student, teacher = self.stabiliser.view(self, lesson, strength, rng)
        else:
            view, _ = augment(lesson.x, strength, self.scale, rng)
            student, teacher = (run(m, view, self.bf16) for m in (self.student, self.teacher))
        kl = reverse_kl(student, teacher, c.temperature)
        backward(c.opd_weight / c.views * kl)
        return kl.detach()

    def expert_distance(self) -> Tensor:
        """Plain MoASE's penalty: the summed distances between student and teacher experts."""
        pairs = zip(self.experts(), self.experts(self.teacher), strict=True)
        return torch.stack([torch.dist(*pair) for pair in pairs]).sum()

    # The rest of the class is bookkeeping.

    def experts(self, model: nn.Module | None = None) -> list[nn.Parameter]:
        adapters = find_adapters(self.student if model is None else model)
        return [p for adapter in adapters for p in (adapter.first, adapter.second)]

    @property
    def adapters(self) -> list[MoASE]:
        return find_adapters(self.teacher)

    @property
    def estimates(self) -> dict[str, float]:
        """The stabiliser's view of the latest images, 0 to 1: `shift`, `skew`, `many`, `sight`."""
        return self.stabiliser.estimates() if self.stabiliser else {}

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The teacher's prediction. Changes nothing."""
        return self.predictor()(checked(x))

    def predictor(self) -> nn.Module:
        correction = self.stabiliser.correction() if self.stabiliser else None
        predictor = Predictor(self.teacher, self.bf16, correction)
        return self.stabiliser.with_lens(predictor) if self.stabiliser else predictor

    @torch.inference_mode(False)
    def export(self) -> nn.Module:
        """A frozen copy that gives `predict`'s logits, and that `torch.export` accepts."""
        return copy.deepcopy(self.predictor()).requires_grad_(False).eval()

    @torch.inference_mode(False)
    def reset(self) -> None:
        self.weights, self.averages = (
            [cast(Tensor, model.get_parameter(name)) for name in self.rates]
            for model in (self.student, self.teacher)
        )
        copy_all(self.weights + self.averages, self.sources * 2)
        if self.config.tie_break:
            rng = Generator().manual_seed(self.config.seed)
            for adapter in find_adapters(self.student):
                noise = torch.randn(adapter.second.shape, generator=rng)
                copy_all([adapter.second], [self.config.tie_break * noise])
        self.policy.load_state_dict(self.first_policy)
        rates = dict(zip(self.weights, self.rates.values(), strict=True))
        groups = [
            {"params": [p for p in rates if rates[p] == rate], "rate": rate}
            for rate in sorted(set(rates.values()), key=lambda rate: rate or math.inf)
        ]
        self.optimizer = torch.optim.Adam(groups or [{"params": []}], betas=BETAS, fused=True)
        self.policy_optimizer = torch.optim.Adam(self.policy.parameters(), Policy.LR, fused=True)
        self.steps, self.losses = 0, cast(dict[str, Tensor], {})
        if self.stabiliser:
            self.stabiliser.load({}, self.scale.device)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout and batch statistics stay off, whatever is asked

    def get_extra_state(self) -> dict[str, Any]:
        state = {"format": 2, "steps": self.steps, "policy": self.policy.state_dict()}
        state["weights"] = [p.detach() for p in self.weights + self.averages]
        state["optimizer"] = self.optimizer.state_dict()
        state["policy_optimizer"] = self.policy_optimizer.state_dict()
        return copy.deepcopy(state | (self.stabiliser.state() if self.stabiliser else {}))

    @torch.inference_mode(False)
    def set_extra_state(self, state: dict[str, Any]) -> None:
        state, weights = copy.deepcopy(state), self.weights + self.averages
        if "format" not in state and len(state["weights"]) < len(weights):
            trained = [p.requires_grad for p in self.weights]  # format 1 has no frozen norms
            weights = [p for p, kept in zip(weights, trained * 2, strict=True) if kept]
        copy_all(weights, state["weights"])
        self.policy.load_state_dict(state["policy"])
        for name in ("optimizer", "policy_optimizer"):  # their moments; the rates are the config's
            optimizer = getattr(self, name)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state[name]["state"]})
        self.steps = state["steps"]
        if self.stabiliser:
            self.stabiliser.load(state, self.scale.device)

    def state_dict(self, **from_parent: Any) -> dict[str, Any]:  # type: ignore[override]
        """A copy of all that adaptation changes. Load it over the same model and config."""
        return super().state_dict(**from_parent) if from_parent else self.get_extra_state()

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:  # type: ignore[override]
        self.set_extra_state(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and `cuda`: all state changes device. Only `precision` decides dtypes."""
        state, device = self.get_extra_state(), fn(self.scale).device
        super()._apply(lambda tensor: tensor.to(device), recurse)
        self.scale, self.sources = self.scale.to(device), [t.to(device) for t in self.sources]
        self.reset()
        self.set_extra_state(state)
        return self


# Plumbing


def plain_kernels(model: nn.Module, x: Tensor) -> Any:
    return nullcontext()


kernels = plain_kernels  # the context in which a model runs on a CPU


class Predictor(nn.Module):
    """A model's logits in fp32, after a `correction`."""

    def __init__(self, model: nn.Module, bf16: bool, correction: nn.Module | None) -> None:
        super().__init__()
        self.model, self.bf16, self.correction = model, bf16, correction

    def forward(self, x: Tensor) -> Tensor:
        logits, features = read(self.model, x, self.bf16)
        return self.correction(logits, features) if self.correction else logits


class Tap(TorchFunctionMode):
    """Notes the input of the last linear layer that is given one row an image: the head's."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count, self.features = count, cast(Tensor | None, None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and args and args[0].shape[:-1] == (self.count,):
            self.features = args[0]
        return func(*args, **kwargs or {})


def check_fields(config: Any) -> None:
    for field in fields(config):
        name, kind, value = field.name, cast(type, field.type), getattr(config, field.name)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}")
        if kind in (bool, int, float) and not (isinstance(value, kind | int) and value >= 0):
            raise ValueError(f"{name} must be a non-negative {kind.__name__}, not {value!r}")


def checked(x: Tensor) -> Tensor:
    """An fp32 copy of a batch of images."""
    if x.ndim != 4 or not x.is_floating_point():
        raise ValueError(f"expected float images (B, C, H, W), not {x.dtype} {tuple(x.shape)}")
    return x.detach().to(torch.float32, copy=True)


def own_copy(model: nn.Module) -> nn.Module:
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = copy.deepcopy(model).float().requires_grad_(False)
    for weight in model.parameters():
        weight.data = weight.data.contiguous()
    return model


def find_blocks(model: nn.Module) -> dict[nn.Module, list[nn.LayerNorm]]:
    """Transformer blocks and their norms, by structure: members of a stack with two LayerNorms."""
    if any(isinstance(m, nn.MultiheadAttention) and not m.batch_first for m in model.modules()):
        raise ValueError("the model's tokens must be batch-first, but its attention's are not")
    stacks = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    norms = {b: [m for m in b.children() if isinstance(m, nn.LayerNorm)] for s in stacks for b in s}
    blocks = {block: pair for block, pair in norms.items() if len(pair) == 2}
    if not blocks:
        raise ValueError(f"{type(model).__name__} has no transformer blocks with two LayerNorms")
    # A whole ViT in a Sequential can pass for a block, but it holds others.
    return {b: pair for b, pair in blocks.items() if sum(m in blocks for m in b.modules()) == 1}


def find_adapters(model: nn.Module) -> list[MoASE]:
    return [m for m in model.modules() if isinstance(m, MoASE)]


def add_adapters(model: nn.Module, c: Config, device: torch.device) -> dict[str, float]:
    """Give each block its adapter. Returns the rate of each weight that a state holds, by name."""
    rates = dict.fromkeys(model.parameters(), c.backbone_lr) if c.backbone_lr else {}
    blocks = find_blocks(model) if c.moe or c.norm_lr or c.backbone_lr else {}
    for norms in blocks.values():
        rates |= {p: c.norm_lr for norm in norms for p in norm.parameters()}
    for block, norms in blocks.items() if c.moe else ():
        block.moase = adapter = MoASE(norms[1].normalized_shape[-1], c).to(device)
        norms[1].register_forward_pre_hook(adapter.read, with_kwargs=True)
        block.register_forward_hook(adapter.write)
        rates |= dict.fromkeys(adapter.requires_grad_(False).parameters(), c.lr)
    if blocks and use_bf16(c.precision, device):
        next(iter(blocks)).register_forward_pre_hook(cast_stream, with_kwargs=True)
    names = {weight: name for name, weight in model.named_parameters()}
    for weight, rate in rates.items():
        weight.requires_grad_(rate > 0)
    return {names[weight]: rate for weight, rate in rates.items()}


def edit_tokens(edit: Callable[[Tensor], Tensor], block: nn.Module, args: Any, kwargs: Any) -> Any:
    """A block's arguments with its first edited, whether that came by position or by name."""
    if args:
        return (edit(args[0]), *args[1:]), kwargs
    name = next(iter(inspect.signature(block.forward).parameters))
    return args, kwargs | {name: edit(kwargs[name])}


def cast_stream(block: nn.Module, args: Any, kwargs: Any) -> Any:
    """Hook: keep the residual stream in bf16, which fp32 position embeddings would undo."""
    return edit_tokens(lambda tokens: tokens.bfloat16(), block, args, kwargs)


def use_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)  # Ampere
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def cast_frozen(model: nn.Module) -> None:
    """Store frozen matrices in bf16, so that autocast need not convert them on every pass."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.bfloat16()


def run(model: nn.Module, x: Tensor, bf16: bool) -> Tensor:
    """A model's logits, in fp32."""
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)
    with autocast, kernels(model, x) if x.is_cpu else nullcontext():
        return logits_of(model, model(x.float())).float()


def read(model: nn.Module, x: Tensor, bf16: bool) -> tuple[Tensor, Tensor | None]:
    """A model's logits and, if it has a linear head, the features that they come from."""
    with Tap(x.shape[0]) as tap:
        logits = run(model, x, bf16)
    return logits, None if tap.features is None else tap.features.float()


def logits_of(model: nn.Module, output: Any) -> Tensor:
    """Of several outputs: the one named so, or else the first as wide as the last linear layer."""
    if isinstance(output, Mapping):
        output = output.get("logits", [*output.values()])
    if isinstance(output := getattr(output, "logits", output), Tensor):
        return output
    width = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    return max((t for t in output if isinstance(t, Tensor)), key=lambda t: [*t.shape[1:2]] == width)


def pixel_scale(model: nn.Module, mean: Any, std: Any) -> Tensor:
    """The input's mean and std, (2, C, 1, 1): those given, else timm's record, else 0 and 1."""
    own = getattr(model, "pretrained_cfg", {})
    mean, std = mean or own.get("mean", 0.0), std or own.get("std", 1.0)
    scale = torch.stack(torch.broadcast_tensors(torch.tensor(mean), torch.tensor(std)))
    return scale.float().view(2, -1, 1, 1)


def backward(loss: Tensor) -> Tensor:
    loss.backward()
    return loss.detach()


def all_finite(tensors: list[Any]) -> Tensor:
    return torch.stack(torch._foreach_norm([t for t in tensors if t is not None])).sum().isfinite()


@torch.no_grad()
def copy_all(weights: list[Any], values: list[Tensor]) -> None:
    if [w.shape for w in weights] != [v.shape for v in values]:
        raise ValueError("this state was saved from another model or config")
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


# Not in the paper: the stable recipe and faster CPU kernels. All that follows can be deleted.

# The correction
PROBE_EVERY, TILES = 5, 3  # one image in 5 is also shown scrambled: by tiles, or else by phases
LOGIT_SIZE = 2.8  # any model's logits are judged at this root mean square
BIAS_SLOPE, BIAS_ONSETS = 1.3, (0.35, 0.2)  # bias / probes' mean lies within slope (shift - onset)
DOUBT = 0.1  # how far off the window's unevenness may be, for each probes' mean in the bias
HISTORY = 1000  # images; within that doubt, their average unevenness counts instead
FULL_SKEW = 0.175  # the unevenness at which skew is 1, as a share of `skew_limit`
SPREAD_POWER = 0.25  # of each class's variance, which divides an even stream's logits
# Few classes
CAUTION = 1 / 3  # of the probes' bias is removed where one or two classes could pass for it
MANY_RAMP = 0.2, 0.47  # of the logits' upper tails: where the classes count as many
# Videos, whose frames repeat one image's errors
SHOT, FRESH_RAMP, STALE = 12, (0.25, 0.6), 0.25  # see `freshness`
DISTINCT = 0.5  # times the probes' `scatter`: closer neighbours are too alike to be of many classes
# Weak models, which would learn their own errors
SIGHT_RAMP = 0.3, 0.45  # of `sight`: where `blindness` falls from 1 to 0
BLIND_PULL, BLIND_POWER = 0.9, 4  # an update undoes 0.9 blindness^4 of all that was learned
HARSH = 0.75  # from this shift, a model is hardly surer of images than of probes
# Drifting classes. A spell is the images since the look last changed.
DRIFT_RAMP = 0.2, 0.4  # of a spell's average runs: where classes count as drifting
DRIFT_WEIGHT, SETTLED = 2.5, 640  # see `cancelled`; the images until a spell's mean counts in full
# The prior
SPREAD_WEIGHT, TAIL_WEIGHT = 0.3, 0.25  # the two signs of a class's presence
MIX_WEIGHTS = 2.8, 1.1  # of the window's log shares, times the shift: among few classes, and many
RUN_WEIGHTS = 1.6, 3.8  # of the log shares around each image, likewise
RUN, FULL_RUNS = 6, 0.08  # a run's reach in images; the agreement at which `runs` is 1
EM_ROUNDS = 2
FLOOR, RUN_FLOOR = 0.1, 1.0  # even shares added to each class's: in the window, and around an image
# Recall. Each look has a bias of its own, while the classes often stay.
CLARITY = 7.0  # a window's class shares count exp(-CLARITY shift): a mild look shows them best
KINSHIP_RAMP = 0.3, 0.8  # where two mixes of classes count as the same
RECALL_WEIGHT = 2.5  # turns the log ratio of the window's shares to the earlier ones into a bias
# Prototypes
SAMPLE = 512  # they are fitted to the features of so many of the spell's latest images
RIDGE = 0.25  # times the variance of the features' main directions, added to every direction's
MEMBERS = 10  # a prototype of so many images is trusted half
# Learning
GROUP = 16  # smaller batches are predicted at once, and learned from together
ENOUGH = 32  # images; with fewer, the correction is partial and a step is smaller
SHIFT_RAMP = 0.3, 0.55  # of the rates and the bias: a stream that looks clean needs neither
SKEW_PACE, SKEW_PULL = 0.5, 0.25  # a skewed stream is learned more slowly and forgotten sooner
DRIFT_PACE = 0.5  # and a drifting one more slowly still, since learning outdates the spell's mean
FEW_SKEW = 0.5  # from this skew, few classes are not learned from: sharpening would split them
# The lens
BANDS, MAX_GAIN = 6, 3.0  # octaves, down from half a cycle a pixel; the bound on a log gain
CHECK_EVERY = 5  # one image in 5 is also shown without the lens
WORTHWHILE, SHRINK = 0.01, 10  # it must add 1% to their `lead`, or lose 10% for each 1% short
# Forgetting
OCTAVES, GRAIN = 4, 1e-6  # a look has the log energy of the edges at so many scales, plus GRAIN
NEW_LOOK, JITTER = 1.5, 4e-3  # standard deviations from the window's looks; their least variance
HELPFUL = 1.15  # times the source's `lead`, on a new look; on a HARSH one, any greater lead helps
TINY = 1e-9


def scramble_tiles(x: Tensor, rng: Generator) -> Tensor:
    """Probes: images upside down with their tiles shuffled. The look stays, and the class goes."""
    height, width = (side // TILES for side in x.shape[2:])
    probes, order = x.flip(2), torch.randperm(TILES**2, generator=rng, device=x.device)
    area = probes[..., : TILES * height, : TILES * width]
    tiles = area.unflatten(3, (TILES, width)).unflatten(2, (TILES, height)).transpose(3, 4)
    tiles.copy_(tiles.flatten(2, 3)[:, :, order].view(tiles.shape))
    return probes


def scramble_phases(x: Tensor, rng: Generator) -> Tensor:
    """Probes with random Fourier phases: no seams, which on plain images look like a class."""
    noise = torch.randn(len(x), 1, *x.shape[2:], generator=rng, device=x.device)
    turns = torch.fft.rfft2(noise).sgn()
    turns[..., 0, 0] = 1  # the mean colour stays
    probes = torch.fft.irfft2(torch.fft.rfft2(x) * turns, x.shape[2:])
    return probes.clamp(x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True))


def scramble(x: Tensor, rng: Generator, start: int = 0) -> Tensor:
    """A probe of each image. The two kinds alternate, and the image at `start` gets tiles."""
    probes = x.clone()
    for turn, kind in enumerate((scramble_tiles, scramble_phases)):
        if len(images := probes[(start + turn) % 2 :: 2]):
            images.copy_(kind(images, rng))
    return probes


def recency(rows: Tensor) -> Tensor:
    """Weights that rise linearly towards the newest row and sum to 1."""
    weights = torch.arange(1, len(rows) + 1, device=rows.device)
    return weights / weights.sum()


def ramp(value: Tensor, start: float, end: float) -> Tensor:
    return ((value - start) / (end - start)).clamp(0, 1)


def unit_of(logits: Tensor) -> Tensor:
    """What brings logits (n, C) to LOGIT_SIZE. Label smoothing or a damped head shrinks them."""
    return (recency(logits) @ logits.var(1, correction=0) + TINY).sqrt() / LOGIT_SIZE


def agreement(logits: Tensor, pairs: Tensor) -> Tensor:
    """How often weighted `pairs` (n, n) of images get one class: 0 by chance, 1 as twins do."""
    p = logits.softmax(1) - 1 / logits.shape[1]
    return recency(p) @ (p * (pairs @ p)).sum(1) / (recency(p) @ p.square().sum(1) + TINY)


def probed_bias(mean: Tensor, probes: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The part of the mean logits that the probes explain, and its share of their own mean.

    The two kinds of probe alternate. Either may mislead, so the best fit of each and both counts.
    """
    kinds = probes[::2], probes[1::2], probes
    looks = torch.stack([recency(rows) @ rows for rows in kinds if len(rows)])
    bounds = (BIAS_SLOPE * (shift - onset).relu() for onset in BIAS_ONSETS)
    shares = (looks @ mean / (looks.square().sum(1) + TINY)).clamp(*bounds)
    biases = shares[:, None] * looks
    best = (mean - biases).square().sum(1).argmin(0, keepdim=True)
    return biases[best][0], shares[best][0]


def column_moments(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance, with the newest rows counting most."""
    weights = recency(rows)
    mean = weights @ rows
    return mean, weights @ (rows - mean).square() + TINY


def variety(logits: Tensor, probes: Tensor) -> Tensor:
    """How much neighbouring images' logits differ, over how much any two probes' do."""
    change = recency(logits)[1:] @ logits.diff(dim=0).square().sum(1) / 2
    return change / column_moments(probes)[1].sum()


def scatter(rows: Tensor, apart: int) -> Tensor:
    """The variance between rows that are so far apart. Probes two apart are of one kind."""
    steps = rows[apart:] - rows[:-apart]
    return steps.square().sum() / max(2 * len(steps), 1)


def freshness(logits: Tensor, probes: Tensor) -> Tensor:
    """1 if neighbours differ about as much as images a SHOT apart, and STALE for a video's frames.

    A run of one class is no video: each of its images has errors of its own, as each probe has.
    """
    expected = scatter(logits, SHOT).minimum(2 * scatter(probes, 2))
    return ramp((scatter(logits, 1) + TINY) / (expected + TINY), *FRESH_RAMP).clamp(min=STALE)


def sight(logits: Tensor, probes: Tensor) -> Tensor:
    """-1 to 1: the share of the logits' variance that scrambling removes. Classes add to it."""
    return (1 - scatter(probes, 2) / (logits.var(0, correction=0).sum() + TINY)).clamp(min=-1)


def blindness(memory: dict[str, Tensor]) -> Tensor:
    """0 to 1: how far a model sees no more in images than in probes. It takes probes to show."""
    return 1 - ramp(memory.get("sight", memory["recent"].new_ones(())), *SIGHT_RAMP)


def many_classes(logits: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """0 to 1: the evidence against one or two classes, whose probes would keep them as a bias.

    Among many, each class is rare, so its logit has a long upper tail. And the more the mean
    outweighs the variance, the less a class can explain it. Few logits are weak evidence.
    """
    tails = (recency(logits) @ (logits - mean).relu() ** 4 / variance).sum() / variance.sum()
    return ramp((1 - 1 / len(mean)) ** 2 * tails / variance.mean(), *MANY_RAMP)


def cancelled(mean: Tensor, lasting: Tensor, bias: Tensor) -> Tensor:
    """0 to 1: how far the classes cancel in a spell's `lasting` mean, which leaves only bias.

    Classes that come and go take the window's `mean` away from the spell's. Where it stays
    close, what both add to the probes' `bias` may as well be a fixed mix of classes.
    """
    moved, unexplained = (mean - lasting).square().sum(), (lasting - bias).square().sum()
    return (DRIFT_WEIGHT * moved / (unexplained + TINY)).clamp(max=1)


def presence(logits: Tensor, probes: Tensor) -> Tensor:
    """(C,) A class that is present scores far higher on some images; a bias lifts all alike.

    So its logit has a long upper tail, and varies more among images than among probes.
    """
    (mean, variance), (_, noise) = column_moments(logits), column_moments(probes)
    spread = (variance / (noise + noise.mean())).log()  # a few probes make each variance rough
    tails = recency(logits) @ (logits - mean) ** 3 / variance**1.5  # skewness
    tails = tails * (1 - 2 / len(mean))  # of two classes, the rarer has the longer tail
    return variance.mean().sqrt() * (SPREAD_WEIGHT * spread + TAIL_WEIGHT * tails)


def kinship(shares: Tensor, others: Tensor) -> Tensor:
    """-1 to 1: how alike two mixes of classes depart from an even one, in direction and in size."""
    a, b = (p.sqrt() - p.sqrt().mean() for p in (shares, others))
    return 2 * a @ b / (a @ a + b @ b + TINY)


def recollect(shares: Tensor, tally: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """The missed bias and the log prior, (C,) each, if the classes are as under earlier looks.

    Both are 0 where the window's class `shares` (C,) are unlike those looks' weighted `tally`.
    A class that has grown may really be new, so the shift bounds the bias (not the prior).
    """
    earlier, floor = tally / (tally.sum() + TINY), FLOOR / len(shares)
    trust = ramp(kinship(shares, earlier), *KINSHIP_RAMP) * ramp(shift, *SHIFT_RAMP)
    now, before = (shares + floor).log(), (earlier + floor).log()
    missed = RECALL_WEIGHT * (now - before).clamp(-shift, shift)
    return trust * missed, trust * before.maximum(now)


class Estimate(NamedTuple):
    shift: Tensor  # 0 to 1: the images' entropy, as a share of their probes'
    skew: Tensor  # 0 to 1: how uneven the classes are
    many: Tensor  # 0 to 1: how plainly there are more than one or two of them
    unevenness: Tensor  # of this window alone
    runs: Tensor  # 0 to 1: how much more its neighbours share a class than any two images do
    shares: Tensor  # (C,) of the classes, by this window alone
    scale: Tensor  # (C,) multiplies centred logits,
    offset: Tensor  # (C,) and this is added to them
    level: Tensor  # (C,) their mean after that
    mix: Tensor  # (C,) the log prior of the stream's classes
    prior: Tensor  # (n, C) and of each image's, which also follows its neighbours


def estimate(memory: dict[str, Tensor], skew_limit: float, age: int) -> Estimate:
    """Tell a shift from skewed classes, given a `Window`'s memory and its spell's age.

    Both move the mean logits, but a probe shows only the shift's bias. What that leaves
    unexplained is the stream's own mix of classes, which is added back as a prior.
    """
    logits, probes, usual = memory["recent"], memory["probes"], memory.get("usual")
    (count, classes), weights, unit = logits.shape, recency(logits), unit_of(logits)
    logits, probes, lasting = logits / unit, probes / unit, memory["lasting"] / unit
    mean, variance = column_moments(logits)
    apart = torch.arange(count, device=mean.device)
    apart, fresh = (apart[:, None] - apart).abs(), freshness(logits, probes)
    others = weights * (1 - (1 - fresh) * (-apart / SHOT).exp())  # not frames of the same shot
    everyone, near = (F.normalize(w * (apart > 0), 1) for w in (others, (-apart / RUN).exp()))

    # With even classes the mean is all bias, but for what sampling explains (James and Stein).
    bias = mean * (1 - 2 * variance.sum() * weights.square().sum() / (mean @ mean + TINY)).relu()
    skew = runs = now = belief = present = mean.new_zeros(())
    shift = many = mean.new_ones(())  # without probes, both are assumed
    if skew_limit and len(probes):
        ratio = weights @ entropy(logits) / (recency(probes) @ entropy(probes) + TINY)
        shift = ratio.clamp(max=1)
        distinct = ramp(scatter(logits, 1) / (scatter(probes, 2) + TINY), 0, DISTINCT)
        many = many_classes(logits, mean, variance) * distinct
        # A weak model's probes keep its classes, and its common classes may be its bias.
        sure = 1 - blindness(memory) * ramp(shift, HARSH, 1)
        part = many + (1 - many) * CAUTION * sure
        probed, share = (part * term for term in probed_bias(mean, probes, shift))
        crowding = agreement(logits - probed, everyone)
        runs = agreement(logits - probed, near) - crowding
        now = (crowding + agreement(logits - mean, everyone)) / skew_limit
        steady = now if usual is None else usual.clamp(now - DOUBT * share, now + DOUBT * share)
        skew, runs = ramp(steady, 0, FULL_SKEW), fresh * ramp(runs, 0, FULL_RUNS)
        # What a large share leaves of varied images is likelier missed bias than a mix of classes.
        belief = skew / (share * variety(logits, probes)).clamp(min=1)
        bias, present = bias.lerp(probed, belief), skew * fresh * presence(logits, probes)
        drifting = skew * ramp(memory.get("runs", runs), *DRIFT_RAMP) * min(age / SETTLED, 1)
        bias = bias.lerp(lasting, drifting * cancelled(mean, lasting, bias))
        bias = bias * ramp(shift, *SHIFT_RAMP)  # on a clean stream, the mean is the classes' own
        belief = belief * sure  # from here on, only in the prior

    trust = min(count / ENOUGH, 1)
    scale = (variance / variance.mean()) ** (trust * SPREAD_POWER * (skew - 1))
    offset = -trust * bias * scale
    prior = present = trust * present
    logits = logits * scale + offset
    wide, narrow = (trust * (a + many * (b - a)) for a, b in (MIX_WEIGHTS, RUN_WEIGHTS))
    for _ in range(EM_ROUNDS):  # Saerens et al., 2002. It amplifies noise, so skew counts twice.
        p = (logits + prior).softmax(1)
        mix = present + wide * shift * skew * belief * (weights @ p + FLOOR / classes).log()
        local = narrow * runs * (near @ p + RUN_FLOOR / classes).log()
        prior = (1 - runs * many) * mix + local  # among many, the window's classes have passed
    shares, level = weights @ (logits + prior).softmax(1), weights @ logits
    if "earlier" in memory:
        fixed = skew * (1 - ramp(memory["runs"], *DRIFT_RAMP))  # an uneven mix, and no drift
        missed, known = (fixed * term for term in recollect(shares, memory["earlier"], shift))
        offset, level, mix, prior = offset - missed, level - missed, mix + known, prior + known
    parts = (unit * part for part in (offset, level, mix, prior))
    return Estimate(shift, skew, many, now, runs, shares, scale, *parts)


class Prototypes(NamedTuple):
    """The stream's own classifier. A shift moves each class to where the head does not look."""

    weight: Tensor  # (d, C): each class's mean feature, whitened
    bias: Tensor  # (C,)
    trust: Tensor  # (C,) 0 to 1: how far its scores replace the logits


def fit_prototypes(features: Tensor, votes: Tensor, logits: Tensor) -> Prototypes:
    """Ridge regression from features (n, d) to their predicted probabilities, `votes` (n, C).

    Scores get the mean and spread of the last images' `logits` (m, C). A class is trusted as far
    as the two agree when each image's own vote is left out, which noise cannot bring about.
    """
    centred, eye = features - features.mean(0), torch.eye(len(votes), device=votes.device)
    gram = centred @ centred.T  # (n, n), so that wide features cost no more
    ridge = RIDGE * gram.square().sum() / (gram.trace() + TINY) + TINY
    inverse = torch.linalg.inv_ex(gram / ridge + eye).inverse
    scores = (inverse * (eye - 1))[-len(logits) :] @ votes  # the hat matrix, less its diagonal
    scores, deviations = scores - scores.mean(0), logits - logits.mean(0)
    stretch = deviations.norm(dim=0) / (scores.norm(dim=0) + TINY)
    weight, members = centred.T @ inverse / ridge @ votes * stretch, votes.sum(0)
    trust = F.cosine_similarity(scores, deviations, 0).relu() ** 2 * members / (members + MEMBERS)
    return Prototypes(weight, logits.mean(0) - features[-len(logits) :].mean(0) @ weight, trust)


def bands_of(x: Tensor) -> Tensor:
    """(BANDS, H, W // 2 + 1): each frequency's share in each octave. The mean is in none."""
    down = torch.fft.fftfreq(x.shape[2], device=x.device)
    frequency = down[:, None].hypot(torch.fft.rfftfreq(x.shape[3], device=x.device))
    octave = (-frequency.log2()).clamp(1, BANDS)
    centres = torch.arange(1, BANDS + 1, device=x.device)[:, None, None]
    return (1 - (octave - centres).abs()).relu() * (frequency > 0)


def levels_of(spectra: Tensor, bands: Tensor) -> Tensor:
    """(B, BANDS): the log amplitude of each image's brightness in each octave."""
    power = spectra.mean(1).abs().square()
    return (power.flatten(1) @ bands.flatten(1).T + GRAIN).log() / 2


class Lens(nn.Module):
    """A filter with a gain for each octave. Noise, blur and haze tilt an image's spectrum.

    The weight's rows are the log gains of brightness and of colour, and how much both fall
    with an image's own level above the `usual` one, so that mixed looks each get their filter.
    Being few, they are learned in a few steps, and at the full pace on a fixed uneven mix too.
    """

    usual: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3, BANDS, device=device))
        self.register_buffer("usual", torch.zeros(BANDS, device=device))

    def forward(self, x: Tensor) -> Tensor:
        if not x.shape[0]:
            return x
        spectra, bands = torch.fft.rfft2(x, norm="forward"), bands_of(x)
        own = self.weight[2] * (self.usual - levels_of(spectra, bands))
        gains = (self.weight[:2, None] + own).clamp(-MAX_GAIN, MAX_GAIN)  # (2, B, BANDS)
        brightness, colour = torch.tensordot(gains, bands, 1).expm1()[:, :, None]
        change = spectra * colour + spectra.mean(1, keepdim=True) * (brightness - colour)
        return x + torch.fft.irfft2(change, x.shape[2:], norm="forward")

    def follow(self, x: Tensor, rate: float) -> None:
        levels = levels_of(torch.fft.rfft2(x, norm="forward"), bands_of(x))
        self.usual.lerp_(levels.mean(0), rate)

    def refit(self, x: Tensor) -> None:
        """Keep only as much of each gain as a new look needs to reach the level that it gave."""
        gains, before = self.weight.detach()[:2], self.usual.clone()
        self.follow(x, 1)
        gains.copy_((gains + before - self.usual).clamp(gains.clamp(max=0), gains.relu()))


def looks_of(x: Tensor) -> Tensor:
    """(B, 2 + OCTAVES). Noise, blur, light and style move these far more than a class does."""
    brightness = x.mean((1, 2, 3))
    texture = x.diff(dim=3).abs_().sum((1, 2, 3)) / x[0].numel()  # which flat areas lack
    energies = [texture.square()]
    for _ in range(OCTAVES):
        down, across = (x.diff(dim=dim).square_().sum((1, 2, 3)) for dim in (2, 3))
        energies.append((down + across) / x[0].numel())
        x = F.avg_pool2d(x, 2, ceil_mode=True)
    return torch.column_stack([brightness, (torch.stack(energies, 1) + GRAIN).log()])


def novelty(looks: Tensor, earlier: Tensor) -> Tensor:
    """The Mahalanobis distance of the mean look from the earlier ones."""
    gap, rows = looks.mean(0) - earlier.mean(0), earlier - earlier.mean(0)
    covariance = rows.T @ rows / len(rows) + JITTER * torch.eye(len(gap), device=gap.device)
    return (gap @ torch.linalg.solve_ex(covariance, gap)[0]).sqrt()


def lead(logits: Tensor) -> Tensor:
    """How far each image's best class stands above the mean of logits (B, C). A shift lowers it."""
    logits = logits - logits.mean(1, keepdim=True)
    return (logits - logits.mean(0)).amax(1).mean()


class Affine(nn.Module):
    """A correction: centred logits, mixed with any `Prototypes`' scores, times scale, plus offset.

    A scale of 0 leaves a class be.
    """

    scale: Tensor
    offset: Tensor
    weight: Tensor
    bias: Tensor
    trust: Tensor | None

    def __init__(self, scale: Tensor, offset: Tensor, memory: dict[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("scale", scale)
        self.register_buffer("offset", offset)
        for name in Prototypes._fields:
            self.register_buffer(name, memory.get(name))

    def forward(self, logits: Tensor, features: Tensor | None = None) -> Tensor:
        live = self.scale > 0
        centre = (logits.clamp(min=MASKED) * live).sum(1, keepdim=True) / live.sum()
        centred = logits - centre
        if self.trust is not None and features is not None:
            centred = centred.lerp(features @ self.weight + self.bias, self.trust)
        return torch.where(live, centred * self.scale + self.offset + centre, logits)


class Window:
    """The latest logits and their correction, the lens, and the images not yet learned from.

    Its memory holds the `recent` centred logits (n, C), their `probes`' and the images' `looks`;
    the `usual` unevenness of the windows before; the spell's `lasting` mean logits and `runs`; a
    `sample` of its features, their `votes`, and the `Prototypes` fitted to them; a `tally` of
    the classes, with what it was before this spell, `earlier`; the lens's `worth`; and `sight`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.seen = self.age = 0  # images, in all and in this spell
        self.memory: dict[str, Tensor] = {}
        self.waiting: list[list[Tensor]] = []
        self.lens: Lens | None = None  # until there is something to learn

    def probes(self, x: Tensor, rng: Generator) -> Tensor:
        if not self.config.skew_limit:
            return x[:0]
        chosen = x[-self.seen % PROBE_EVERY :: PROBE_EVERY]
        return scramble(chosen, rng, math.ceil(self.seen / PROBE_EVERY))

    def observe(
        self, raw: Tensor, probes: Tensor, features: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take in a batch's logits and its probes'. Returns predictions, targets and log priors."""
        c, memory, size = self.config, self.memory, max(self.config.window, len(raw))
        if "live" not in memory:
            memory["live"] = (raw > MASKED).any(0).nonzero()[:, 0]
        for key, rows, count in (("recent", raw, size), ("probes", probes, size // PROBE_EVERY)):
            rows = rows[:, memory["live"]].clamp(min=MASKED)
            rows = rows - rows.mean(1, keepdim=True)
            memory[key] = torch.cat([memory.get(key, rows[:0]), rows])[-max(count, 1) :]
        if not self.age and "tally" in memory:
            memory["earlier"] = memory["tally"]
        self.seen, self.age = self.seen + len(raw), self.age + len(raw)
        self.average("lasting", memory["recent"][-len(raw) :].mean(0), len(raw), self.age)
        shift, skew, many, now, runs, shares, *parts = estimate(memory, c.skew_limit, self.age)
        if c.recall:
            kept = math.exp(-len(raw) / HISTORY) * memory.get("tally", 0)
            memory["tally"] = kept + len(raw) * (-CLARITY * shift).exp() * shares
        self.average("runs", runs, len(raw), self.age)
        if len(memory["probes"]):
            self.average("usual", now, len(raw), self.seen)
        if len(memory["probes"]) > 2:
            latest = sight(memory["recent"], memory["probes"])
            self.average("sight", latest, len(raw), min(self.seen, SAMPLE))
        scale, offset, level, mix, prior = (self.widen(part, raw.shape[1]) for part in parts)
        memory.update(scale=scale, offset=offset + mix, shift=shift, skew=skew, many=many)
        prior = prior[-len(raw) :]
        correct = Affine(scale, offset + prior, memory)
        # Only an image's own evidence is sharpened: sharpening what all share would lock it in.
        target = (correct(raw) - prior - level) / (c.sharpen or 1) + prior + level
        logits = correct(raw, features)
        if c.prototypes and features is not None:
            self.vote(features, logits)
        return logits, target, prior

    def widen(self, part: Tensor, classes: int) -> Tensor:
        """Values for the live classes, with zeros for the masked ones."""
        return part.new_zeros(*part.shape[:-1], classes).index_copy(-1, self.memory["live"], part)

    def vote(self, features: Tensor, logits: Tensor) -> None:
        """Add a batch to the sample, and fit the prototypes again once in ENOUGH images."""
        memory, recent = self.memory, self.memory["recent"]
        votes = (logits[:, memory["live"]] / unit_of(recent)).softmax(1)
        for key, rows in (("sample", features), ("votes", votes)):
            memory[key] = torch.cat([memory.get(key, rows[:0]), rows])[-SAMPLE:]
        if self.age % ENOUGH < len(votes):
            sample = memory["sample"]
            weight, bias, trust = fit_prototypes(sample, memory["votes"], recent[-len(sample) :])
            trust = trust * self.config.prototypes * ramp(memory["shift"], *SHIFT_RAMP)
            trust = trust * (1 - blindness(memory))
            for key, part in zip(Prototypes._fields, (weight, bias, trust), strict=True):
                memory[key] = self.widen(part, logits.shape[1])

    def average(self, key: str, value: Tensor, count: int, total: int) -> None:
        """A running mean: `value` stands for `count` of `total` images, or of the last HISTORY."""
        rate = min(count / min(total, HISTORY), 1)
        self.memory[key] = self.memory.get(key, value).lerp(value, rate)

    def correction(self) -> nn.Module | None:
        memory = self.memory
        return Affine(memory["scale"], memory["offset"], memory) if "scale" in memory else None

    def estimates(self) -> dict[str, float]:
        keys = ("shift", "skew", "many", "sight") if len(self.memory.get("probes", ())) else ()
        return {key: float(self.memory[key].relu()) for key in keys if key in self.memory}

    def schedule(self, count: int) -> list[float]:
        """For a step on so many images: the weights' pace and pull, then the lens's."""
        size, shift, skew = min(count / ENOUGH, 1), self.memory["shift"], self.memory["skew"]
        full = math.sqrt(size) * ramp(shift, *SHIFT_RAMP)
        drift = ramp(self.memory["runs"], *DRIFT_RAMP)
        pace = full * (1 - SKEW_PACE * skew) * (1 - DRIFT_PACE * drift)
        lens_pace = full * (1 - drift)  # or it would fit each class that passes
        few = min(self.seen / ENOUGH, 1) * (1 - self.memory["many"])  # tails take images to show
        pace = pace * (1 - few * ramp(skew, 0, FEW_SKEW))
        pull = self.config.pull + SKEW_PULL * skew * (1 - shift) * (self.config.pull > 0)
        blind = BLIND_PULL * blindness(self.memory) ** BLIND_POWER * (self.config.pull > 0)
        pull = blind.maximum(size * pull.clamp(max=1))
        return torch.stack([pace, pull, lens_pace, blind]).tolist()

    def teach(self, learn: Callable[[Tensor, float], bool], x: Tensor, model: Callable) -> float:
        """Call `learn` with the filtered images and a pace. Its loss trains the lens too.

        Returns the pull that the weights are due: none if `learn` failed.
        """
        c, (pace, pull, lens_pace, lens_pull) = self.config, self.schedule(len(x))
        self.check_lens(x, model)
        if lens_pace and c.lens_lr and not self.lens:
            self.add_lens(x.device).follow(x, 1)
        if not self.lens:
            return pull if not pace or learn(x, pace) else 0
        self.lens.follow(x, min(len(x) / min(self.age, c.window), 1))
        if pace or lens_pace:
            filtered = self.lens(x)
            images = filtered.detach().requires_grad_()  # gathers the gradients of all views
            if not learn(images.clone(), pace):
                return 0
            if images.grad is not None:  # a model may round or detach its input
                filtered.backward(images.grad.nan_to_num(0, 0, 0))
            self.optimizer.param_groups[0]["lr"] = c.lens_lr * lens_pace
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.lens.weight.detach().mul_(1 - lens_pull)
        return pull

    @torch.no_grad()
    def check_lens(self, x: Tensor, model: Callable) -> None:
        """Pull the lens back, and harder unless it raises the `lead` of the latest images `x`.

        The loss also falls if the lens wipes out what tells images apart, so it cannot judge this.
        """
        c, memory = self.config, self.memory
        if not (self.lens and c.pull):
            return
        filtered = memory["recent"][-len(x) :]
        plain = model(x[-len(filtered) :: CHECK_EVERY])[:, memory["live"]]
        worth = (lead(filtered[::CHECK_EVERY]) / lead(plain)).log().nan_to_num(0, 0, 0)
        self.average("worth", worth, len(x), c.window)
        kept = (1 - c.pull) * (-SHRINK * (WORTHWHILE - memory["worth"]).relu()).exp()
        self.lens.weight.mul_(kept ** min(len(x) / ENOUGH, 1))

    def add_lens(self, device: torch.device) -> Lens:
        self.lens = Lens(device)
        self.optimizer = torch.optim.Adam(self.lens.parameters(), fused=True)
        return self.lens

    @torch.no_grad()
    def filtered(self, x: Tensor) -> Tensor:
        return self.lens(x) if self.lens else x

    def with_lens(self, predictor: nn.Module) -> nn.Module:
        return nn.Sequential(self.lens, predictor) if self.lens else predictor

    def notice(self, x: Tensor) -> Tensor:
        """The latest images if they have a new look, which starts a new spell; otherwise none."""
        memory, batches = self.memory, [*(batch[0] for batch in self.waiting_like(x)), x]
        if sum(map(len, batches)) < GROUP:
            return x[:0]
        looks = looks_of(x := torch.cat(batches))
        earlier = memory.get("looks", looks[:0])
        if earlier.shape[1] == OCTAVES:  # saved before release 0.5: these images lend the rest
            earlier = torch.cat([looks[torch.arange(len(earlier)) % len(x), :-OCTAVES], earlier], 1)
        memory["looks"] = torch.cat([earlier, looks])[-max(self.config.window, ENOUGH) :]
        if len(earlier) < ENOUGH or not novelty(looks, earlier) > NEW_LOOK:
            return x[:0]
        self.age = 0
        if self.lens:
            self.lens.refit(x)
        for key in ("sample", "votes", *Prototypes._fields):
            memory.pop(key, None)
        return x

    @torch.no_grad()
    def forget(self, x: Tensor, model: Callable, weights: list[Any], sources: list[Tensor]) -> bool:
        """Undo the lens and `model`'s learning unless they help on images `x`. True if undone."""
        if not (len(x) and self.config.pull):
            return False
        memory = self.memory
        learned, adapted = [w.clone() for w in weights], model(self.filtered(x))[:, memory["live"]]
        copy_all(weights, sources)
        source = model(x)[:, memory["live"]]
        helps = bool(lead(adapted) > HELPFUL * lead(source))
        if not helps and lead(adapted) > lead(source):
            probes = model(scramble(x, Generator(x.device).manual_seed(self.seen)))
            source, probes = (t / unit_of(source) for t in (source, probes[:, memory["live"]]))
            helps = bool(entropy(source).mean() > HARSH * entropy(probes).mean())
        if helps:
            copy_all(weights, learned)
        else:
            self.lens = None
        return not helps

    def waiting_like(self, x: Tensor) -> list[list[Tensor]]:
        return [batch for batch in self.waiting if batch[0].shape[1:] == x.shape[1:]]

    def gather(self, *columns: Tensor) -> list[Tensor]:
        """Images and their targets, once GROUP of them have come; until then, nothing."""
        self.waiting = [*self.waiting_like(columns[0]), [*columns]]
        if sum(len(w[0]) for w in self.waiting) < GROUP:
            return []
        batches, self.waiting = self.waiting, []
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    def state(self) -> dict[str, Any]:
        state = {"seen": self.seen, "age": self.age, "memory": self.memory, "waiting": self.waiting}
        if self.lens:
            state |= {"lens": self.lens.state_dict(), "lens_optimizer": self.optimizer.state_dict()}
        return state

    def load(self, state: dict[str, Any], device: torch.device) -> None:
        self.seen, self.age = state.get("seen", 0), state.get("age", 0)
        self.memory = {key: t.to(device) for key, t in state.get("memory", {}).items()}
        self.waiting = [[t.to(device) for t in batch] for batch in state.get("waiting", [])]
        self.lens = None
        if "lens" in state:
            self.add_lens(device).load_state_dict(state["lens"])
            self.optimizer.load_state_dict(state["lens_optimizer"])
        if len(logits := state.get("recent", ())):  # format 1, which kept no probes
            self.observe(logits.to(device), logits[:0].to(device))
            if self.config.skew_limit:  # so only the next batch can tell what to correct
                del self.memory["scale"]


LEADING = 2  # tokens that a view always keeps, since heads read them: class and distillation
# Segmentation. Pixels are never an even mix of classes, and they confirm each other's errors.
SCENE = 8  # a scene counts as this many images of the window
SCENE_CORRECTION, SCENE_FLOOR = 0.4, 0.01  # logits lose 0.4 log(their class's share + 0.01)
SCENE_PACE, SCENE_PULL = 0.45, 4  # times the rates, and times `pull`


class Stabiliser(Window):
    """Corrects the teacher's logits, and has the student learn them on a masked view."""

    def __init__(self, student: nn.Module, config: Config) -> None:
        super().__init__(config)
        self.rng: Generator | None = None  # set while a view is being masked
        self.drops: bool | None = None  # whether the model runs on fewer tokens; else they are 0
        self.learns = any(p.requires_grad for p in student.parameters())
        if self.learns:
            next(iter(find_blocks(student))).register_forward_pre_hook(self.hook, with_kwargs=True)

    def adapt(self, tta: MoASEPP, x: Tensor, rng: Generator) -> tuple[Tensor, bool]:
        """The prediction, and whether the batch was usable."""
        c, scenes = self.config, "shares" in self.memory
        teacher, model = (partial(f, tta.teacher, bf16=tta.bf16) for f in (read, run))
        shown = x if scenes else torch.cat([x, self.probes(x, rng)])
        both, features = teacher(self.filtered(shown))
        if not (len(x) and both.amax(1).isfinite().all()):
            return tta.predict(x), False
        weights, sources = tta.weights + tta.averages, tta.sources * 2
        novel = self.notice(x) if both.ndim == 2 else x[:0]
        if self.learns and self.forget(novel, model, weights, sources):
            tta.optimizer.state.clear()
        if self.learns and len(novel):
            both, features = teacher(self.filtered(shown))
        raw, probes = both[: len(x)], both[len(x) :]
        pull = 0.0
        if raw.ndim == 4:
            logits = raw + self.observe_scenes(raw.softmax(1).mean((2, 3)))
            lesson = Lesson(x, (2 * logits - raw) / math.sqrt(c.sharpen or 1), pace=SCENE_PACE)
            if self.learns and tta.step(lesson, rng):
                pull = min(SCENE_PULL * c.pull, 1)
        else:
            features = None if features is None else features[: len(x)]
            logits, target, prior = self.observe(raw, probes, features)
            if (group := self.gather(x, target, prior)) and self.learns:
                x, target, prior = group
                pull = self.teach(
                    lambda x, pace: tta.step(Lesson(x, target, prior, pace), rng), x, model
                )
        if pull:
            with torch.no_grad():
                torch._foreach_lerp_(weights, sources, pull)
        return logits if tta.steps else raw, True  # the first prediction is the source's

    def observe_scenes(self, shares: Tensor) -> Tensor:
        """Take in each class's share of each scene. Returns the offset to the logits."""
        memory = self.memory
        shares = torch.cat([memory.get("shares", shares[:0]), shares])
        memory["shares"] = shares = shares[-1 - self.config.window // SCENE :]
        offset = -SCENE_CORRECTION * (recency(shares) @ shares + SCENE_FLOOR).log()[:, None, None]
        memory |= {"scale": torch.ones_like(offset), "offset": offset}
        return offset

    def load(self, state: dict[str, Any], device: torch.device) -> None:
        rows = state.get("recent", torch.zeros(0))  # format 1: logits, or else scenes' shares
        scenes = len(rows) and rows.min() >= 0 and rows.sum(1).allclose(rows.new_ones(()), 1e-3)
        super().load({} if scenes else state, device)
        if scenes:
            self.observe_scenes(rows.to(device))

    def view(
        self, tta: MoASEPP, lesson: Lesson, strength: Tensor, rng: Generator
    ) -> tuple[Tensor, Tensor]:
        """The student's logits on a masked view, and their target."""
        x, target = lesson.x, lesson.target
        if self.config.policy or target.ndim == 4:  # scenes drift less with the augmenter
            x, theta = augment(x, strength, tta.scale, rng)
            target = warp(target, theta)
        if self.drops is None:
            self.drops = target.ndim == 2 and has_class_token(tta.student)
            try:  # rotary and relative positions need every token
                self.masked(tta, x[:1], Generator(x.device))
            except (RuntimeError, AssertionError, ValueError):
                self.drops = False
        return self.masked(tta, x, rng) + lesson.prior, target

    def masked(self, tta: MoASEPP, x: Tensor, rng: Generator) -> Tensor:
        self.rng = rng
        try:
            return run(tta.student, x, tta.bf16)
        finally:
            self.rng = None

    def hook(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        return None if self.rng is None else edit_tokens(self.mask, block, args, kwargs)

    def mask(self, tokens: Tensor) -> Tensor:
        """Lose a random share of each image's tokens."""
        draws = torch.rand(tokens.shape[:-1], generator=self.rng, device=tokens.device)
        draws.flatten(1)[:, :LEADING] = 1
        if not self.drops:
            return tokens * (draws >= self.config.mask)[..., None]
        count = math.ceil((1 - self.config.mask) * tokens.shape[1])
        kept = draws.argsort(dim=1, descending=True, stable=True)[:, :count]
        return tokens.take_along_dim(kept[..., None], 1)


def has_class_token(model: nn.Module) -> bool:
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    return bool(names & {"cls_token", "class_token", "class_embedding"})


class Correction(MoASEPP):
    """The stabiliser's correction alone, on any classifier: a baseline that learns nothing."""

    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        off = dict.fromkeys(["moe", "norm_lr", "backbone_lr"], False)
        super().__init__(model, config, **overrides | off)


class CpuKernels(TorchFunctionMode):
    """Faster routes on a CPU to the same results."""

    MAX_TOKENS = 1024  # beyond this, attention maps take too much memory
    MIN_SIZE = 2**17  # of a linear layer's input
    AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # else convolutions are slower

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:  # in bf16, plain is faster
            query, key, value = args
            plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
            if plain and value.dtype == torch.bfloat16 and query.shape[-2] < self.MAX_TOKENS:
                scale = kwargs.get("scale") or 1 / math.sqrt(query.shape[-1])
                return (query * scale @ key.mT).softmax(-1) @ value
        elif func is F.linear and len(args) == 3 and not torch.is_autocast_enabled("cpu"):
            x, weight, bias = args  # in fp32, a convolution reaches oneDNN, which beats MKL on AMD
            if self.AVX512 and x.ndim == 3 and x.numel() > self.MIN_SIZE:
                y = F.conv2d(x[:, :, None].permute(0, 3, 1, 2), weight[..., None, None], bias)
                return y.permute(0, 2, 3, 1).flatten(1, 2)
        return func(*args, **kwargs)


class Shortcut(CpuKernels):
    """Also runs the MLP behind `norm` on the class token alone, where the batch is large."""

    def __init__(self, norm: nn.LayerNorm, trial: Literal["cut", "poison", None] = None) -> None:
        self.norm, self.trial = norm, trial

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.layer_norm and kwargs["weight"] is self.norm.weight:
            tokens, *rest = args
            if self.trial == "poison":
                args = torch.cat([tokens[:, :1], tokens[:, 1:] * math.nan], 1), *rest
            elif self.trial == "cut" or tokens.numel() > self.MIN_SIZE:
                args = tokens[:, :1], *rest
        return super().__torch_function__(func, types, args, kwargs)


@torch.no_grad()
def choose_kernels(model: nn.Module, x: Tensor) -> Callable[[], CpuKernels]:
    """The last block's shortcut, if the model runs with it and no logit needs what it skips."""
    blank = x.new_zeros(1, *x.shape[1:])
    with suppress(Exception):  # a fault of the model's own will come again in the real pass
        *_, (_, norm) = find_blocks(model).values()
        with Shortcut(norm, "cut"):
            model(blank)
        with Shortcut(norm, "poison"):
            if not logits_of(model, model(blank)).isnan().any():
                return partial(Shortcut, norm)
    return CpuKernels


def fast_kernels(model: Any, x: Tensor) -> CpuKernels:
    if torch.compiler.is_exporting():
        return CpuKernels()
    if not hasattr(model, "cpu_kernels"):
        model.cpu_kernels = choose_kernels(model, x) if has_class_token(model) else CpuKernels
    return model.cpu_kernels()


kernels = fast_kernels

"""MoASE++: continual test-time adaptation of a vision transformer, in one file.

"MoASE++: Mixture of Activation Sparsity Experts with Domain-Adaptive On-policy Distillation for
Continual Test Time Adaptation". An independent implementation; MIT licence.

    tta = MoASEPP(model)                            # the stable recipe; `model` is copied
    tta = MoASEPP(model, Config.paper("cifar10"))   # as printed
    logits = tta(x)                                 # predict, then adapt
    logits = tta.predict(x)                         # predict only
    tta.reset()                                     # forget the stream

    Eq. 2       activation_scores       Eq. 11-13   reverse_kl
    Eq. 3, 8    sdd_masks               Eq. 14      consistency_loss
    Eq. 1, 4-9  MoASE                   Eq. 16, 17  Policy
    Sec. 5.2    augment                 Eq. 10, 15, 18, Sec. 5.3   MoASEPP.step

Departures from the paper in both recipes:
- Experts have a ReLU between Eq. 4's two layers, as in AdaptFormer, which the paper builds on.
- Student and teacher start equal, where Eq. 18 has no gradient. In the paper recipe, `tie_break`
  adds seeded noise to the student's experts; the stable recipe has a real signal instead.

The stable recipe freezes the backbone but for its norm layers, and adds four mechanisms:
- `window`: a shift favours some classes, so that bias, measured on the latest images, is removed.
- `skew_limit`: that is wrong when the stream itself favours some classes, so the correction and
  the learning rate fade as the window looks less like an even mix.
- `sharpen`: every view learns the teacher's corrected, sharpened prediction for the clean image.
- `pull`: trained weights decay towards their source values, the faster the more skewed the
  window looks, which bounds drift on any stream.
"""

import copy
import math
import random
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, cast, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode

# Table I: HS, EMA alpha, views, temperature, weight; and Section 7.1's learning rate.
PAPER = {
    "cifar10": (48, 0.999, 2, 1.0, 0.5, 1e-4),
    "cifar100": (192, 0.998, 1, 2.5, 0.1, 1e-4),
    "imagenet": (192, 0.995, 1, 2.0, 0.3, 1e-4),
    "acdc": (64, 0.999, 1, 1.5, 0.1, 2e-4),
}


@dataclass(frozen=True)
class Config:
    # The adapter (Section 4.2). The first four are Table VIII's switches.
    moe: bool = True  # off: no adapters
    sdd: Literal["token", "channel", "off"] = "token"  # what SDD selects (Fig. 8a)
    dar: bool = True  # off: the router sees every token
    asg: bool = True  # off: fixed keep ratios
    experts: int = 4  # E
    top_experts: int | None = None  # |E_a|, which keep high activations; None: E / 2
    rank: int | tuple[int, ...] = 16  # r_i, Table I's HS: one for all experts, or one each
    score: Literal["l2", "mean"] = "l2"  # R in Eq. 2
    eta: float = 0.1  # Eq. 8
    tie_break: float = 0.0  # std of the student's second expert layers at the start
    # DA-OPD (Section 5)
    opd: bool = True  # off: plain MoASE
    policy: bool = True  # off: augmentation strengths are drawn uniformly
    views: int = 1  # V
    temperature: float = 1.0  # T
    opd_weight: float = 1.0  # omega in Eq. 15
    ema: float = 0.8  # alpha in Eq. 10
    proximal: float = 0.0  # weight of plain MoASE's distance between student and teacher experts
    # Optimisation (Sections 5.3 and 7.1). A rate of 0 freezes its weights.
    lr: float = 2e-4  # adapters
    norm_lr: float = 3e-3  # the blocks' norm layers
    backbone_lr: float = 0.0  # everything else
    halve_every: int = 0  # steps; 0: never
    restore: float = 0.0  # chance that a trained element returns to its source value, a step
    # Stabilisers (see the header); 0 turns each off.
    window: int = 128  # images
    skew_limit: float = 0.7
    sharpen: float = 0.5  # temperature of the target
    pull: float = 0.02  # a step; with it, batches under 32 predictions take smaller steps
    # Running
    mean: tuple[float, ...] | None = None  # x = (pixels - mean) / std; None: the model's own
    std: tuple[float, ...] | None = None
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool = False
    seed: int = 1

    def __post_init__(self) -> None:
        check_fields(self)
        if max(self.ema, self.restore, self.pull) >= 1:
            raise ValueError("ema, restore and pull must be below 1")
        if not (self.experts and self.views and self.temperature):
            raise ValueError("experts, views and temperature must be above 0")
        valid = [isinstance(r, int) and r > 0 for r in self.ranks()] == [True] * self.experts
        if not valid or self.top_experts not in (None, *range(self.experts + 1)):
            raise ValueError(f"rank and top_experts do not fit {self.experts} experts")

    def ranks(self) -> list[int]:
        return [*self.rank] if isinstance(self.rank, tuple | list) else [self.rank] * self.experts

    @classmethod
    def paper(cls, benchmark: str) -> "Config":
        if benchmark not in PAPER:
            raise ValueError(f"no paper recipe for {benchmark!r}; choose from {', '.join(PAPER)}")
        rank, ema, views, temperature, weight, lr = PAPER[benchmark]
        return cls(
            rank=rank, ema=ema, views=views, temperature=temperature, opd_weight=weight,
            lr=lr, norm_lr=lr, backbone_lr=lr, restore=0.01, tie_break=1e-4,
            halve_every=3200 if benchmark == "acdc" else 0,
            window=0, skew_limit=0.0, sharpen=0.0, pull=0.0,
        )  # fmt: skip


def check_fields(config: Any) -> None:
    for field in fields(config):
        name, kind, value = field.name, cast(type, field.type), getattr(config, field.name)
        if get_origin(kind) is Literal and value not in get_args(kind):
            raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}")
        if kind in (bool, int, float) and not (isinstance(value, kind | int) and value >= 0):
            raise ValueError(f"{name} must be a non-negative {kind.__name__}, not {value!r}")


def activation_scores(features: Tensor, score: str) -> Tensor:
    """Eq. 2: (B, N, D) -> (B, N)."""
    features = features.detach().float()
    return features.norm(dim=-1) if score == "l2" else features.abs().mean(-1)


def sdd_masks(scores: Tensor, ratios: Tensor, top: Tensor) -> Tensor:
    """Eq. 3 with Eq. 8's budgets: scores (B, N), ratios (B, E), polarities (E,) -> (B, N, E)."""
    count = scores.shape[1]
    rising = scores.argsort(1).argsort(1)[..., None]
    place = torch.where(top, count - 1 - rising, rising)  # 0 for an expert's first choice
    hard = place < (count * ratios[:, None]).floor()
    soft = torch.sigmoid(10 * (ratios[:, None] - (place + 0.5) / count))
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
        ratios = [(i + 1) / (2 * n) for n in (high, count - high) for i in range(n)]
        self.register_buffer("top", torch.arange(count) < high)
        self.register_buffer("ratios", torch.tensor(ratios))
        self.register_buffer("owner", torch.eye(count).repeat_interleave(torch.tensor(ranks), 1))
        self.first = nn.Parameter(nn.init.kaiming_normal_(torch.empty(sum(ranks), width)))
        self.second = nn.Parameter(torch.zeros(width, sum(ranks)))
        self.dar, self.asg = nn.Linear(width, count), nn.Linear(width, count)
        for weight in (*self.dar.parameters(), *self.asg.parameters()):
            nn.init.zeros_(weight)

    def forward(self, features: Tensor) -> Tensor:
        """(B, N, D) -> (B, N, D). Leaves `routing` (B, E) and `masks` (B, N, E) to be read."""
        config, count = self.config, features.shape[1]
        scores = activation_scores(features, config.score)
        low = max(count // 2, 1) if config.dar else count
        chosen = torch.zeros_like(scores).scatter(1, scores.topk(low, largest=False)[1], 1 / low)
        pooled = torch.stack([chosen, torch.full_like(chosen, 1 / count)], 1) @ features
        routing = self.dar(pooled[:, 0]).float().softmax(-1)  # Eq. 6
        offsets = self.asg(pooled[:, 1]).float() if config.asg else 0 * routing  # Eq. 7
        ratios = (self.ratios + config.eta * offsets).clamp(0.05, 0.95)  # Eq. 8
        if config.sdd == "channel":
            scores = activation_scores(features.mT, config.score)
        masks = sdd_masks(scores, ratios, self.top)
        if config.sdd == "off":
            masks = torch.ones_like(masks)
        self.routing, self.masks = routing.detach(), masks.detach()
        # Eq. 5 and 9 only scale each expert's output, so one product sums over the experts.
        gates = (0.8 * routing[:, None] * masks) @ self.owner  # (B, N, R); by channel, (B, D, R)
        hidden = F.linear(features, self.first).relu()  # Eq. 4: (B, N, R)
        if config.sdd == "channel":
            return hidden @ (self.second * gates).mT
        return F.linear(hidden * gates, self.second)

    def read(self, norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        """Hook: take the residual stream on its way into the block's second norm."""
        self.pending = [self(inputs[0].flatten(1, -2))]

    def write(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        """Hook: add the experts' output to the block's."""
        if isinstance(output, tuple):
            return self.write(block, inputs, output[0]), *output[1:]
        return output + self.pending.pop().view(output.shape)


def reverse_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Eq. 11-13 times T^2, from logits (B, C) or (B, C, H, W)."""
    log_p, log_q = (student / temperature).log_softmax(1), (teacher / temperature).log_softmax(1)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(1).mean()


def consistency_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Eq. 14."""
    return F.cross_entropy(student, teacher.softmax(1))


class Policy(nn.Module):
    """A Gaussian over three augmentation strengths: geometry, colour and noise."""

    baseline: Tensor  # b in Eq. 17

    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
        self.net = nn.Sequential(*hidden, nn.Linear(32, 3))
        self.log_std = nn.Parameter(torch.full((3,), math.log(0.5)))
        self.register_buffer("baseline", torch.zeros(()))

    def forward(self, logits: Tensor, views: int, rng: Generator) -> tuple[Tensor, Tensor]:
        """Strengths (V, 3) in (0, 1), and their log-probabilities (V,) up to a constant."""
        p = logits.detach().softmax(1)
        mean = self.net(torch.stack([torch.special.entr(p).sum(1).mean(), p.amax(1).mean()]))
        std = self.log_std.exp()
        # REINFORCE needs the sample as a constant: attached, it cancels the mean's gradient.
        sample = (mean + std * torch.randn(views, 3, generator=rng, device=p.device)).detach()
        log_prob = -(0.5 * ((sample - mean) / std) ** 2 + self.log_std).sum(1)
        return (sample.tanh() + 1) / 2, log_prob

    def loss(self, strengths: Tensor, log_prob: Tensor, kl: Tensor) -> Tensor:
        """Minus Eq. 17, given each view's KL (V,). Moves the baseline."""
        reward = -kl - 0.1 * strengths.square().mean(1)  # Eq. 16
        advantage = reward - self.baseline
        self.baseline.lerp_(reward.mean(), 0.1)
        return -(advantage * log_prob).mean() - 1e-3 * self.log_std.sum()


def warp(x: Tensor, theta: Tensor) -> Tensor:
    """Apply affine maps (B, 2, 3) to images or dense logits; an image's logits do not move."""
    if x.ndim == 2:
        return x
    grid = F.affine_grid(theta, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def augment(x: Tensor, strength: Tensor, scale: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
    """param_augment(x, a), with a draw for each image; also returns the maps given to `warp`.

    x is (B, C, H, W), strength (3,), and scale the input's mean and std, (2, C, 1, 1).
    """
    batch, channels, height, width = x.shape
    draws = 2 * torch.rand(9, batch, generator=rng, device=x.device) - 1
    angle, zoom, dx, dy = strength[0] * draws[:4]
    flip = torch.where(draws[4] + 1 < strength[0], -1.0, 1.0)
    cos, sin = (f(math.radians(15) * angle) / (1 + 0.1 * zoom) for f in (torch.cos, torch.sin))
    rows = [flip * cos, -sin * height / width, dx / 8, flip * sin * width / height, cos, dy / 8]
    theta = torch.stack(rows, 1).view(batch, 2, 3)  # the grid spans 2, so 1/8 shifts by 1/16
    pixels = torch.addcmul(scale[0], warp(x, theta), scale[1])

    # Hue turns colours about the grey axis; saturation scales their distance from it.
    bright, contrast, saturation, hue = (strength[1] * draws[5:])[..., None, None]
    eye, turn = torch.eye(channels, device=x.device), 2 * math.pi * 0.06 * hue
    quarter_turn = (eye.roll(1, 0) - eye.roll(1, 1)) / 3**0.5
    chroma = turn.cos() * (eye - 1 / channels) + turn.sin() * quarter_turn
    mix = (1 + 0.15 * contrast) * (1 / channels + (1 + 0.25 * saturation) * chroma)  # (B, C, C)
    grey = -0.15 * contrast * pixels.mean((1, 2, 3))[:, None, None]
    gain = 1 + 0.2 * bright
    pixels = torch.baddbmm(gain * grey, gain * mix, pixels.flatten(2)).view(x.shape)
    side = 1 / (2 + torch.exp(0.5 / (0.5 * strength[1]) ** 2))  # a three-tap Gaussian's outer tap
    for dim, size in ((2, height), (3, width)):
        flow = pixels.diff(dim=dim).mul_(side)
        pixels.narrow(dim, 0, size - 1).add_(flow)
        pixels.narrow(dim, 1, size - 1).sub_(flow)

    pixels.addcmul_(torch.randn(x.shape, generator=rng, device=x.device), 0.02 * strength[2])
    return pixels.sub_(scale[0]).div_(scale[1]), theta


def restore(weights: list[Tensor], sources: list[Tensor], chance: float, rng: Generator) -> None:
    """Stochastic restoration. Drawing positions is far cheaper than drawing a mask."""
    rounding = random.Random(rng.initial_seed())
    for weight, source in zip(weights, sources, strict=True):
        draws = int(-math.log1p(-chance) * weight.numel() + rounding.random())  # some coincide
        index = torch.randint(weight.numel(), (draws,), generator=rng, device=weight.device)
        weight.put_(index, source.take(index))


def recency(rows: Tensor) -> Tensor:
    """Weights that rise linearly towards the newest row and sum to 1."""
    weights = torch.arange(1, len(rows) + 1, device=rows.device)
    return weights / weights.sum()


def evidence(logits: Tensor, limit: float) -> Tensor:
    """How even the classes of recent logits (n, C) look, and how shifted: (2,), from 0 to 1.

    Skewed classes move the mean logits as a domain shift does. But with the mean removed, an even
    mix does not crowd into a few classes or come in runs, and it still has structure: each class's
    logit has a long upper tail, its own images, and related classes' logits move together.
    """
    if not limit:
        return logits.new_ones(2)
    weights, logits = recency(logits), logits - logits.mean(1, keepdim=True)
    centred, classes = logits - (mean := weights @ logits), logits.shape[1]
    variance = weights @ centred.square() + 1e-12
    p, z = torch.stack([logits, centred]).softmax(2), centred / variance.sqrt()
    pairs = weights.outer(weights).fill_diagonal_(0)  # of different images
    pairs = pairs / pairs.norm(1).clamp(min=1e-12)
    # The chance that two images get one class, beyond an even mix's: as they are, and centred.
    before, after = ((pairs * (p @ p.mT)).sum((1, 2)) - 1 / classes).relu()
    crowding = (0.15 * before + 4 * after) * (min(classes, 100) / 10) ** 0.5
    likeness, tail = z @ z.T / classes, (weights @ z**3).mean().relu()
    related = (pairs * likeness.square()).sum() - 1 / max(classes - 1, 1)
    structure = (tail * related.clamp(min=0.04)).clamp(1e-4, 0.15)
    runs = weights[1:] @ likeness.diagonal(1)  # of each image to the next
    skew = (crowding / structure).sqrt().maximum(3 * runs)
    shifted = mean.norm() / variance.sum().sqrt() / 0.3  # sampling noise alone gives under 1/2
    return torch.stack([(limit - skew) / 0.12, shifted]).clamp(0, 1) * min(len(logits) / 64, 1)


def balance(logits: Tensor, recent: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Logits less the class bias that `recent` (n, C) shows, and how even its classes look."""
    weights, one = recency(recent), logits.new_ones(())
    if len(recent) == 0:
        return logits, one
    if logits.ndim == 4:  # `recent` holds class shares; pixels are never an even mix, so go partway
        return logits - 0.4 * (weights @ recent + 0.01).log()[:, None, None], 0.4 * one
    even, shifted = evidence(recent, limit)
    z, recent = (t - t.mean(1, keepdim=True) for t in (logits, recent))
    variance = weights @ (recent - (mean := weights @ recent)).square() + 1e-12
    return logits + even * shifted * ((z - mean) * (variance / variance.mean()) ** -0.25 - z), even


def find_blocks(model: nn.Module) -> dict[nn.Module, list[nn.LayerNorm]]:
    """Transformer blocks and their norms, by structure: members of a stack with two LayerNorms."""
    stacks = [m for m in model.modules() if isinstance(m, nn.Sequential | nn.ModuleList)]
    norms = {b: [m for m in b.children() if isinstance(m, nn.LayerNorm)] for s in stacks for b in s}
    if blocks := {block: pair for block, pair in norms.items() if len(pair) == 2}:
        return blocks
    raise ValueError(f"{type(model).__name__} has no transformer blocks with two LayerNorms each")


def use_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def cast_frozen(model: nn.Module) -> None:
    """Store frozen matrices in bf16, so that autocast need not convert them on every pass."""
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.requires_grad:
            weight.data = weight.data.bfloat16()


def cast_stream(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Hook: keep the residual stream in bf16, which fp32 position embeddings would undo."""
    return inputs[0].bfloat16(), *inputs[1:]


class CpuKernels(TorchFunctionMode):
    """Faster routes on a CPU to the same results; the method works without them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:  # in bf16, 3x as fast
            query, key, value = args
            plain = kwargs.get("attn_mask") is None and not kwargs.get("is_causal")
            if plain and value.is_cpu and value.dtype == torch.bfloat16 and query.shape[-2] < 1024:
                scale = kwargs.get("scale") or query.shape[-1] ** -0.5
                return (query * scale @ key.mT).softmax(-1) @ value
        elif func is F.linear and len(args) == 3 and not torch.is_autocast_enabled("cpu"):
            x, weight, bias = args  # in fp32, a convolution reaches oneDNN: 2x MKL's speed on AMD
            if x.is_cpu and x.ndim == 3 and x.numel() > 2**17:
                y = F.conv2d(x[:, :, None].permute(0, 3, 1, 2), weight[..., None, None], bias)
                return y.permute(0, 2, 3, 1).flatten(1, 2)
        return func(*args, **kwargs)


def run(model: nn.Module, x: Tensor, bf16: bool) -> Tensor:
    """The fp32 logits of a plain or a Hugging Face model."""
    autocast = torch.autocast(x.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False)
    with autocast, CpuKernels() if x.is_cpu else nullcontext():
        output = model(x.float())
    return getattr(output, "logits", output).float()


def pixel_scale(model: nn.Module, mean: Any, std: Any) -> Tensor:
    """The input's mean and std, (2, C, 1, 1): those given, else timm's record, else 0 and 1."""
    own = getattr(model, "pretrained_cfg", {})
    mean, std = mean or own.get("mean", 0.0), std or own.get("std", 1.0)
    scale = torch.stack(torch.broadcast_tensors(torch.tensor(mean), torch.tensor(std)))
    return scale.float().view(2, -1, 1, 1)


def all_finite(tensors: list[Any]) -> Tensor:
    return torch.stack(torch._foreach_norm([t for t in tensors if t is not None])).sum().isfinite()


@torch.no_grad()
def copy_all(weights: list[Tensor], values: list[Tensor]) -> None:
    if [w.shape for w in weights] != [v.shape for v in values]:
        raise ValueError("this state was saved from another model or config")
    for weight, value in zip(weights, values, strict=True):
        weight.copy_(value)


class MoASEPP(nn.Module):
    """Adapts a copy of `model`, which maps images (B, C, H, W) to logits (B, K) or (B, K, h, w)."""

    PARTS = ("policy", "optimizer", "policy_optimizer")  # these have a state_dict of their own

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        super().__init__()
        self.config = c = replace(config or Config(), **overrides)
        self.student = copy.deepcopy(model).float()
        blocks, device = find_blocks(self.student), next(model.parameters()).device
        rates: dict[Tensor, float] = dict.fromkeys(self.student.parameters(), c.backbone_lr)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(c.seed)
            self.policy = Policy().to(device)
            for block, norms in blocks.items():
                rates |= {p: c.norm_lr for norm in norms for p in norm.parameters()}
                if c.moe:
                    block.moase = adapter = MoASE(norms[1].normalized_shape[-1], c).to(device)
                    norms[1].register_forward_pre_hook(adapter.read)
                    block.register_forward_hook(adapter.write)
                    rates |= dict.fromkeys(adapter.parameters(), c.lr)
        self.weights = [p for p in rates if p.requires_grad_(rates[p] > 0).requires_grad]
        if not self.weights:
            raise ValueError("nothing would learn: lr, norm_lr or backbone_lr must be above 0")
        self.sources, self.rates = [p.detach().clone() for p in self.weights], rates
        self.scale = pixel_scale(model, c.mean, c.std).to(device)
        self.bf16 = use_bf16(c.precision, device)
        if self.bf16:
            cast_frozen(self.student)
            next(iter(blocks)).register_forward_pre_hook(cast_stream)
        frozen = {id(p): p for p in rates if not p.requires_grad}  # the teacher shares these
        self.teacher = copy.deepcopy(self.student, frozen).requires_grad_(False)
        pairs = zip(self.student.parameters(), self.teacher.parameters(), strict=True)
        self.twin: dict[Tensor, Tensor] = dict(pairs)
        self.averages = [self.twin[p] for p in self.weights]
        self.adapters = [m for m in self.teacher.modules() if isinstance(m, MoASE)]
        self.first_policy = copy.deepcopy(self.policy.state_dict())
        for network in (self.student, self.teacher) if c.compile else ():
            network.compile()
        self.eval().reset()

    @torch.inference_mode(False)
    def reset(self) -> None:
        copy_all(self.weights + self.averages, self.sources * 2)
        rng = Generator().manual_seed(self.config.seed)
        for weight in self.experts()[1::2] if self.config.tie_break else []:
            copy_all([weight], [self.config.tie_break * torch.randn(weight.shape, generator=rng)])
        self.policy.load_state_dict(self.first_policy)
        rate, rates = self.rates, sorted({self.rates[p] for p in self.weights})
        groups = [{"params": [p for p in self.weights if rate[p] == r], "rate": r} for r in rates]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self.policy_optimizer = torch.optim.Adam(self.policy.parameters(), 1e-4, fused=True)
        self.steps, self.recent = 0, self.scale.new_zeros(0)

    def experts(self) -> list[nn.Parameter]:
        adapters = (m for m in self.student.modules() if isinstance(m, MoASE))
        return [p for adapter in adapters for p in (adapter.first, adapter.second)]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The teacher's prediction. Changes nothing."""
        return balance(run(self.teacher, x, self.bf16), self.recent, self.config.skew_limit)[0]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        """The teacher's prediction from before this batch's update."""
        if x.ndim != 4 or not x.is_floating_point():
            raise ValueError(f"expected float images (B, C, H, W), not {x.dtype} {tuple(x.shape)}")
        with torch.autocast(x.device.type, enabled=False):
            self.optimizer.zero_grad()
            logits = self.step(x.detach().to(torch.float32, copy=True)) if len(x) else None
            return self.predict(x) if logits is None else logits

    def step(self, x: Tensor) -> Tensor | None:
        """Section 5.3: student, policy, teacher. None, with nothing changed, if not finite."""
        c, rng = self.config, Generator(x.device).manual_seed(hash((self.config.seed, self.steps)))
        logits, recent = run(self.teacher, x, self.bf16), self.recent
        if (dense := logits.ndim == 4) and c.window:  # one scene already holds many predictions
            recent = torch.cat([recent, logits.softmax(1).mean((2, 3))])[-1 - c.window // 8 :]
        elif c.window:
            recent = torch.cat([recent, logits])[-max(c.window, len(x)) :]
        balanced, evenness = balance(logits, recent, c.skew_limit)
        target, kl = balanced / (c.sharpen or 1), []
        if dense:  # pixels confirm each other's errors: correct twice as far, and sharpen less
            target = (2 * balanced - logits) / (c.sharpen or 1) ** 0.5

        # Eq. 18, with a backward pass for each term so that only one view is in memory.
        consistency_loss(clean := run(self.student, x, self.bf16), target).backward()
        for weight in self.experts() if c.proximal else []:
            (c.proximal * torch.dist(weight, self.twin[weight])).backward()
        strengths, log_prob = self.policy(clean, c.views, rng)
        if not c.policy:
            strengths = torch.rand(c.views, 3, generator=rng, device=x.device)
        for strength in strengths if c.opd else []:
            view, theta = augment(x, strength, self.scale, rng)
            anchor = warp(target, theta) if c.sharpen else run(self.teacher, view, self.bf16)
            kl.append(reverse_kl(run(self.student, view, self.bf16), anchor, c.temperature))
            (c.opd_weight / c.views * kl[-1]).backward()  # Eq. 15

        finite = all_finite([logits, *kl, *(p.grad for p in self.weights)])
        usable, even = torch.stack([finite, evenness]).tolist()  # the step's one host sync
        if not usable:
            return None
        size = min(logits[:, 0].numel() / 32, 1) if c.pull else 1
        halvings = self.steps // c.halve_every if c.halve_every else 0
        pace = even * size**0.5 * 0.5**halvings
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate"] * pace
        self.optimizer.step()
        if c.opd and c.policy:
            self.policy_optimizer.zero_grad()
            self.policy.loss(strengths, log_prob, torch.stack(kl).detach()).backward()
            self.policy_optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(self.averages, self.weights, 1 - c.ema)  # Eq. 10
            if c.restore:
                restore(self.weights, self.sources, c.restore, rng)
            if c.pull:  # the exponent quickens it on a skewed stream
                torch._foreach_lerp_(
                    self.weights, self.sources, size * c.pull ** (0.4 + 0.6 * even)
                )
        self.steps, self.recent = self.steps + 1, recent
        return balanced if self.steps > 1 else logits  # the first prediction is the source's

    def train(self, mode: bool = True) -> "MoASEPP":
        return super().train(False)  # dropout and batch statistics stay off, whatever is asked

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """A copy of all that adaptation changes. Load it over the same model and config."""
        state = {"steps": self.steps, "recent": self.recent}
        state |= {name: getattr(self, name).state_dict() for name in self.PARTS}
        return copy.deepcopy(
            state | {"weights": [p.detach() for p in self.weights + self.averages]}
        )

    @torch.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        copy_all(self.weights + self.averages, state["weights"])
        for name in self.PARTS:
            getattr(self, name).load_state_dict(copy.deepcopy(state[name]))
        self.steps, self.recent = state["steps"], state["recent"].to(self.scale.device, copy=True)

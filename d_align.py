"""D-Align: continual test-time adaptation of a vision transformer, in one file.

"Continuous Test-Time Adaptation via Dual Alignment". An independent implementation; MIT licence.

    tta = DAlign(model)                             # the stable recipe; `model` is copied
    tta = DAlign(model, Config.paper("imagenet"))   # as printed
    logits = tta(x)                                 # predict and adapt
    logits = tta.predict(x)                         # predict only
    tta = CorA(model, fr=False)                     # no backpropagation; CNNs too

    Sec. 3.2  saliency, masked views   Network      Eq. 10    prompts    prompt
    Sec. 3.2  Feature Resilience       resilience   Sec. 3.2  fusion     DAlign.align
    Sec. 3.2  pseudo-source bank       Bank         Sec. 3.3  ECL, ERL   ecl, erl
    Eq. 9     correlation alignment    cora_loss    Sec. 3.4  the step   DAlign.step

Departures from the paper in both recipes:
- FR is the unbiased variance over the unmasked view too, as in the authors' code.
- The paper gives no schedule for the alignment prompt; it takes one step on Eq. 9 a batch.

The stable recipe drops the second forward pass and the alignment prompt, and adds four mechanisms:
- `window`: the target's statistics come from the latest images, not one batch, so any batch size
  works. The bank stores features less that mean, so entries from different domains agree.
- `skew_limit`: alignment is wrong when the stream favours some classes, so alignment and the
  learning rate fade as the window looks less like an even mix.
- `sharpen`: all views learn the aligned, sharpened prediction, so a shift's bias is not learned.
- `pull`: trained weights decay towards their source values, the faster the more skewed the
  window looks, which stops collapse.
"""

import copy
import math
from dataclasses import dataclass, fields, replace
from itertools import combinations
from typing import Any, Literal, NamedTuple, cast, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# V, the bank's slots a class. Only CIFAR-10's is in the paper; None leaves it to the class count.
PAPER = {"cifar10": 10, "cifar100": 1, "imagenet": 1, "clip": None}


@dataclass(frozen=True)
class Config:
    # Table 6's switches
    image_prompt: bool = True  # P_MConA
    align_prompt: bool = False  # P_CorA; it needs the second pass
    fr: bool = True  # off: the bank scores by entropy alone
    cora: bool = True  # off: no bank and no alignment
    # Correlation alignment (Section 3.2)
    masks: tuple[float, ...] = (0.1, 0.2)  # m_1, m_2: the shares of patches dropped
    fr_weight: float = 5.0  # a sample's score is entropy + fr_weight * FR
    bank_size: int | None = None  # V; None: 100 slots shared out, at least one a class
    bank_ready: float = 0.02  # tau: the share of classes that must be full
    align_steps: int = 3  # on W, a batch
    align_lr: float = 1e-4
    fusion: float = 1.0  # alpha
    second_pass: bool = False  # align the updated model's features (Section 3.4)
    # Masked consistency alignment (Section 3.3)
    norm_lr: float = 3e-3  # 0 freezes the model
    depth: float = 0.75  # the share of blocks, from the input, whose norm layers learn
    prompt_rank: int = 4  # r
    prompt_lr: float = 1e-5
    erl_weight: float = 1.0
    margin: float = 0.0
    # Stabilisers (see the header); 0 turns each off.
    window: int = 128  # images
    skew_limit: float = 0.7
    sharpen: float = 0.7  # temperature of the target
    pull: float = 0.02  # a step; with it, batches under 32 images take smaller steps
    # Running
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    compile: bool = False
    seed: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            name, kind, value = field.name, cast(type, field.type), getattr(self, field.name)
            if get_origin(kind) is Literal and value not in get_args(kind):
                raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}")
            if kind in (bool, int, float) and not (isinstance(value, kind | int) and value >= 0):
                raise ValueError(f"{name} must be a non-negative {kind.__name__}, not {value!r}")
        masks = self.masks if isinstance(self.masks, tuple | list) else ()
        if not masks or not 0 < min(masks) <= max(masks) < 1:
            raise ValueError(f"masks must be a tuple of shares between 0 and 1, not {self.masks!r}")
        if not (self.bank_size is None or (isinstance(self.bank_size, int) and self.bank_size > 0)):
            raise ValueError(f"bank_size must be None or above 0, not {self.bank_size!r}")
        if max(self.bank_ready, self.fusion, self.depth, self.pull) > 1:
            raise ValueError("bank_ready, fusion, depth and pull are shares, from 0 to 1")
        if self.align_prompt and not self.second_pass:
            raise ValueError("align_prompt needs second_pass=True")

    @classmethod
    def paper(cls, benchmark: str) -> "Config":
        if benchmark not in PAPER:
            raise ValueError(f"no paper recipe for {benchmark!r}; choose from {', '.join(PAPER)}")
        return cls(
            align_prompt=True, second_pass=True, bank_size=PAPER[benchmark], bank_ready=0.6,
            fusion=0.7, norm_lr=1e-3, window=0, skew_limit=0.0, sharpen=0.0, pull=0.0,
        )  # fmt: skip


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


class Tap(CpuKernels):
    """Notes a forward pass's attention and linear layers, whichever library built the model."""

    def __init__(self) -> None:
        super().__init__()
        self.attention: tuple[Tensor, ...] = ()  # the last block's queries and keys
        self.linears: list[tuple[Tensor, ...]] = []  # (input, weight), where given a row an image

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and args[0].ndim == 2:
            self.linears.append(args[:2])
        elif func is F.scaled_dot_product_attention:
            self.attention = args[:2]
        return super().__torch_function__(func, types, args, kwargs)


class Pass(NamedTuple):
    views: list[Tensor]  # logits (B, C): unmasked, then for each share of patches masked
    features: Tensor  # (B, d): what the head reads
    head: Tensor  # (C, d): its weight
    saliency: Tensor | None  # A, (B, patches)


class Network(nn.Module):
    """A stock classifier, with access to its head's input, its saliency and its tokens."""

    def __init__(self, model: nn.Module, masking: bool, bf16: bool) -> None:
        super().__init__()
        self.model, self.masking, self.bf16 = model, masking, bf16
        self.tokens: list[Tensor] = []  # if it holds one, the first block's input
        if masking:
            names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
            if not names & {"cls_token", "class_embedding"} or getattr(model, "rope", None):
                raise ValueError(
                    "masking needs a ViT with a class token and additive positions, which "
                    f"{type(model).__name__} is not; CorA with fr=False needs neither"
                )
            embedding = [m for m in model.modules() if isinstance(m, nn.Conv2d)][-1]
            embedding.register_forward_hook(self.count_patches)
            next(iter(find_blocks(model))).register_forward_pre_hook(self.swap_tokens)

    def count_patches(self, conv: nn.Module, inputs: Any, output: Tensor) -> None:
        self.patches = output.shape[2] * output.shape[3]

    def swap_tokens(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Hook on the first block, where tokens already carry their positions."""
        self.tokens = self.tokens or [inputs[0]]
        return self.tokens[0], *inputs[1:]

    def logits(self, x: Tensor, tap: Tap, tokens: list[Tensor]) -> Tensor:
        self.tokens = tokens
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16, cache_enabled=False), tap:
            output = self.model(x.float())
        return getattr(output, "logits", output).float()

    def forward(self, x: Tensor, masks: tuple[float, ...] = ()) -> Pass:
        views, saliency = [self.logits(x, tap := Tap(), [])], None
        # A distilled ViT averages two heads, which is one head on both their inputs.
        heads = [pair for pair in tap.linears[-2:] if pair[1].shape[:1] == views[0].shape[1:]]
        if not heads:
            raise ValueError("the model must end in a linear layer that gives logits (B, C)")
        features, head = (torch.cat(parts, 1).float() for parts in zip(*heads, strict=True))
        if self.masking:
            if not tap.attention:
                raise ValueError("saliency needs a model that calls scaled_dot_product_attention")
            tokens, (query, key) = self.tokens[0], (t.detach() for t in tap.attention)
            row = query[:, :, :1].float() @ key.float().mT / query.shape[-1] ** 0.5  # class token
            prefix = tokens.shape[1] - self.patches  # class, register and distillation tokens
            saliency = row.softmax(-1).mean((1, 2))[:, prefix:]
            order = F.pad(saliency, (prefix, 0), value=-1).argsort(dim=1, stable=True)
            for share in masks:  # drop the most salient patches
                keep = order[:, : prefix + kept_patches(self.patches, share), None]
                views.append(self.logits(x, Tap(), [tokens.take_along_dim(keep, 1)]))
        self.tokens = []
        return Pass(views, features, head / len(heads), saliency)


def kept_patches(count: int, share: float) -> int:
    return math.floor(count * (1 - share) + 1e-6)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def resilience(views: list[Tensor]) -> Tensor:
    """FR, (B,): the variance of each image's entropy over its views."""
    return entropy(torch.stack(views)).var(0)


class Bank(NamedTuple):
    """The pseudo-source: the V lowest-scoring features of each predicted class."""

    features: Tensor  # (C, V, d)
    scores: Tensor  # (C, V); inf marks an empty slot

    def add(self, features: Tensor, labels: Tensor, scores: Tensor) -> "Bank":
        """The same as offering the batch one image at a time."""
        classes, size = self.scores.shape
        own = labels == torch.arange(classes, device=labels.device)[:, None]  # (C, B)
        offers = torch.cat([self.scores, torch.where(own, scores, math.inf)], 1)
        best, index = (t[:, :size] for t in offers.sort(dim=1, stable=True))
        old = self.features.take_along_dim(index.clamp(max=size - 1)[..., None], 1)
        new = features[(index - size).clamp(min=0)]
        return Bank(torch.where((index < size)[..., None], old, new), best)

    def ready(self, share: float) -> Tensor:
        full = self.scores.isfinite().all(1)
        return (full.sum() >= share * len(full) - 1e-6) & (self.scores.isfinite().sum() > 1)

    def moments(self) -> tuple[Tensor, Tensor]:
        filled = self.scores.isfinite().flatten()
        return moments(self.features.flatten(0, 1), filled / filled.sum().clamp(min=1))


def moments(features: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (d,) of weighted rows, and rows R (n, d) whose R'R is their unbiased covariance."""
    mean = weights @ features
    scale = weights / (1 - weights.square().sum()).clamp(min=1e-6)
    return mean, (features - mean) * scale.sqrt()[:, None]


def cora_loss(target: Tensor, w: Tensor, source_covariance: Tensor) -> Tensor:
    """Eq. 9, given the target's rows from `moments`."""
    mapped = target @ w
    return (mapped.T @ mapped - source_covariance).square().mean() / 4


def prompt(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Eq. 10: x + AB in each channel, stretched if the images have changed size."""
    return x + F.interpolate((a @ b)[None], x.shape[2:])


def ecl(target: Tensor, masked: list[Tensor]) -> Tensor:
    """Entropy consistency: each masked view learns the target logits."""
    return torch.stack([F.cross_entropy(view, target.detach().softmax(1)) for view in masked]).sum()


def erl(views: list[Tensor], margin: float) -> Tensor:
    """Entropy ranking: a view should be no less certain than any that is masked more."""
    pairs = combinations(map(entropy, views), 2)
    return torch.stack([(h - masked.detach() + margin).relu() for h, masked in pairs]).sum(0).mean()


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


def early_norms(model: nn.Module, depth: float) -> list[Tensor]:
    """The scales and shifts of the norm layers in the first `depth` of the blocks."""
    blocks = list(find_blocks(model).values())
    early = blocks[: math.ceil(depth * len(blocks))]
    return [p for pair in early for norm in pair for p in norm.parameters()]


class Target(NamedTuple):
    """What is known of the current domain: the window, or in the paper recipe the batch."""

    features: Tensor  # (n, d)
    logits: Tensor  # (n, C)
    mean: Tensor  # mu_t, (d,)
    rows: Tensor  # (n, d), from `moments`
    evidence: Tensor  # (2,)


class DAlign(nn.Module):
    """Adapts a copy of `model`, a ViT that maps images (B, C, H, W) to logits (B, K)."""

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        super().__init__()
        self.config = c = replace(config or Config(), **overrides)
        model = copy.deepcopy(model).float().requires_grad_(False)
        self.learns = c.norm_lr > 0 or c.image_prompt
        bf16 = use_bf16(c.precision, next(model.parameters()).device)
        self.network = Network(model, self.learns or c.fr, bf16)
        self.norms = early_norms(model, c.depth) if c.norm_lr else []
        self.sources = [p.requires_grad_().detach().clone() for p in self.norms]
        for weight in model.parameters():
            if bf16 and weight.ndim > 1:  # once, so that autocast need not on every pass
                weight.data = weight.data.bfloat16()
        if c.compile:
            model.compile()
        self.eval().reset()

    @torch.inference_mode(False)
    @torch.no_grad()
    def reset(self) -> None:
        for weight, source in zip(self.norms, self.sources, strict=True):
            weight.copy_(source)
        self.steps = 0

    def build(self, channels: int, height: int, width: int, classes: int, d: int) -> None:
        """Make the parts whose sizes only the first batch tells."""
        c, rng = self.config, torch.Generator().manual_seed(self.config.seed)
        self.sizes, device = (channels, height, width, classes, d), next(self.parameters()).device
        a = torch.zeros(2, channels, height, c.prompt_rank)
        b = torch.randn(2, channels, c.prompt_rank, width, generator=rng)
        values = a[0], b[0], a[1], b[1], torch.eye(d)
        own = [nn.Parameter(t.to(device, copy=True)) for t in values]
        self.image_prompt, self.align_prompt = nn.ParameterList(own[:2]), nn.ParameterList(own[2:4])
        self.w, self.weights = own[4], [*self.norms, *own]
        self.starts = self.sources + [p.detach().clone() for p in own]
        rates = (self.norms, c.norm_lr), (own[:4], c.prompt_lr), (own[4:], c.align_lr)
        self.optimizer = torch.optim.Adam([{"params": p, "rate": r} for p, r in rates], fused=True)
        slots = classes, c.bank_size or max(100 // classes, 1)
        self.bank = Bank(self.w.new_zeros(*slots, d), self.w.new_full(slots, math.inf))
        self.target = Target(*[self.w.new_zeros(0)] * 5)

    def look(self, x: Tensor, second: bool = False, masks: tuple[float, ...] = ()) -> Pass:
        """A pass with the image prompt, or the second pass with the alignment prompt."""
        if self.config.align_prompt if second else self.config.image_prompt:
            x = prompt(x, *(self.align_prompt if second else self.image_prompt))
        return self.network(x, masks)

    def observe(self, seen: Pass) -> Target:
        c, count = self.config, max(self.config.window, len(seen.features))
        features = torch.cat([self.target.features, seen.features])[-count:]
        logits = torch.cat([self.target.logits, seen.views[0].detach()])[-count:]
        weights = recency(logits) if c.window else logits.new_full((count,), 1 / count)
        return Target(features, logits, *moments(features, weights), evidence(logits, c.skew_limit))

    @torch.no_grad()
    def align(self, seen: Pass, target: Target) -> Tensor:
        """Homeostatic fusion, then the head. The head is linear, so the two can change places."""
        c, z = self.config, seen.features
        if not c.cora or len(target.features) < 2:
            return seen.views[0].detach()
        aligned = (z - target.mean) @ self.w + self.bank.moments()[0]
        alpha = c.fusion * self.bank.ready(c.bank_ready) * target.evidence.prod()
        if c.window:  # the bank is centred, so the head's bias has no mean left to offset
            return seen.views[0].lerp(aligned @ seen.head.T, alpha)
        return seen.views[0] + alpha * (aligned - z) @ seen.head.T

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The prediction under the current weights, bank and target statistics. Changes nothing."""
        if not self.steps:
            return self.network(x).views[0]
        return self.align(self.look(x, self.config.second_pass), self.target)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        """The aligned prediction: from before this batch's update, or with `second_pass` after."""
        if x.ndim != 4 or not x.is_floating_point():
            raise ValueError(f"expected float images (B, C, H, W), not {x.dtype} {tuple(x.shape)}")
        with torch.autocast(x.device.type, enabled=False):
            if not self.steps:
                self.build(*x.shape[1:], *self.network(x[:1].clone()).head.shape)
            self.optimizer.zero_grad()
            logits = self.step(x.detach().to(torch.float32, copy=True)) if len(x) else None
            return self.predict(x) if logits is None else logits

    def step(self, x: Tensor) -> Tensor | None:
        """Section 3.4's two stages. None, with nothing changed, if the batch is not finite."""
        c, seen = self.config, self.look(x, masks=self.config.masks)
        views, target = seen.views, self.observe(seen)

        # Stage 1: masked consistency alignment.
        if self.learns:
            goal = self.align(seen, target) / c.sharpen if c.sharpen else views[0]
            consistency = ecl(goal, views if c.sharpen else views[1:])
            (consistency + c.erl_weight * erl(views, c.margin)).backward()
        norms = torch._foreach_norm([*views, *(p.grad for p in self.weights if p.grad is not None)])
        finite = torch.stack(norms).sum().isfinite()
        usable, even, shifted = torch.cat([finite[None], target.evidence]).tolist()  # one host sync
        if not usable:
            return None
        size = min(len(x) / 32, 1) if c.pull else 1
        need = max(2 * shifted - 1, 0)  # on clean images, learning from masks costs accuracy
        self.descend(even * need * size**0.5)

        # Stage 2: correlation alignment.
        if c.second_pass:
            with torch.set_grad_enabled(c.align_prompt and c.cora):
                target = self.observe(seen := self.look(x, second=True))
        if c.cora:
            self.remember(seen, target, resilience(views) if c.fr else 0)
            self.fit(target.rows if c.align_prompt else target.rows.detach(), even * size)
        logits = self.align(seen, target) if self.steps or not c.window else seen.views[0].detach()
        with torch.no_grad():  # the exponent quickens the pull on a skewed stream
            torch._foreach_lerp_(self.weights, self.starts, size * c.pull ** (0.4 + 0.6 * even))
        self.steps, self.target = self.steps + 1, Target(*(t.detach() for t in target))
        return logits

    @torch.no_grad()
    def remember(self, seen: Pass, target: Target, fr: Tensor | float) -> None:
        """Offer the batch to the bank."""
        z, logits = seen.features, seen.views[0]
        if self.config.window:
            logits = (z := z - target.mean) @ seen.head.T
        scores = entropy(logits) + self.config.fr_weight * fr
        skewed = target.evidence[0] == 0
        self.bank = self.bank.add(z, logits.argmax(1), scores.masked_fill(skewed, math.inf))

    def fit(self, rows: Tensor, pace: float) -> None:
        """Descend Eq. 9 in W. The first step also reaches the alignment prompt, through `rows`."""
        c, source = self.config, self.bank.moments()[1]
        if c.window:  # confident features spread wider; match the correlations, not that scale
            source = source * rows.detach().norm() / (source.norm() + 1e-12)
        covariance, ready = source.T @ source, self.bank.ready(c.bank_ready) * (len(rows) > 1)
        for i in range(c.align_steps):
            loss = ready * cora_loss(rows.detach() if i else rows, self.w, covariance)
            loss.backward(inputs=[self.w, *self.align_prompt])
            self.descend(pace)

    def descend(self, pace: float) -> None:
        """One Adam step on whichever weights have a gradient."""
        for group in self.optimizer.param_groups:
            group["lr"] = group["rate"] * pace
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, mode: bool = True) -> "DAlign":
        return super().train(False)  # dropout and batch statistics stay off, whatever is asked

    def state_dict(self) -> dict[str, Any]:  # type: ignore[override]
        """A copy of all that adaptation changes. Load it over the same model and config."""
        if not self.steps:
            return {"steps": 0}
        return copy.deepcopy({
            "steps": self.steps, "sizes": self.sizes, "optimizer": self.optimizer.state_dict(),
            "weights": [p.detach() for p in self.weights],
            "bank": [*self.bank], "target": [*self.target],
        })  # fmt: skip

    @torch.inference_mode(False)
    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:  # type: ignore[override]
        if not state["steps"]:
            return self.reset()
        if [t.shape for t in state["weights"][:-5]] != [p.shape for p in self.norms]:
            raise ValueError("this state was saved from another model or config")
        state = copy.deepcopy(state)
        self.build(*state["sizes"])
        for weight, saved in zip(self.weights, state["weights"], strict=True):
            weight.copy_(saved)
        self.optimizer.load_state_dict(state["optimizer"])
        self.bank = Bank(*(t.to(self.w.device) for t in state["bank"]))
        self.target = Target(*(t.to(self.w.device) for t in state["target"]))
        self.steps = state["steps"]


class CorA(DAlign):
    """Correlation alignment alone (Table 5): a frozen model, and no backpropagation through it."""

    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        off = dict.fromkeys(["norm_lr", "image_prompt", "align_prompt", "second_pass"], False)
        super().__init__(model, config, **overrides | off)

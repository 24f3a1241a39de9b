"""D-Align: continual test-time adaptation of a vision transformer, in one file.

"Continuous Test-Time Adaptation via Dual Alignment". An independent implementation; MIT licence.

    tta = DAlign(model)                             # our stable recipe; `model` is copied
    tta = DAlign(model, Config.paper("imagenet"))   # as printed
    logits = tta(x)                                 # predict and adapt
    logits = tta.predict(x)                         # predict only
    tta.losses                                      # the latest update's terms
    tta = CorA(model, fr=False)                     # no backpropagation; CNNs too

    Sec. 3.2  saliency, masked views   saliency, kept_tokens    Eq. 10    prompts    prompt
    Sec. 3.2  Feature Resilience       resilience               Sec. 3.2  fusion     Fusion
    Sec. 3.2  pseudo-source bank       Bank                     Sec. 3.3  ECL, ERL   ecl, erl
    Eq. 9     correlation alignment    cora_loss                Sec. 3.4  the step   DAlign.step

Departures from the paper:
- FR is the unbiased variance over the unmasked view too, as in the authors' code.
- The paper gives no schedule for the alignment prompt; it takes one step on Eq. 9 a batch.

What the stable recipe adds is at the end of the file. The paper's recipes work without it.
"""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import combinations
from typing import Any, Literal, NamedTuple, Self, cast, get_args, get_origin

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torch.overrides import TorchFunctionMode

# V, the bank's slots a class. Only CIFAR-10's is in the paper; None leaves it to the class count.
PAPER = {"cifar10": 10, "cifar100": 1, "imagenet": 1, "clip": None}
SLOTS = 100  # that the classes then share, each getting at least one


@dataclass(frozen=True)
class Config:
    """The defaults are our stable recipe; `paper` gives the printed ones."""

    # Table 6's switches
    image_prompt: bool = False  # P_MConA
    align_prompt: bool = False  # P_CorA; it needs the second pass
    fr: bool = False  # off: the bank scores by entropy alone
    cora: bool = False  # off: no bank and no alignment
    # Correlation alignment (Section 3.2)
    masks: tuple[float, ...] = (0.1,)  # m_1, m_2, ...: the shares of patches dropped
    fr_weight: float = 5.0  # a sample's score is entropy + fr_weight * FR
    bank_size: int | None = None  # V; None: a share of SLOTS
    bank_ready: float = 0.02  # tau: the share of classes that must be full
    align_steps: int = 3  # on W, a batch
    align_lr: float = 1e-4
    fusion: float = 1.0  # alpha
    second_pass: bool = False  # align the updated model's features (Section 3.4)
    # Masked consistency alignment (Section 3.3)
    norm_lr: float = 2e-3  # 0 freezes the model
    depth: float = 0.75  # the share of blocks, from the input, whose norm layers learn
    prompt_rank: int = 4  # r
    prompt_lr: float = 1e-5
    erl_weight: float = 0.0
    margin: float = 0.0
    # Our stabiliser
    window: int = 128  # the images from which it estimates; 0: no stabiliser
    skew_limit: float = 0.7  # higher takes more streams for even; 0: the classes are even
    sharpen: float = 0.5  # temperature of the target; 0: as it is
    pull: float = 0.02  # the share by which weights return to the source, an update; 0: never
    lens_lr: float = 0.06  # of the filter in front of a model that learns; 0: no lens
    prototypes: float = 0.8  # the most that their scores count in a logit; 0: no prototypes
    recall: bool = True  # off: the mix of classes under earlier looks is not used
    # Running
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    seed: int = 1

    def __post_init__(self) -> None:
        check_fields(self)
        masks = self.masks if isinstance(self.masks, tuple | list) else ()
        if not masks or not 0 <= min(masks) <= max(masks) < 1:
            raise ValueError(f"masks must be a tuple of shares between 0 and 1, not {self.masks!r}")
        if not (self.bank_size is None or (isinstance(self.bank_size, int) and self.bank_size > 0)):
            raise ValueError(f"bank_size must be None or above 0, not {self.bank_size!r}")
        if max(self.bank_ready, self.fusion, self.depth, self.pull, self.prototypes) > 1:
            raise ValueError("bank_ready, fusion, depth, pull and prototypes are shares, up to 1")
        if self.align_prompt and not self.second_pass:
            raise ValueError("align_prompt needs second_pass=True")

    @classmethod
    def paper(cls, benchmark: str) -> Self:
        if benchmark not in PAPER:
            raise ValueError(f"no paper recipe for {benchmark!r}; choose from {', '.join(PAPER)}")
        return cls(
            image_prompt=True, align_prompt=True, fr=True, cora=True, second_pass=True,
            masks=(0.1, 0.2), bank_size=PAPER[benchmark], bank_ready=0.6, fusion=0.7,
            norm_lr=1e-3, erl_weight=1.0, window=0, skew_limit=0.0, sharpen=0.0, pull=0.0,
        )  # fmt: skip


# Section 3.2: correlation alignment

MASKED = -1e3  # logits below this mark classes that the model has switched off
EPSILON = 1e-6


def saliency(query: Tensor, key: Tensor, bias: Tensor | None = None) -> Tensor:
    """A: the class token's attention, averaged over heads. (B, H, N, d) twice -> (B, N)."""
    row = query[:, :, :1].float() @ key.float().mT / math.sqrt(query.shape[-1])
    if bias is not None:  # relative positions
        row = row + bias[..., :1, :]
    return row.softmax(-1).mean((1, 2))


def kept_patches(count: int, share: float) -> int:
    return math.floor(count * (1 - share) + EPSILON)


def kept_tokens(scores: Tensor, prefix: int, share: float) -> Tensor:
    """M, as indices: the `prefix` tokens that are no patches, then all but the most salient."""
    order = F.pad(scores, (prefix, 0), value=-1).argsort(dim=1, stable=True)
    return order[:, : prefix + kept_patches(scores.shape[1], share)]


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=MASKED)  # or a masked class would give 0 * inf


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * log_softmax(logits)).sum(-1)


def resilience(views: list[Tensor]) -> Tensor:
    """FR, (B,): the variance of each image's entropy over its views."""
    return entropy(torch.stack(views)).var(0)


class Bank(NamedTuple):
    """The pseudo-source S_C: the V lowest-scoring features of each predicted class."""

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

    def ready(self, share: float, masked: int = 0) -> Tensor:
        """Whether this share of the classes is full, leaving out those that the model masks."""
        filled = self.scores.isfinite()
        full = filled.all(1).sum() / (len(filled) - masked)
        return (full >= share - EPSILON) & (filled.sum() > 1)

    def moments(self) -> tuple[Tensor, Tensor]:
        filled = self.scores.isfinite().flatten()
        return moments(self.features.flatten(0, 1), filled / filled.sum().clamp(min=1))


def moments(features: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean (d,) of weighted rows, and rows R (n, d) whose R'R is their unbiased covariance."""
    if weights is None:
        weights = features.new_ones(len(features)) / len(features)
    mean = weights @ features
    scale = weights / (1 - weights.square().sum()).clamp(min=EPSILON)
    return mean, (features - mean) * scale.sqrt()[:, None]


def cora_loss(target: Tensor, w: Tensor, source_covariance: Tensor) -> Tensor:
    """Eq. 9, over 4 d^2, given the target's rows from `moments`."""
    mapped = target @ w
    return (mapped.T @ mapped - source_covariance).square().sum() / (2 * len(w)) ** 2


def prompt(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Eq. 10: x + AB in each channel, stretched if the images have changed size."""
    return x + F.interpolate((a @ b)[None], x.shape[2:])


class Fusion(nn.Module):
    """Homeostatic feature fusion: Z' = (1 - alpha) Z + alpha ((Z - mu_t) W + mu_s)."""

    mu_t: Tensor
    w: Tensor
    mu_s: Tensor
    alpha: Tensor

    def __init__(self, **parts: Tensor) -> None:
        super().__init__()
        for name, value in parts.items():
            self.register_buffer(name, value.detach())

    def forward(self, z: Tensor) -> Tensor:
        return z.lerp((z - self.mu_t) @ self.w + self.mu_s, self.alpha)


# Section 3.3: masked consistency alignment


def ecl(target: Tensor, masked: list[Tensor]) -> Tensor:
    """Entropy consistency: each masked view learns the target logits."""
    return -(target.detach().softmax(1) * log_softmax(torch.stack(masked))).sum() / len(target)


def erl(views: list[Tensor], margin: float) -> Tensor:
    """Entropy ranking: a view should be no less certain than any that is masked more."""
    pairs = combinations(map(entropy, views), 2)
    return torch.stack([(h - masked.detach() + margin).relu() for h, masked in pairs]).sum(0).mean()


class Pass(NamedTuple):
    views: list[Tensor]  # logits (B, C): unmasked, then for each share of patches masked
    features: Tensor  # Z, (B, d): what the head reads
    saliency: Any  # A, (B, patches); None if the model is never masked


class DAlign(nn.Module):
    """Adapts a copy of `model`, a ViT that maps images (B, C, H, W) to logits (B, K)."""

    bank: Bank
    mean: Tensor | None  # mu_t

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        super().__init__()
        overrides.pop("compile", None)  # saved configs of releases before 0.3 hold it
        self.config = c = replace(config or Config(), **overrides)
        model = own_copy(model)
        self.device = next(model.parameters()).device
        self.learns = c.norm_lr > 0 or c.image_prompt
        self.network = Network(model, self.learns or c.fr, use_bf16(c.precision, self.device))
        self.sources = [p.requires_grad_().detach().clone() for p in self.norms]
        if self.network.bf16:
            cast_frozen(model)
        self.stabiliser = Stabiliser(c) if c.window else None
        self.eval().reset()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        """The aligned prediction, from before this batch's update unless `second_pass` is on."""
        x = checked(x)
        with torch.autocast(x.device.type, enabled=False):
            if len(x) and not self.sizes:
                seen = self.network(x[:1])
                classes, masked = seen.views[0].shape[1], int((seen.views[0] < MASKED).sum())
                self.build(*x.shape[1:], classes, seen.features.shape[1], masked=masked)
            if not len(x):
                return self.predict(x)
            logits = self.stabiliser.adapt(self, x) if self.stabiliser else self.step(x)
            self.steps += logits is not None
            if not self.steps:
                self.reset()  # an unusable first batch must not fix the sizes
            return self.predict(x) if logits is None else logits

    def step(self, x: Tensor) -> Tensor | None:
        """Section 3.4's two stages. None, with nothing changed, if the batch is not finite."""
        c = self.config

        # Stage 1: masked consistency alignment of the norm layers and the image prompt.
        seen = self.network(self.prompted(x), c.masks)
        views, losses = seen.views, {}
        if self.learns:
            losses = {"ecl": ecl(views[0], views[1:]), "erl": erl(views, c.margin)}
            (losses["ecl"] + c.erl_weight * losses["erl"]).backward()
        if not self.finite(views[0]):
            return None
        self.descend()
        self.losses = {name: loss.detach() for name, loss in losses.items()}

        # Stage 2: correlation alignment of the updated model's features.
        if c.second_pass:
            with torch.set_grad_enabled(c.align_prompt and c.cora):
                seen = self.network(self.prompted(x, second=True))
        if not c.cora:
            return seen.views[0].detach()
        self.remember(seen.features, seen.views[0], views)
        mean, rows = moments(seen.features if c.align_prompt else seen.features.detach())
        self.fit(rows)
        self.mean = mean.detach() if len(x) > 1 else None  # one image is its own mean
        return self.network.align(x, seen, self.fusion())

    def prompted(self, x: Tensor, second: bool = False) -> Tensor:
        return prompt(x, *matrices) if (matrices := self.prompt_for(second)) else x

    @torch.no_grad()
    def remember(self, features: Tensor, logits: Tensor, views: list[Tensor]) -> None:
        """Offer the batch to the bank."""
        scores = entropy(logits)
        if self.config.fr:
            scores += self.config.fr_weight * resilience(views)
        self.bank = self.bank.add(features, logits.argmax(1), scores)

    def ready(self) -> Tensor:
        return self.bank.ready(self.config.bank_ready, self.masked_classes)

    def fit(self, rows: Tensor) -> None:
        """Descend Eq. 9 in W. The first step also reaches the alignment prompt, through `rows`."""
        c, source = self.config, self.bank.moments()[1]
        covariance, ready = source.T @ source, self.ready() * (len(rows) > 1)
        for i in range(c.align_steps):
            loss = ready * cora_loss(rows.detach() if i else rows, self.w, covariance)
            loss.backward(inputs=[self.w, *self.align_prompt])
            self.descend()
            self.losses["cora"] = loss.detach()

    def fusion(self) -> Fusion | None:
        if self.mean is None:
            return None
        if self.stabiliser:
            return self.stabiliser.fusion(self)
        alpha = self.config.fusion * self.ready()
        return Fusion(mu_t=self.mean, w=self.w, mu_s=self.bank.moments()[0], alpha=alpha)

    # The rest of the class is bookkeeping.

    def finite(self, logits: Tensor) -> bool:
        """Whether the logits and gradients are usable. If not, the gradients are dropped."""
        gradients = [p.grad for p in self.weights if p.grad is not None]
        if torch.stack(torch._foreach_norm([logits.amax(1), *gradients])).sum().isfinite():
            return True
        self.optimizer.zero_grad()
        return False

    def descend(self, pace: float = 1.0) -> None:
        """One Adam step on whichever weights have a gradient."""
        c = self.config
        rates = c.norm_lr, c.prompt_lr, c.align_lr
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * pace
        self.optimizer.step()
        self.optimizer.zero_grad()

    def prompt_for(self, second: bool) -> list[Tensor]:
        """A and B of the image prompt, or of the second pass's alignment prompt, if it is on."""
        if second:
            return [*self.align_prompt] if self.config.align_prompt else []
        return [*self.image_prompt] if self.config.image_prompt else []

    @property
    def norms(self) -> list[Tensor]:
        return early_norms(self.network.model, self.config.depth) if self.config.norm_lr else []

    @property
    def w(self) -> Tensor:
        return self.transform[0]

    @property
    def estimates(self) -> dict[str, float]:
        """The stabiliser's view of the latest images, 0 to 1: `shift`, `skew`, `many`, `sight`."""
        return self.stabiliser.estimates() if self.stabiliser else {}

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The prediction under the current weights, bank and target statistics. Changes nothing."""
        with torch.autocast(x.device.type, enabled=False):
            return self.predictor()(checked(x))

    def predictor(self) -> nn.Module:
        matrices = self.prompt_for(self.config.second_pass)
        correction = self.stabiliser.correction() if self.stabiliser else None
        predictor = Predictor(self.network, matrices, self.fusion(), correction)
        return self.stabiliser.with_lens(predictor) if self.stabiliser else predictor

    @torch.inference_mode(False)
    def export(self) -> nn.Module:
        """A frozen copy that gives `predict`'s logits, and that `torch.export` accepts."""
        return copy.deepcopy(self.predictor()).requires_grad_(False).eval()

    @torch.inference_mode(False)
    def reset(self) -> None:
        copy_all(self.norms, self.sources)
        self.steps, self.sizes, self.losses = 0, cast(tuple, ()), cast(dict[str, Tensor], {})
        self.image_prompt, self.align_prompt, self.transform = (nn.ParameterList() for _ in "abw")
        self.mean = None
        if self.stabiliser:
            self.stabiliser.load({}, self.device)

    def build(self, *sizes: int, masked: int = 0) -> None:
        """Make the parts whose sizes only the first batch tells."""
        c, rng = self.config, Generator().manual_seed(self.config.seed)
        channels, height, width, _, d = self.sizes = sizes
        self.masked_classes = masked  # which the model never predicts
        a = torch.zeros(2, channels, height, c.prompt_rank)
        b = torch.randn(2, channels, c.prompt_rank, width, generator=rng)
        values = a[0], b[0], a[1], b[1], torch.eye(d)
        *prompts, w = (nn.Parameter(t.to(self.device, copy=True)) for t in values)
        self.image_prompt = nn.ParameterList(prompts[:2])
        self.align_prompt = nn.ParameterList(prompts[2:])
        self.transform = nn.ParameterList([w])
        self.weights = [*self.norms, *prompts, w]
        self.starts = self.sources + [p.detach().clone() for p in (*prompts, w)]
        groups = [{"params": group} for group in (self.norms, prompts, [w])]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self.reset_alignment()

    @torch.inference_mode(False)
    def reset_alignment(self) -> None:
        """Empty the bank and start W again, as the authors' code does at each new domain."""
        if self.sizes:
            classes, d = self.sizes[-2:]
            live = max(classes - self.masked_classes, 1)
            slots = classes, self.config.bank_size or max(SLOTS // live, 1)
            self.bank = Bank(self.w.new_zeros(*slots, d), self.w.new_full(slots, math.inf))
            copy_all([self.w], self.starts[-1:])
            self.optimizer.state.pop(self.w, None)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # dropout and batch statistics stay off, whatever is asked

    def get_extra_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"format": 2, "steps": self.steps, "sizes": self.sizes}
        if self.sizes:
            state |= {"weights": [p.detach() for p in self.weights], "bank": [*self.bank]}
            state |= {"optimizer": self.optimizer.state_dict(), "mean": self.mean}
            state["masked_classes"] = self.masked_classes
        return copy.deepcopy(state | (self.stabiliser.state() if self.stabiliser else {}))

    @torch.inference_mode(False)
    def set_extra_state(self, state: dict[str, Any]) -> None:
        if not state.get("sizes"):
            return self.reset()
        state = copy.deepcopy(state)
        if "format" not in state:  # format 1 keeps the target's features, logits and mean
            features, state["recent"], mean, *_ = state["target"]
            state["mean"] = mean if len(features) > 1 and self.config.cora else None
            state["memory"] = {"features": features}
        *norms, _, _, _, _, _ = state["weights"]  # the rest are two prompts and W
        copy_all(self.norms, norms)
        self.build(*state["sizes"], masked=state.get("masked_classes", 0))
        copy_all(self.weights, state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.bank = Bank(*(t.to(self.device) for t in state["bank"]))
        self.mean = None if state["mean"] is None else state["mean"].to(self.device)
        self.steps = state["steps"]
        if self.stabiliser:
            self.stabiliser.load(state, self.device)

    def state_dict(self, **from_parent: Any) -> dict[str, Any]:  # type: ignore[override]
        """A copy of all that adaptation changes. Load it over the same model and config."""
        return super().state_dict(**from_parent) if from_parent else self.get_extra_state()

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:  # type: ignore[override]
        self.set_extra_state(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and `cuda`: all state changes device. Only `precision` decides dtypes."""
        state, self.device = self.get_extra_state(), fn(torch.zeros(0, device=self.device)).device
        super()._apply(lambda tensor: tensor.to(self.device), recurse)
        self.sources = [t.to(self.device) for t in self.sources]
        self.set_extra_state(state)
        return self


class CorA(DAlign):
    """Correlation alignment alone (Table 5): a frozen model, and no backpropagation through it."""

    def __init__(self, model: nn.Module, config: Config | None = None, **overrides: Any) -> None:
        off = dict.fromkeys(["norm_lr", "image_prompt", "align_prompt", "second_pass"], False)
        super().__init__(model, config, **overrides | off | {"cora": True})


# Plumbing

kernels: Callable[[], Any] = nullcontext  # the context in which models run


class Tap(TorchFunctionMode):
    """Notes a forward pass's attention and linear layers, whichever library built the model."""

    def __init__(self, inputs: dict[int, Tensor] | None = None) -> None:
        super().__init__()
        self.linears: list[tuple[Tensor, ...]] = []  # (input, weight), where given a row an image
        self.inputs = inputs or {}  # to give those layers instead, by their place in that list
        self.attention: Callable[[], Tensor] | None = None  # the last block's saliency

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and args[0].ndim == 2:
            args = self.inputs.get(len(self.linears), args[0]), *args[1:]
            self.linears.append(args[:2])
        elif func is F.scaled_dot_product_attention:
            self.attention = lambda: saliency(args[0], args[1], kwargs.get("attn_mask"))
        elif func is F.multi_head_attention_forward:  # tokens come first here
            weights = kwargs | {"need_weights": True, "average_attn_weights": True}
            attend: Callable[[], Any] = partial(func, args[0][:1], *args[1:], **weights)
            self.attention = lambda: attend()[1][:, 0].float()
        return func(*args, **kwargs)


class Network(nn.Module):
    """A stock classifier, with access to its head's input, its saliency and its tokens."""

    def __init__(self, model: nn.Module, masking: bool, bf16: bool) -> None:
        super().__init__()
        self.model, self.masking, self.bf16 = model, masking, bf16
        self.kept: Tensor | None = None  # set while a view is being masked
        self.drops: bool | None = None  # whether the model runs on fewer tokens; else they are 0
        if masking:
            if not has_class_token(model):
                raise ValueError(
                    f"saliency needs a ViT with a class token, which {type(model).__name__} "
                    "is not; CorA with fr=False needs none"
                )
            embedding = [m for m in model.modules() if isinstance(m, nn.Conv2d)][-1]
            embedding.register_forward_hook(self.count_patches)
            next(iter(find_blocks(model))).register_forward_pre_hook(self.hook, with_kwargs=True)

    def count_patches(self, conv: nn.Module, args: Any, output: Tensor) -> None:
        self.patches = output.shape[2] * output.shape[3]

    def hook(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        return edit_tokens(self.mask, block, args, kwargs)

    def mask(self, tokens: Tensor) -> Tensor:
        """At the first block, where tokens already carry their positions."""
        self.prefix = tokens.shape[1] - self.patches  # class, register and distillation tokens
        tokens = tokens.bfloat16() if self.bf16 else tokens
        if self.kept is None:
            return tokens
        if self.drops:
            return tokens.take_along_dim(self.kept[..., None], 1)
        return tokens * torch.zeros_like(tokens[..., :1]).scatter(1, self.kept[..., None], 1)

    def autocast(self, x: Tensor) -> Any:
        return torch.autocast(x.device.type, torch.bfloat16, self.bf16, cache_enabled=False)

    def logits(self, x: Tensor, tap: Any, kept: Tensor | None = None) -> Tensor:
        self.kept = kept
        try:
            with self.autocast(x), kernels() if x.is_cpu else nullcontext(), tap:
                return logits_of(self.model, self.model(x.float())).float()
        finally:
            self.kept = None

    def forward(self, x: Tensor, masks: tuple[float, ...] = ()) -> Pass:
        logits = self.logits(x, tap := Tap())
        if not tap.linears or logits.ndim != 2:
            raise ValueError("the model must end in a linear layer that gives logits (B, C)")
        # A distilled ViT averages two heads of one shape, which is one head on both their inputs.
        last = len(tap.linears) - 1
        twins = last and tap.linears[-2][1].shape == tap.linears[-1][1].shape
        self.heads = [last - 1, last] if twins else [last]
        features = torch.cat([tap.linears[i][0] for i in self.heads], 1).float()
        if not self.masking:
            return Pass([logits], features, None)
        if tap.attention is None:
            raise ValueError("saliency needs a model that calls torch's own attention")
        with torch.no_grad(), self.autocast(x):
            scores = tap.attention()[:, -self.patches :]
        return Pass([logits, *(self.masked(x, scores, m) for m in masks)], features, scores)

    def masked(self, x: Tensor, scores: Tensor, share: float) -> Tensor:
        """The logits without that share of the most salient patches."""
        kept = kept_tokens(scores, self.prefix, share)
        if self.drops is None and share:
            self.drops = True
            try:  # rotary and relative positions need every token
                self.logits(x[:1], nullcontext(), kept[:1])
            except (RuntimeError, AssertionError, ValueError):
                self.drops = False
        return self.logits(x, nullcontext(), kept if share else None)

    @torch.no_grad()
    def align(self, x: Tensor, seen: Pass, fusion: Fusion | None) -> Tensor:
        """g(Z'). One image runs with Z' as its head's input, so what follows the head applies."""
        if fusion is None or not len(x):
            return seen.views[0].detach()
        parts = fusion(seen.features).chunk(len(self.heads), 1)
        return self.logits(x[:1], Tap(dict(zip(self.heads, parts, strict=True))))


class Predictor(nn.Module):
    """The prompt, the model, the fusion and then a `correction`."""

    def __init__(
        self,
        network: Network,
        matrices: list[Tensor],
        fusion: Fusion | None,
        correction: nn.Module | None,
    ) -> None:
        super().__init__()
        self.network, self.matrices = network, nn.ParameterList(matrices)
        self.fusion, self.correction = fusion, correction

    def forward(self, x: Tensor) -> Tensor:
        x = prompt(x, *self.matrices) if self.matrices else x
        logits = self.network.align(x, seen := self.network(x), self.fusion)
        return self.correction(logits, seen.features) if self.correction else logits


def early_norms(model: nn.Module, depth: float) -> list[Tensor]:
    """The scales and shifts of the norm layers in the first `depth` of the blocks."""
    blocks = list(find_blocks(model).values())
    early = blocks[: math.ceil(depth * len(blocks))]
    return [p for pair in early for norm in pair for p in norm.parameters()]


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


def has_class_token(model: nn.Module) -> bool:
    names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    return bool(names & {"cls_token", "class_token", "class_embedding"})


def edit_tokens(edit: Callable[[Tensor], Tensor], block: nn.Module, args: Any, kwargs: Any) -> Any:
    """A block's arguments with its first edited, whether that came by position or by name."""
    if args:
        return (edit(args[0]), *args[1:]), kwargs
    name = next(iter(inspect.signature(block.forward).parameters))
    return args, kwargs | {name: edit(kwargs[name])}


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


def logits_of(model: nn.Module, output: Any) -> Tensor:
    """Of several outputs: the one named so, or else the first as wide as the last linear layer."""
    if isinstance(output, Mapping):
        output = output.get("logits", [*output.values()])
    if isinstance(output := getattr(output, "logits", output), Tensor):
        return output
    width = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    return max((t for t in output if isinstance(t, Tensor)), key=lambda t: [*t.shape[1:2]] == width)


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


AGEING = 0.05  # added to the bank's scores at each update, so that it follows the stream
SHRINKAGE = 1.0  # of both covariances towards their mean variance


def reverse_kl(student: Tensor, target: Tensor) -> Tensor:
    return (student.softmax(1) * (log_softmax(student) - log_softmax(target))).sum(1).mean()


def solve_alignment(target: Tensor, source: Tensor) -> Tensor:
    """Eq. 9's W at once, from rows as `moments` gives them. It matches correlations, not scale."""
    eye = torch.eye(target.shape[1], device=target.device)
    t, s = (
        rows.T @ rows / (rows.square().sum(0).mean() + EPSILON) + SHRINKAGE * eye
        for rows in (target, source)
    )
    return torch.linalg.solve_ex(3 * t + s, t + 3 * s).result  # Pade's approximant of sqrt(s / t)


class Stabiliser(Window):
    """Corrects the aligned logits, and has the masked views learn them, sharpened."""

    def adapt(self, tta: DAlign, x: Tensor) -> Tensor | None:
        """The prediction. None, with nothing changed, if the batch is not finite."""
        c, count = self.config, len(x)
        rng = Generator(x.device).manual_seed(hash((c.seed, tta.steps)))
        both = torch.cat([x, self.probes(x, rng)])

        @torch.no_grad()
        def see(images: Tensor) -> Pass:
            return tta.network(tta.prompted(images), c.masks if c.fr else ())

        seen = see(self.filtered(both))
        if not tta.finite(seen.views[0]):
            return None
        novel = self.notice(x)
        if tta.learns and self.forget(novel, lambda x: see(x).views[0], tta.weights, tta.starts):
            tta.optimizer.state.clear()
        if tta.learns and len(novel):
            seen = see(self.filtered(both))
        fusion = tta.fusion()
        raw = tta.network.align(both, seen, fusion)
        logits, target, prior = self.observe(raw[:count], raw[count:], seen.features[:count])
        scores = x[:, :0, 0, 0] if seen.saliency is None else seen.saliency[:count]
        views = torch.stack(seen.views, 1)[:count]
        offers = seen.features[:count], logits - prior, views
        if group := self.gather(x, target, prior, scores, *offers):
            if tta.learns:
                images, target, prior, scores = group[:4]
                learn = partial(self.learn, tta, target, prior, scores)
                pull = self.teach(learn, images, lambda x: tta.network.align(x, see(x), fusion))
                with torch.no_grad():
                    torch._foreach_lerp_(tta.weights, tta.starts, pull)
            if c.cora:
                self.align(tta, *group[4:])
        if c.align_prompt and c.cora:
            tta.fit(moments(tta.network(tta.prompted(self.filtered(x), second=True)).features)[1])
        if c.second_pass:
            return tta.predict(x)
        return logits if tta.steps else raw[:count]  # the first prediction is the source's

    def learn(
        self, tta: DAlign, target: Tensor, prior: Tensor, scores: Tensor, x: Tensor, pace: float
    ) -> bool:
        """Stage 1, with ECL's direction reversed. The prior is given, so that it is not learned."""
        c = self.config
        x, shares = tta.prompted(x), (0, *c.masks) if c.erl_weight else c.masks
        views = [tta.network.masked(x, scores, share) + prior for share in shares]
        losses = {"ecl": torch.stack([reverse_kl(view, target) for view in views]).mean()}
        if c.erl_weight:
            losses["erl"] = erl(views, c.margin)
        (losses["ecl"] + c.erl_weight * losses.get("erl", 0)).backward()
        if finite := tta.finite(views[0]):
            tta.descend(pace)
            tta.losses = {name: loss.detach() for name, loss in losses.items()}
        return finite

    @torch.no_grad()
    def align(self, tta: DAlign, features: Tensor, logits: Tensor, views: Tensor) -> None:
        """Stage 2 on the window. The bank holds centred features, so all domains' entries agree."""
        c, memory = self.config, self.memory
        window = torch.cat([memory.get("features", features[:0]), features])
        memory["features"] = window = window[-max(c.window, len(features)) :]
        tta.mean, rows = moments(window, recency(window))
        tta.bank = tta.bank._replace(scores=tta.bank.scores + AGEING)
        tta.remember(features - tta.mean, logits, [*views.unbind(1)])
        if c.align_steps:
            tta.w.copy_(solve_alignment(rows, tta.bank.moments()[1]))

    def fusion(self, tta: DAlign) -> Fusion:
        """It leaves the mean to the correction, and fades as the classes grow uneven."""
        c, mean = self.config, cast(Tensor, tta.mean)
        alpha = c.fusion * tta.ready() * (1 - self.memory["skew"])
        return Fusion(mu_t=mean, w=tta.w, mu_s=mean, alpha=alpha)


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


kernels = CpuKernels

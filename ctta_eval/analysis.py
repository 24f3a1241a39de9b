"""The quantities behind the figures, read from a method without changing its file."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import d_align
import moase_pp
from ctta_eval.oracle import Oracle


def features(tta: Any, x: Tensor) -> Tensor:
    """What the scored model's head reads, (B, d)."""
    with d_align.Tap() as tap:
        tta.predict(x)
    return tap.linears[-1][0].float().cpu()


def js_divergence(a: Tensor, b: Tensor) -> float:
    """MoASE++ Eq. 26. A domain's distribution is the mean softmax of its features (our choice)."""
    p, q = a.softmax(1).mean(0), b.softmax(1).mean(0)
    return (
        (torch.special.entr((p + q) / 2) - (torch.special.entr(p) + torch.special.entr(q)) / 2)
        .sum()
        .item()
    )


def intra_class(rows: Tensor, labels: Tensor) -> float:
    """MoASE++ Eq. 27, averaged over the classes with at least two images."""
    groups = [rows[labels == c] for c in labels.unique() if c >= 0]
    spreads = [group.var(0, correction=0).sum().item() for group in groups if len(group) > 1]
    return torch.tensor(spreads).mean().item()


def routing(tta: moase_pp.MoASEPP, x: Tensor) -> Tensor:
    """The DAR's weights, (B, E), averaged over the blocks."""
    tta.predict(x)
    return torch.stack([adapter.routing for adapter in tta.adapters]).mean(0)


def to_pixels(patches: Tensor, x: Tensor, mode: str) -> Tensor:
    """The last values of (tokens,) that fill a square, at the size of the image x."""
    side = int(len(patches) ** 0.5)
    return F.interpolate(
        patches[-(side**2) :].view(1, 1, side, side).float(), x.shape[2:], mode=mode
    )[0, 0]


@torch.enable_grad()
def activation_map(model: nn.Module, x: Tensor, label: int, experts: Tensor | None) -> Tensor:
    """Grad-CAM of one image and class at the last block, with only these experts on."""
    adapters = {m: m.owner for m in model.modules() if isinstance(m, moase_pp.MoASE)}
    for adapter, owner in adapters.items():
        adapter.owner = owner if experts is None else owner * experts[:, None]
    seen: list[Tensor] = []
    norm = list(moase_pp.find_blocks(model).values())[-1][0]
    with norm.register_forward_hook(lambda _, inputs, output: seen.append(output)):
        bf16 = any(p.dtype == torch.bfloat16 for p in model.parameters())
        logits = moase_pp.run(model, x.clone().requires_grad_(), bf16)
    for adapter, owner in adapters.items():
        adapter.owner = owner
    tokens, gradient = (
        t.flatten(0, -2).float()
        for t in (seen[0].detach(), torch.autograd.grad(logits[0, label], seen)[0])
    )
    patches = int(len(tokens) ** 0.5) ** 2
    heat = to_pixels(tokens @ gradient[-patches:].mean(0), x, "bilinear")
    return (heat - heat.min()) / (heat.max() - heat.min() + 1e-12)


def kept_pixels(tta: d_align.DAlign, x: Tensor, share: float) -> Tensor:
    saliency = tta.network(x).saliency[0]
    kept = saliency.argsort().argsort() < d_align.kept_patches(len(saliency), share)
    return to_pixels(kept, x, "nearest")


def step_flops(tta: Any, x: Tensor, labels: Tensor) -> int:
    """Of the matrix products and convolutions in one more step, backward passes included."""
    if isinstance(tta, Oracle):
        tta.labels = labels
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tta(x)
    return counter.get_total_flops()

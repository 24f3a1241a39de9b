"""The quantities behind the figures, read from each adapted model and stored beside its result."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import d_align
import moase_pp
from ctta_eval import files, loop, results, scores, streams
from ctta_eval.oracle import Oracle
from ctta_eval.protocol import Task
from ctta_eval.runner import Job

SAMPLE, SCENES = 200, 10  # images, or scenes, of each domain
EXAMPLES = 5  # domains in a gallery

type Pair = tuple[Tensor, Tensor]  # a model's input, and its labels
type Found = Iterator[tuple[str, Any]]  # "figure/part", and an array


def features(tta: Any, x: Tensor) -> Tensor:
    """What the scored model's head reads, (B, d)."""
    with d_align.Tap() as tap:
        tta.predict(x)
    return tap.linears[-1][0].detach().float().cpu() if tap.linears else torch.empty(0)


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


def filtered(tta: moase_pp.MoASEPP | d_align.DAlign, x: Tensor) -> Tensor:
    """Images as the adapted model gets them, behind any lens."""
    return tta.stabiliser.filtered(x) if tta.stabiliser else x


def kept_pixels(tta: d_align.DAlign, x: Tensor, share: float) -> Tensor:
    saliency = tta.network(filtered(tta, x)).saliency[0]
    kept = saliency.argsort().argsort() < d_align.kept_patches(len(saliency), share)
    return to_pixels(kept, x, "nearest")


def step_flops(tta: Any, x: Tensor, labels: Tensor) -> int:
    """Of the matrix products and convolutions in one more step, backward passes included."""
    if isinstance(tta, Oracle):
        tta.labels = labels
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        tta(x)
    return counter.get_total_flops()


def bank_points(bank: d_align.Bank) -> Found:
    """The filled slots on their first two principal components."""
    filled = bank.scores.isfinite().cpu()
    if filled.sum() > 2:
        rows = bank.features.float().cpu()[filled]
        rows = rows - rows.mean(0)
        yield "bank/points", rows @ torch.linalg.svd(rows, full_matrices=False)[2][:2].T
        yield "bank/filled", filled


def activation_maps(source: nn.Module, tta: moase_pp.MoASEPP, inputs: list[Tensor]) -> Found:
    """MoASE++ Fig. 2 and 9, all rows for the class that the adapted model predicts."""
    top, labels = tta.adapters[0].top, [int(tta.predict(x).argmax()) for x in inputs]
    groups = {"source": None, "high experts": top, "low experts": ~top, "all experts": top | ~top}
    for title, experts in groups.items():
        model = source if experts is None else tta.teacher
        for i, x in enumerate(inputs):
            shown = x if experts is None else filtered(tta, x)
            yield f"cam/{title}/{i}", activation_map(model, shown, labels[i], experts)


def measure(task: Task, tta: Any, batch_size: int, adapted: bool) -> Found:
    """Whatever suits the task and the method, from the model as it stands."""
    taken, device = task.source.input, next(task.source.model.parameters()).device
    groups = [[d for d in task.domains if d.name == n] for n in {d.name: 0 for d in task.domains}]
    domains = [group[len(group) // 2] for group in groups]  # a gradual stream's strongest severity

    def batches(domain: streams.Domain, part: slice, size: int) -> Iterator[Pair]:
        for batch in streams.load(streams.Stream().steps([domain.take(part)], size), taken.fit):
            labels = torch.from_numpy(batch.labels).to(device).long()
            yield taken.batch(batch.images, device), labels

    def by_domain(read: Callable[[Any, Tensor], Tensor]) -> list[Tensor]:
        part, size = (slice(SCENES), 1) if taken.dense else (slice(SAMPLE), batch_size)
        return [torch.cat([read(tta, x) for x, _ in batches(d, part, size)]) for d in domains]

    shown = domains[:: -(-len(domains) // EXAMPLES)]
    examples = [next(batches(d, slice(i % len(d), None), 1)) for i, d in enumerate(shown)]
    inputs = [x for x, _ in examples]
    yield from (("domains", [d.name for d in domains]), ("examples", [d.name for d in shown]))
    for i, (x, y) in enumerate(examples):
        yield f"images/image/{i}", x[0].permute(1, 2, 0).cpu().numpy() * taken.std + taken.mean
        if taken.dense and adapted:
            yield f"scenes/truth/{i}", y[0].byte()
            yield f"scenes/predicted/{i}", scores.predictions(tta.predict(x), y)[0].byte()
    if adapted and not taken.dense and (rows := by_domain(features))[0].numel():
        labels = (torch.from_numpy(d.labels[:SAMPLE]) for d in domains)
        yield "shift/js", [js_divergence(a, b) for a, b in itertools.pairwise(rows)]
        yield "shift/spread", list(map(intra_class, rows, labels, strict=True))
    if isinstance(tta, moase_pp.MoASEPP) and tta.adapters:
        yield "routing/weights", torch.stack([weights.mean(0) for weights in by_domain(routing)])
        yield "routing/top", tta.adapters[0].top
        yield from () if taken.dense else activation_maps(task.source.model, tta, inputs)
    if isinstance(tta, d_align.DAlign):
        yield from bank_points(tta.bank)
        for share in tta.config.masks if tta.network.masking else ():
            for i, x in enumerate(inputs):
                yield f"masks/{share:.0%} masked/{i}", kept_pixels(tta, x, share)
    x, y = next(batches(domains[0], slice(batch_size), batch_size))
    yield "flops", step_flops(tta, x, y) / len(x)  # last, because the step changes the model


def store(task: Task, jobs: Sequence[Job]) -> None:
    """Write `<run>.npz` for the first seed and order of each run that finished on this machine."""
    device = next(task.source.model.parameters()).device
    first = {results.label(job.spec): job for job in reversed(jobs)}
    for job in first.values():
        if job.file(".npz").exists() or not job.file(".pt" if job.run.saves else ".json").exists():
            continue
        tta = job.run.build(task.source)
        if job.run.saves:
            tta.load_state_dict(loop.read_state(job.file(".pt"), device)["state"])
        found = measure(task, tta, job.run.batch_size, job.run.saves and hasattr(tta, "predict"))
        arrays = {k: v.numpy(force=True) if isinstance(v, Tensor) else v for k, v in found}
        with files.atomic(job.file(".npz")) as part:
            np.savez_compressed(part, allow_pickle=False, **arrays)

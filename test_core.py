"""The two methods against their equations, each computed again the slow and literal way.

It needs only the two method files beside it, with timm, pytest and hypothesis.
"""

import ast
import copy
import functools
import math
import statistics
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close
from torchvision.transforms.functional import gaussian_blur

import d_align
import moase_pp
from d_align import CorA, DAlign
from moase_pp import MoASEPP

settings.register_profile("quick", max_examples=12, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
seeds = st.integers(0, 10_000)


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=rng(seed))


def images(count, seed=0, size=(16, 16)):
    return randn(count, 3, *size, seed=seed)


def vit(distilled=False, depth=2, **options):
    """Five classes from 16 px images. Large weights make its predictions depend on the image."""
    torch.manual_seed(0)
    kind = VisionTransformerDistilled if distilled else VisionTransformer
    model = kind(16, 4, num_classes=5, embed_dim=16, depth=depth, num_heads=2, **options)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model.eval()


def shapes(count, seed):
    """Bars in five places, in 16 px of noise."""
    generator = rng(seed)
    labels = torch.randint(5, (count,), generator=generator)
    bars = (torch.arange(16) // 3 == labels[:, None])[:, None, :, None]
    return 0.7 * torch.rand(count, 3, 16, 16, generator=generator) + 0.3 * bars, labels


def fogged(x, density):
    return x.lerp(torch.tensor([0.9, 0.6, 0.3])[:, None, None], density)


@functools.cache
def trained_vit():
    model = vit()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for seed in range(100):
        x, y = shapes(32, seed)
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model


def entropy(row):
    return -sum(p * math.log(p) for p in row.double().softmax(0).tolist())


def assert_first_adam_step(new, old, gradient, rate):
    """It is the rate, against the gradient's sign."""
    steep = gradient.abs() > 1e-5
    assert_close((old - new)[steep], rate * gradient.sign()[steep], atol=rate / 50, rtol=0)


# MoASE++


def literal_adapter(adapter, features):
    """Eq. 2-9, one sample, expert and token at a time."""
    c, out = adapter.config, torch.zeros_like(features)
    ranks = [c.rank] * c.experts if isinstance(c.rank, int) else c.rank
    high = c.experts // 2 if c.top_experts is None else c.top_experts

    def ascending(rows):
        score = [v.square().sum().sqrt() if c.score == "l2" else v.abs().mean() for v in rows]
        return sorted(range(len(rows)), key=score.__getitem__)

    for b, f in enumerate(features):
        low = ascending(f)[: len(f) // 2 if c.dar else None]
        phi, offsets = adapter.dar(f[low].mean(0)).softmax(0), adapter.asg(f.mean(0))
        order = ascending(f.T if c.sdd == "channel" else f)
        for i in range(c.experts):
            q = (i + 1) / (2 * high) if i < high else (i - high + 1) / (2 * (c.experts - high))
            q = min(max(q + c.eta * offsets[i].item() * c.asg, 0.05), 0.95)
            chosen = (order[::-1] if i < high else order)[: math.floor(len(order) * q)]
            units = slice(sum(ranks[:i]), sum(ranks[: i + 1]))
            for n, token in enumerate(f):
                y = adapter.second[:, units] @ (adapter.first[units] @ token).relu()
                if c.sdd == "channel":
                    y = y * torch.tensor([d in chosen for d in range(len(y))])
                if c.sdd != "token" or n in chosen:
                    out[b, n] += 0.8 * phi[i] * y
    return out


@pytest.mark.parametrize(
    "fields",
    [{}, {"score": "mean"}, {"sdd": "channel"}, {"sdd": "off"}, {"dar": False}, {"asg": False},
     {"rank": (1, 2, 9, 3)}, {"experts": 8}, {"top_experts": 0}, {"top_experts": 3}],
)  # fmt: skip
@given(seed=seeds, tokens=st.integers(2, 23))
def test_adapter_is_eq_2_to_9(fields, seed, tokens):
    config = moase_pp.Config(**{"rank": 3, "dar": True, "asg": True} | fields)
    adapter = moase_pp.MoASE(7, config).requires_grad_(False)
    for i, weight in enumerate(adapter.parameters()):
        weight.copy_(randn(*weight.shape, seed=seed + i + 1))
    features = randn(2, tokens, 7, seed=seed)
    assert_close(adapter(features), literal_adapter(adapter, features), atol=1e-4, rtol=1e-4)


def test_adapter_is_parallel_to_the_mlp_and_reads_the_stream_before_the_second_norm():
    model = vit()
    tta = MoASEPP(model, precision="fp32", tie_break=0.1)
    x, plain, block = randn(2, 17, 16), model.blocks[0], tta.student.blocks[0]
    stream = x + plain.attn(plain.norm1(x))
    assert_close(block(x), plain(x) + block.moase(stream))


@given(seeds, st.floats(0.5, 3), st.sampled_from([(4, 5), (2, 5, 2, 3)]))
def test_losses_are_eq_11_to_14(seed, t, shape):
    student, teacher = randn(*shape, seed=seed), randn(*shape, seed=seed + 1)
    rows = list(zip(*(z.movedim(1, -1).reshape(-1, 5) for z in (student, teacher)), strict=True))
    kl = [
        torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=z / t) for z in r)
        )
        for r in rows
    ]
    cross = [-(b.softmax(0) @ a.softmax(0).log()) for a, b in rows]
    assert_close(moase_pp.reverse_kl(student, teacher, t), t * t * sum(kl) / len(rows))
    assert_close(moase_pp.consistency_loss(student, teacher), sum(cross) / len(rows))


def test_policy_gradient_is_eq_16_and_17():
    policy, logits, kl = moase_pp.Policy(), randn(6, 4), torch.tensor([0.3, 0.9])
    policy.baseline.fill_(-0.2)
    strengths, log_prob = policy(logits, 2, rng())
    ours = torch.autograd.grad(policy.loss(strengths, log_prob, kl), [*policy.parameters()])
    state = [statistics.mean(map(entropy, logits)), logits.softmax(1).amax(1).mean()]
    normal = torch.distributions.Normal(policy.net(torch.tensor(state)), policy.log_std.exp())
    rewards = [-k - 0.1 / 3 * a.square().sum() for k, a in zip(kl, strengths, strict=True)]
    samples = (2 * strengths - 1).atanh()
    gain = sum((r + 0.2) * normal.log_prob(u).sum() for r, u in zip(rewards, samples, strict=True))
    objective = gain / 2 + 1e-3 * normal.entropy().sum()
    assert_close(
        ours, torch.autograd.grad(-objective, [*policy.parameters()]), atol=1e-4, rtol=1e-3
    )
    assert_close(policy.baseline, 0.9 * -0.2 + 0.1 * sum(rewards) / 2)


def test_policy_learns_a_known_reward():
    torch.manual_seed(0)
    policy, best, generator = moase_pp.Policy(), torch.tensor([0.85, 0.15, 0.5]), rng()
    optimizer = torch.optim.Adam(policy.parameters(), 5e-3)
    for _ in range(500):
        strengths, log_prob = policy(torch.zeros(1, 4), 16, generator)
        optimizer.zero_grad()
        policy.loss(strengths, log_prob, 10 * (strengths - best).square().sum(1)).backward()
        optimizer.step()
    assert_close(policy(torch.zeros(1, 4), 500, generator)[0].mean(0), best, atol=0.06, rtol=0)


UNIT = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1)


@given(seeds, st.sampled_from([1, 3]))
def test_augmenter_is_the_same_in_any_normalisation_and_idle_at_zero(seed, channels):
    x, strength = torch.rand(3, channels, 9, 14, generator=rng(seed)), torch.ones(3)
    mean, std = scale = 0.2 + torch.rand(2, channels, 1, 1, generator=rng(seed))
    plain, _ = moase_pp.augment(x, strength, UNIT, rng(seed))
    scaled, _ = moase_pp.augment((x - mean) / std, strength, scale, rng(seed))
    assert_close(scaled * std + mean, plain, atol=1e-4, rtol=0)
    assert_close(
        moase_pp.augment(9 * x - 4, 0 * strength, UNIT, rng())[0], 9 * x - 4, atol=1e-4, rtol=0
    )


def test_augmenter_has_the_stated_strengths():
    grey = torch.full((2000, 3, 4, 8), 0.5)
    geometry, colour, noise = (moase_pp.augment(grey, a, UNIT, rng()) for a in torch.eye(3))
    assert (noise[0] - 0.5).std() == pytest.approx(0.02, rel=0.02)
    assert [colour[0].min(), colour[0].max()] == pytest.approx([0.4, 0.6], abs=0.002)
    in_pixels = geometry[1][..., :2] * torch.tensor([[1, 2], [0.5, 1]])  # undo the aspect ratio
    determinant = torch.linalg.det(in_pixels)
    assert (determinant < 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert determinant.abs().rsqrt().max() == pytest.approx(1.1, abs=0.002)
    angle = in_pixels[:, 0, 1].atan2(in_pixels[:, 1, 1]).rad2deg()
    assert angle.abs().max() == pytest.approx(15, abs=0.1)
    dot = F.pad(torch.ones(1, 1, 1, 1), [3] * 4)
    blurred = moase_pp.augment(dot, torch.eye(3)[1], UNIT, rng())[0]
    blurred, expected = blurred - blurred[0, 0, 0, 0], gaussian_blur(dot, 3, 0.5)
    assert_close(blurred / blurred.sum(), expected)


@pytest.mark.parametrize("size, repeats", [(10, 3000), (200_000, 1)])
def test_restoration_rate(size, repeats):
    weights = [torch.ones(size) for _ in range(repeats)]
    moase_pp.restore(weights, [torch.zeros(size)] * repeats, 0.05, rng())
    assert 1 - torch.cat(weights).mean() == pytest.approx(0.05, rel=0.06)


def test_paper_step_is_section_5_3():
    config = moase_pp.Config.paper("cifar100")
    changes = {"tie_break": 0.05, "restore": 0, "ema": 0.7, "views": 2}
    tta, x = MoASEPP(vit(), config, precision="fp32", **changes), images(4)
    student, teacher, policy = copy.deepcopy((tta.student, tta.teacher, tta.policy))
    expected, generator, kl = teacher(x), rng(hash((1, 0))), []
    consistency = -(expected.softmax(1) * student(x).log_softmax(1)).sum(1).mean()  # Eq. 14
    strengths, log_prob = policy(student(x), 2, generator)
    for strength in strengths:
        view = moase_pp.augment(x, strength, tta.scale, generator)[0]
        p, q = (student(view) / 2.5).softmax(1), (teacher(view) / 2.5).softmax(1)  # Eq. 11, 12
        kl.append(2.5**2 * (p * (p / q).log()).sum(1).mean())  # Eq. 13
    da_opd = 0.1 * sum(kl) / 2  # Eq. 15
    objective = policy.loss(strengths, log_prob, torch.stack(kl).detach())
    (consistency + da_opd + objective).backward()  # Eq. 18, and Eq. 17 for the policy

    assert_close(tta(x), expected)
    assert_close(tta.losses, {"cons": consistency, "da_opd": da_opd, "policy": objective})
    assert not any(loss.requires_grad for loss in tta.losses.values())
    for new, old in ((tta.student, student), (tta.policy, policy)):
        for ours, literal in zip(new.parameters(), old.parameters(), strict=True):
            assert_close(ours.grad, literal.grad, atol=1e-6, rtol=1e-3)
            assert_first_adam_step(ours, literal, literal.grad, 1e-4)
    trios = zip(*(m.parameters() for m in (tta.teacher, teacher, tta.student)), strict=True)
    for new, old, learner in trios:
        assert_close(new, 0.7 * old + 0.3 * learner)  # Eq. 10


def test_paper_step_restores_a_share_of_the_student():
    model, config = vit(), moase_pp.Config.paper("cifar10")
    tta = MoASEPP(model, config, precision="fp32", tie_break=0.05, restore=0.3)
    tta(images(4))
    restored = tta.student.blocks[0].mlp.fc1.weight == model.blocks[0].mlp.fc1.weight
    assert restored.float().mean() == pytest.approx(0.3, abs=0.05)


def test_plain_moase_has_a_proximal_term_in_place_of_da_opd():
    tta = MoASEPP(vit(), moase_pp.Config.moase("cifar10"), tie_break=0.05)
    noise = [block.moase.second.detach().norm() for block in tta.student.blocks]
    tta(images(4))
    assert tta.losses.keys() == {"cons", "proximal"}
    assert_close(tta.losses["proximal"], 0.5 * sum(noise))


def test_gradients_reach_experts_dar_asg_and_policy():
    tta = MoASEPP(vit(), moase_pp.Config.paper("cifar100"), precision="fp32")
    for seed in range(3):
        tta(images(8, seed))
    for weight in (*tta.student.blocks[0].moase.parameters(), *tta.policy.parameters()):
        assert weight.grad.abs().max() > 0


def test_paper_recipe_starts_at_the_source_up_to_its_tie_breaker():
    model, x = vit(), images(4)
    tta = MoASEPP(model, moase_pp.Config.paper("imagenet"), precision="fp32")
    assert 0 < (tta.student(x) - model(x)).abs().max() < 0.05
    assert torch.equal(tta(x), model(x))


def test_segmentation_rate_halves_on_schedule():
    tta, rates = MoASEPP(vit(), moase_pp.Config.paper("acdc"), halve_every=2), []
    for _ in range(5):
        tta(images(1))
        rates.append(tta.optimizer.param_groups[0]["lr"])
    assert rates == [2e-4, 2e-4, 1e-4, 1e-4, 5e-5]


# D-Align


@pytest.mark.parametrize("kind", [{}, {"reg_tokens": 2}, {"qk_norm": True}, {"distilled": True}])
def test_saliency_and_masking_follow_section_3_2(kind):
    model, x = vit(**kind), images(3)
    seen = d_align.Network(copy.deepcopy(model), masking=True, bf16=False)(x, (0.1, 0.5))
    tokens, maps, attention = model._pos_embed(model.patch_embed(x)), [], model.blocks[-1].attn
    attention.fused_attn = False
    with attention.attn_drop.register_forward_hook(lambda _, i, output: maps.append(output)):
        assert_close(seen.views[0], model(x))
    prefix = model.num_prefix_tokens
    saliency = maps[0][:, :, 0, prefix:].mean(1)
    assert_close(seen.saliency, saliency)
    for view, count in zip(seen.views[1:], (14, 8), strict=True):
        for b in range(3):
            patches = sorted(sorted(range(16), key=saliency[b].__getitem__)[:count])
            kept = tokens[b, [*range(prefix), *(prefix + p for p in patches)]]
            assert_close(view[b], model.forward_head(model.norm(model.blocks(kept[None])))[0])


@given(seeds, st.floats(0, 0.5))
def test_fr_ecl_and_erl(seed, margin):
    views = [2 * randn(4, 6, seed=seed + i).requires_grad_() for i in range(3)]
    h = [[entropy(row) for row in view] for view in views]
    fr = [statistics.variance(column) for column in zip(*h, strict=True)]
    ecl = sum(-(views[0][b].softmax(0) @ v[b].log_softmax(0)) for v in views[1:] for b in range(4))
    erl = sum(
        max(0, h[i][b] - h[j][b] + margin) for j in range(3) for i in range(j) for b in range(4)
    )
    assert d_align.resilience(views).tolist() == pytest.approx(fr, abs=1e-5)
    assert_close(ours := d_align.ecl(views[0], views[1:]), ecl / 4)
    assert torch.autograd.grad(ours, views[0], allow_unused=True, retain_graph=True) == (None,)
    assert (ours := d_align.erl(views, margin)).item() == pytest.approx(erl / 4, abs=1e-5)
    assert torch.autograd.grad(ours, views[2], allow_unused=True) == (None,)


@given(
    seeds, st.integers(1, 4), st.integers(1, 3), st.lists(st.integers(1, 9), min_size=1, max_size=5)
)
def test_bank_equals_a_naive_list(seed, classes, slots, batches):
    bank = d_align.Bank(torch.zeros(classes, slots, 3), torch.full((classes, slots), math.inf))
    naive, generator = [[] for _ in range(classes)], rng(seed)
    for size in batches:
        z, scores = torch.randn(size, 3, generator=generator), torch.rand(size, generator=generator)
        labels = torch.randint(classes, (size,), generator=generator)
        bank = bank.add(z, labels, scores)
        for entry, label in zip(zip(scores.tolist(), z.tolist(), strict=True), labels, strict=True):
            if len(own := naive[label]) < slots:
                own.append(entry)
            elif entry[0] < max(own)[0]:
                own[own.index(max(own))] = entry
    rows = [feature for own in naive for _, feature in sorted(own)]
    assert bank.features[bank.scores.isfinite()].tolist() == rows
    full = sum(len(own) == slots for own in naive)
    assert bank.ready(0.6) == (full / classes >= 0.6 and len(rows) > 1)
    if len(rows) > 1:
        mean, factor = bank.moments()
        assert np.allclose(mean, np.mean(rows, 0), atol=1e-5)
        assert np.allclose(factor.T @ factor, np.cov(rows, rowvar=False), atol=1e-4)


def test_eq_9_and_that_it_undoes_a_known_linear_shift():
    source, even = randn(500, 4) @ randn(4, 4, seed=1), torch.full((500,), 1 / 500)
    target = source @ (torch.eye(4) + 0.3 * randn(4, 4, seed=2)) + 5
    rows, w = d_align.moments(target, even)[1], randn(4, 4, seed=3)
    literal = torch.linalg.matrix_norm(w.T @ target.T.cov() @ w - source.T.cov()) ** 2 / (4 * 4**2)
    assert_close(d_align.cora_loss(rows, w, source.T.cov()), literal, rtol=1e-4, atol=0)
    tta = CorA(vit(), d_align.Config.paper("cifar10"), align_steps=1500, align_lr=0.01)
    tta.build(3, 16, 16, 1, 4)  # one class, four features
    tta.bank = d_align.Bank(source[None], torch.zeros(1, 500))
    tta.fit(rows)
    assert (target.T.cov() - source.T.cov()).abs().max() > 1
    assert_close((target @ tta.w).T.cov(), source.T.cov(), atol=0.03, rtol=0)


def features_of(model, x, dropped=0.0):
    """The head's input without a share of the patches, those that the class token attends most."""
    tokens, maps, attention = model._pos_embed(model.patch_embed(x)), [], model.blocks[-1].attn
    attention.fused_attn = False
    with attention.attn_drop.register_forward_hook(lambda _, i, output: maps.append(output)):
        model(x)
    kept = maps[0][:, :, 0, 1:].mean(1).argsort(1)[:, : int(16 * (1 - dropped))]
    tokens = torch.stack([t[[0, *(1 + k).tolist()]] for t, k in zip(tokens, kept, strict=True)])
    return model.norm(model.blocks(tokens))[:, 0]


def test_paper_step_is_section_3_4():
    model, x = vit(depth=4), images(24)
    changes = {"bank_size": 2, "bank_ready": 0.2, "align_lr": 0.01, "prompt_lr": 0.01}
    tta = DAlign(model, d_align.Config.paper("imagenet"), precision="fp32", **changes)
    ours = tta(x)

    # Stage 1, on the first three blocks' norm layers and the image prompt
    a, a2 = (torch.zeros(3, 16, 4, requires_grad=True) for _ in range(2))
    b, b2 = (t.requires_grad_() for t in randn(2, 3, 4, 16, seed=1))
    views = [model.head(features_of(model, x + a @ b, share)) for share in (0, 0.1, 0.2)]
    p = [view.softmax(1) for view in views]
    h = [-(q * q.log()).sum(1) for q in p]
    ecl = sum(-(p[0].detach() * q.log()).sum(1).mean() for q in p[1:])
    erl = sum((h[i] - h[j].detach()).relu().mean() for i, j in ((0, 1), (0, 2), (1, 2)))
    (ecl + erl).backward()
    assert_close([tta.losses["ecl"], tta.losses["erl"]], [ecl, erl])
    assert_first_adam_step(tta.image_prompt[0], a, a.grad, 0.01)
    adapted = tta.network.model.state_dict()
    for name, weight in model.named_parameters():
        learns = name.startswith(("blocks.0.norm", "blocks.1.norm", "blocks.2.norm"))
        assert_first_adam_step(adapted[name], weight, weight.grad, 1e-3 * learns)

    # Stage 2, on the updated model
    model.load_state_dict(adapted)
    z = features_of(model, x + a2 @ b2)
    logits, bank = model.head(z), []
    scores = [
        entropy(logits[i]) + 5 * statistics.variance(e[i].item() for e in h) for i in range(24)
    ]
    for label in range(5):
        bank += sorted(
            (i for i in range(24) if logits[i].argmax() == label), key=scores.__getitem__
        )[:2]
    assert_close(tta.bank.scores[tta.bank.scores.isfinite()], torch.tensor(scores)[bank])
    source, w = z[bank].detach(), torch.eye(16, requires_grad=True)
    optimizer = torch.optim.Adam([w], 0.01)
    for step in range(3):
        target = (z.detach() if step else z).T.cov()
        loss = (w.T @ target @ w - source.T.cov()).square().sum() / (4 * 16**2)  # Eq. 9
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_close(tta.losses["cora"], loss, rtol=1e-3, atol=0)
    assert_first_adam_step(tta.align_prompt[0], a2, a2.grad, 0.01)
    aligned = (z - z.mean(0)) @ w + source.mean(0)
    assert_close(ours, model.head(0.3 * z + 0.7 * aligned), atol=1e-3, rtol=0)


def test_nothing_is_aligned_until_the_bank_is_ready():
    model, x = vit(), images(12)
    tta = CorA(model, d_align.Config.paper("cifar10"), precision="fp32")
    assert_close(tta(x), model(x))
    assert torch.equal(tta.w, torch.eye(16))


def test_prompt_is_eq_10():
    x, a, b = images(1), randn(3, 16, 4, seed=1), randn(3, 4, 16, seed=2)
    assert_close(d_align.prompt(x, a, b)[0], torch.stack([x[0, c] + a[c] @ b[c] for c in range(3)]))


def test_reset_alignment_empties_the_bank_and_keeps_the_model():
    tta = DAlign(vit(), d_align.Config.paper("imagenet"), precision="fp32", bank_ready=0.2)
    tta(images(64))
    norms, moved = copy.deepcopy(tta.norms), not torch.equal(tta.w, torch.eye(16))
    tta.reset_alignment()
    assert moved and torch.equal(tta.w, torch.eye(16)) and tta.bank.scores.isinf().all()
    assert_close(tta.norms, norms)


# The stable recipes, which are in neither paper

both = pytest.mark.parametrize("module", [moase_pp, d_align])
METHODS = {moase_pp: MoASEPP, d_align: DAlign}


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


def replayed(window, logits, probes, batch=40):
    """The corrected logits, batch by batch, with a probe for every five images."""
    pairs = zip(logits.split(batch), probes.split(batch // 5), strict=True)
    return torch.cat([window.observe(*pair)[0] for pair in pairs])


def simulated(module, labels, classes, bias, margin=3, **fields):
    """Generated logits of a model that a shift has biased: before and after the correction."""
    lean, window = bias * randn(classes, seed=1), module.Window(module.Config(**fields))
    logits = randn(len(labels), classes) + margin * F.one_hot(labels, classes) + lean
    probes = randn(len(labels) // 5, classes, seed=2) + lean
    corrected = replayed(window, logits, probes)
    return accuracy(logits, labels), accuracy(corrected, labels), window.estimates()


@both
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_the_correction_removes_a_bias_and_spares_an_unbiased_stream(module, classes):
    labels = torch.randint(classes, (1200,), generator=rng())
    plain, spared, _ = simulated(module, labels, classes, bias=0, margin=2)
    biased, corrected, _ = simulated(module, labels, classes, bias=3, margin=2)
    assert spared > plain - 0.015
    assert corrected - biased > (plain - biased) / 2 > 0.015


@both
def test_a_clean_streams_missing_class_is_not_raised_as_if_a_bias_had_hidden_it(module):
    labels = torch.randint(9, (600,), generator=rng())
    window, logits = module.Window(module.Config()), randn(600, 10) + 8 * F.one_hot(labels, 10)
    replayed(window, logits, randn(120, 10, seed=1))
    assert window.estimates()["shift"] < 0.3 and window.estimates()["skew"] < 0.5
    assert window.correction()(torch.zeros(1, 10))[0, 9] <= 0


@both
@pytest.mark.parametrize("mix", ["one", "two", "sorted"])
def test_the_correction_does_not_take_uneven_classes_for_a_bias(module, mix):
    even = torch.randint(10, (1200,), generator=rng())
    labels = {"one": even * 0, "two": even % 2, "sorted": even.sort()[0]}[mix]
    before, after, found = simulated(module, labels, 10, bias=0.5)
    assert after > before + 0.02 and found["skew"] > 0.9
    assert simulated(module, even, 10, bias=0.5)[2]["skew"] < 0.2
    assert simulated(module, labels, 10, bias=0.5, skew_limit=0)[1] < before - 0.1


@both
@pytest.mark.parametrize("classes, rare", [(2, 0.05), (4, 0.05), (10, 0.0)])
def test_a_majority_class_that_the_probes_keep_is_not_removed_as_a_bias(module, classes, rare):
    """As where a class is a colour: scrambled, its images still look like it."""
    labels = torch.tensor([1.0] + [rare] * (classes - 1)).multinomial(1200, True, generator=rng())
    signal = 2 * F.one_hot(labels, classes)
    logits, probes = randn(1200, classes) + signal, randn(240, classes, seed=1) + signal[::5]
    corrected = replayed(module.Window(module.Config()), logits, probes)
    assert accuracy(corrected, labels) > accuracy(logits, labels) - 0.02


@both
@given(seeds)
def test_ten_classes_count_as_many_and_two_do_not(module, seed):
    def many(present):
        labels = torch.randint(present, (128,), generator=rng(seed))
        logits = randn(128, 10, seed=seed) + 6 * F.one_hot(labels, 10)
        logits = (logits - logits.mean(1, keepdim=True)) / module.unit_of(logits)
        return module.many_classes(logits, *module.column_moments(logits))

    assert many(10) > 0.9 and many(2) < 0.1


@both
def test_a_videos_repeated_frames_are_hardly_learned_from(module):
    def pace(repeats):
        labels, lean = torch.randint(10, (240 // repeats,), generator=rng()), 2 * randn(10, seed=2)
        logits = randn(len(labels), 10) + 3 * F.one_hot(labels, 10) + lean
        window = module.Window(module.Config())
        replayed(window, logits.repeat_interleave(repeats, 0), randn(48, 10, seed=1) + lean)
        return window.schedule(40)[0]

    assert pace(1) > 0.9 and pace(12) < 0.1


@both
def test_two_kinds_of_probe_that_differ_do_not_make_a_stream_a_video(module):
    labels, lean = torch.randint(10, (240,), generator=rng()), 2 * randn(10, seed=2)
    kinds = 4 * randn(2, 10, seed=3).repeat(24, 1)
    window = module.Window(module.Config())
    logits = randn(240, 10) + 3 * F.one_hot(labels, 10) + lean
    replayed(window, logits, randn(48, 10, seed=1) + lean + kinds)
    assert window.estimates()["many"] > 0.9


@both
@given(seeds, st.integers(2, 12), st.sampled_from([0.3, 0.8, 1.2, 5]))
def test_sight_is_the_share_of_variance_that_probes_of_one_kind_lack(module, seed, classes, size):
    logits = randn(4000, classes, seed=seed) + randn(classes, seed=1)
    probes = size * randn(8000, classes, seed=seed + 1) + randn(2, classes, seed=2).repeat(4000, 1)
    assert module.sight(logits, probes) == pytest.approx(max(1 - size**2, -1), abs=0.12)


@both
def test_a_weak_models_missed_bias_is_only_partly_taken_for_a_prior(module):
    """Its probes keep its even classes and show another bias. A full prior would lose 14 points."""
    labels, lean = torch.randint(10, (2000,), generator=rng()), randn(10, seed=2)
    logits, signal = randn(2000, 10) + lean, 1.2 * F.one_hot(labels, 10)
    probes = (randn(2000, 10, seed=1) + lean.roll(1) + signal)[::5]
    corrected = replayed(module.Window(module.Config()), logits + signal, probes)
    assert accuracy(corrected, labels) > accuracy(logits + signal, labels) - 0.06


@both
@pytest.mark.parametrize("pull, least, most", [(0.02, 0, 0.03), (0, 0.1, math.inf)])
def test_a_model_that_sees_no_classes_keeps_little_of_its_learning(module, pull, least, most):
    model, x = vit(), images(320)
    tta = METHODS[module](model, precision="fp32", pull=pull, prototypes=0)
    tta(x)
    for batch in x.split(32):
        tta(batch)
    assert tta.estimates["sight"] < 0.3
    assert least < tta.stabiliser.lens.weight.abs().max() < most
    starts = tta.sources if module is moase_pp else tta.starts
    moved = max((w - start).abs().max() for w, start in zip(tta.weights, starts, strict=True))
    assert (moved < 1e-3) == bool(pull)


@both
@given(seeds, st.integers(2, 12), st.integers(2, 60))
def test_variety_compares_neighbours_with_probes(module, seed, classes, count):
    logits, probes = randn(count, classes, seed=seed), randn(9, classes, seed=seed + 1)
    steps = [i * math.dist(logits[i - 2], logits[i - 1]) ** 2 / 2 for i in range(2, count + 1)]
    spread = np.trace(np.cov(probes.T, aweights=range(1, 10), bias=True))
    expected = sum(steps) / sum(range(1, count + 1)) / spread
    assert module.variety(logits, probes) == pytest.approx(expected, rel=1e-3)


@both
@given(seeds, st.integers(2, 12), st.integers(1, 60))
def test_the_correction_favours_no_class_and_no_level(module, seed, classes, count):
    logits, probes = 3 * randn(count, classes, seed=seed), randn(9, classes, seed=seed + 1)
    order, level = torch.randperm(classes, generator=rng(seed)), randn(count, 1, seed=seed + 2)
    plain = module.Window(module.Config()).observe(logits, probes)[0]
    moved = module.Window(module.Config()).observe(logits[:, order] + level, probes[:, order])[0]
    assert_close(moved, plain[:, order] + level, atol=2e-3, rtol=0)


@both
@given(seeds, st.integers(2, 12), st.integers(1, 60), st.sampled_from([0.05, 0.3, 20]))
def test_the_correction_does_not_depend_on_the_logits_size(module, seed, classes, count, factor):
    logits, probes = 3 * randn(count, classes, seed=seed), randn(9, classes, seed=seed + 1)
    plain, scaled = module.Window(module.Config()), module.Window(module.Config())
    found = scaled.observe(factor * logits, factor * probes)[0]
    assert_close(found / factor, plain.observe(logits, probes)[0], atol=5e-3, rtol=0)
    assert scaled.estimates() == pytest.approx(plain.estimates(), abs=1e-3)


@both
def test_presence_tells_the_classes_that_occur_from_those_that_a_bias_lifts(module):
    labels, lifted = torch.randint(5, (128,), generator=rng()), torch.arange(10) >= 8
    logits = randn(128, 10) + 4 * F.one_hot(labels, 10) + 2.5 * lifted
    assert logits.mean(0)[lifted].min() > logits.mean(0)[:5].max()
    found = module.presence(logits, randn(25, 10, seed=1) + 2.5 * lifted)
    assert found[:5].min() > found[5:].max()


@both
@given(seeds, st.integers(2, 12), st.integers(3, 60))
def test_presence_is_a_ratio_of_variances_and_a_skewness(module, seed, classes, count):
    logits, probes = randn(count, classes, seed=seed), randn(9, classes, seed=seed + 1)
    weights = np.arange(1, count + 1)
    variance = np.diag(np.cov(logits.T, aweights=weights, bias=True))
    noise = np.diag(np.cov(probes.T, aweights=range(1, 10), bias=True))
    scores = (logits.numpy() - np.average(logits, 0, weights)) / variance**0.5
    expected = module.SPREAD_WEIGHT * np.log(variance / (noise + noise.mean()))
    expected += module.TAIL_WEIGHT * (1 - 2 / classes) * np.average(scores**3, 0, weights)
    found = module.presence(logits, probes).numpy()
    assert found == pytest.approx(variance.mean() ** 0.5 * expected, abs=1e-3)


@both
def test_a_logit_that_varies_among_probes_too_is_no_sign_of_a_class(module):
    """Class 9 is absent, but follows something that scrambling keeps, such as a colour."""
    labels, noise = torch.randint(2, (128,), generator=rng()), 1 + 1.5 * (torch.arange(10) == 9)
    logits = noise * randn(128, 10) + 4 * F.one_hot(labels, 10)
    assert logits.var(0).argmax() == 9
    assert module.presence(logits, noise * randn(25, 10, seed=1)).topk(2)[1].max() == 1


@both
@given(seeds, st.integers(2, 20), st.integers(2, 20))
def test_a_tile_probe_holds_its_images_pixels(module, seed, height, width):
    x = images(2, seed, (height, width))
    probes = module.scramble_tiles(x, rng(seed))
    assert_close(probes.flatten(2).sort()[0], x.flatten(2).sort()[0])
    assert not torch.equal(probes, x) and torch.equal(x, images(2, seed, (height, width)))


@both
@given(seeds, st.integers(6, 20), st.integers(6, 20))
def test_a_phase_probe_holds_its_images_spectrum(module, seed, height, width):
    x = images(2, seed, (height, width))
    x[..., 0, :2] = torch.tensor([-50.0, 50.0])  # a range so wide that nothing is clipped
    probes = module.scramble_phases(x, rng(seed))
    assert_close(torch.fft.fft2(probes).abs(), torch.fft.fft2(x).abs(), atol=1e-2, rtol=1e-3)
    assert_close(probes.mean((2, 3)), x.mean((2, 3)), atol=1e-4, rtol=0)
    assert not torch.allclose(probes, x, atol=1)


@both
@pytest.mark.parametrize("batch", [1, 3, 7, 40])
def test_the_kinds_of_probe_alternate_at_any_batch_size(module, batch):
    window, x, tiled = module.Window(module.Config()), images(40, 0, (9, 9)), []
    for part in x.split(batch):
        probes = window.probes(part, rng(0))
        window.observe(randn(len(part), 4), randn(len(probes), 4))
        tiled += [bool(torch.isin(probe, part).all()) for probe in probes]
    assert tiled == [True, False] * 4


@both
@pytest.mark.parametrize("misleading", [0, 1])
def test_a_misleading_kind_of_probe_does_not_turn_a_shift_into_skew(module, misleading):
    labels = torch.randperm(128, generator=rng(0)) % 8
    bias = 3 * F.one_hot(torch.tensor(0), 8)
    logits = 0.5 * randn(128, 8) + 2 * F.one_hot(labels, 8) + bias
    probes = 0.5 * randn(24, 8, seed=1) + bias
    probes[misleading::2] = probes[misleading::2].roll(1, 1)  # these look like another class
    window = module.Window(module.Config())
    assert accuracy(logits, labels) < 0.3
    assert accuracy(window.observe(logits, probes)[0], labels) > 0.85


@both
def test_an_even_stream_stays_even_under_a_shift_that_the_probes_partly_miss(module):
    def skew(*spells):
        window = module.Window(module.Config())
        for seed, (classes, margin, shown, missed) in enumerate(spells):
            labels = torch.randint(classes, (40,), generator=rng(seed))
            lean, rest = shown * randn(10, seed=1), missed * randn(10, seed=2)
            logits = randn(40, 10, seed=seed + 3) + margin * F.one_hot(labels, 10) + lean + rest
            window.observe(logits, randn(8, 10, seed=seed + 99) + lean)
        return window.estimates()["skew"]

    even, harsh, two = [(10, 4, 0, 0)] * 25, [(10, 2, 2, 0.8)] * 4, [(2, 4, 2, 0)] * 4
    assert skew(*even, *harsh) < 0.1 and skew(*harsh) > 0.3  # so it is the history that helps
    assert skew(*even, *two) > 0.9  # a real change of classes is still seen at once


@both
@pytest.mark.parametrize("classes", [3, 7, 30])
def test_the_prior_does_not_lock_onto_a_bias_that_the_probes_miss(module, classes):
    """As on a self-supervised backbone, which gives all its probes much the same logits."""
    labels, (shown, missed) = (
        torch.randint(classes, (640,), generator=rng()),
        torch.eye(classes)[:2],
    )
    logits = 0.5 * randn(640, classes) + 1.5 * F.one_hot(labels, classes) + 2 * shown + 1.5 * missed
    probes, window = 0.25 * randn(128, classes, seed=1) + 2 * shown, module.Window(module.Config())
    corrected = replayed(window, logits, probes)
    assert accuracy(corrected, labels) > accuracy(logits, labels) + 0.2


def unprobed(module, labels, batch):
    """Accuracy on generated logits with a bias that the probes miss much of."""
    shown, missed = randn(10, seed=1), 1.5 * randn(10, seed=2)
    logits = randn(len(labels), 10) + 2.5 * F.one_hot(labels, 10) + shown + missed
    probes, window = randn(len(labels) // 5, 10, seed=3) + shown, module.Window(module.Config())
    return accuracy(replayed(window, logits, probes, batch), labels)


@both
@pytest.mark.parametrize("batch", [5, 40])
def test_drifting_classes_cancel_in_a_spell_and_show_the_bias(module, batch, monkeypatch):
    drifting = torch.randint(10, (30,), generator=rng()).repeat_interleave(40)
    fixed = torch.randint(3, (1200,), generator=rng())
    after = [unprobed(module, labels, batch) for labels in (drifting, fixed)]
    monkeypatch.setattr(module, "DRIFT_WEIGHT", 0)
    before = [unprobed(module, labels, batch) for labels in (drifting, fixed)]
    assert after[0] > before[0] + 0.05
    assert after[1] == pytest.approx(before[1], abs=0.005)


@both
def test_among_many_classes_in_runs_those_that_have_passed_lose_their_prior(module):
    def kept(runs):
        """Of the lead that the window's mix gives class 0 over an absent one, at the last image."""
        labels = torch.tensor(runs).repeat_interleave(16)
        logits = randn(128, 10) + 8 * F.one_hot(labels, 10)
        window = module.Window(module.Config())
        window.observe(logits, randn(25, 10, seed=1))
        found = module.estimate(window.memory, 0.7, 128)
        return (found.prior[-1, 0] - found.prior[-1, 9]) / (found.mix[0] - found.mix[9])

    assert abs(kept([1, 2, 3, 0, 4, 5, 6, 7])) < 0.2
    assert kept([0, 0, 0, 0, 1, 1, 1, 1]) > 0.5


@both
def test_the_lens_rests_while_classes_drift_and_the_weights_go_on(module):
    def taught(labels):
        window, x, paces = module.Window(module.Config(pull=0)), images(40), []
        replayed(window, randn(400, 10) + 3 * F.one_hot(labels, 10) + lean, probes)

        def learn(filtered, pace):
            filtered.square().sum().backward()
            paces.append(pace)
            return True

        lens = window.add_lens(x.device)
        window.teach(learn, x, model=None)
        return bool(lens.weight.any()), sum(paces) > 0

    lean, runs = 2 * randn(10, seed=2), torch.arange(10).repeat_interleave(40)
    probes = randn(80, 10, seed=1) + lean
    assert taught(runs) == (False, True)
    assert taught(runs[torch.randperm(400, generator=rng())]) == (True, True)


@both
def test_a_video_of_one_class_is_not_taken_for_drifting_classes(module):
    frames = randn(100, 10).repeat_interleave(12, 0) + 3 * torch.eye(10)[0]
    window, probes = module.Window(module.Config()), randn(240, 10, seed=1)
    corrected = replayed(window, frames, probes)
    assert module.ramp(window.memory["runs"], *module.DRIFT_RAMP) < 0.3
    assert accuracy(corrected, 0) > accuracy(frames, 0)


@both
@given(seeds, st.integers(12, 40))
def test_a_videos_shots_are_told_from_runs_of_a_class(module, seed, length):
    shots = torch.arange(128) // length
    classes, errors = F.one_hot(shots % 10, 10), randn(128, 10, seed=seed)
    flicker, probes = 0.2 * randn(128, 10, seed=seed + 1), randn(25, 10, seed=seed + 2)
    assert module.freshness(2 * classes + errors[shots] + flicker, probes) < 0.4
    assert module.freshness(2 * classes + errors, probes) > 0.8
    assert module.freshness(10 * classes + errors, probes) > 0.5
    assert module.freshness(errors[:3], probes[:1]) == 1


@both
@pytest.mark.parametrize(("classes", "length"), [(10, 12), (2, 36)])
def test_the_correction_costs_an_unshifted_video_under_a_point(module, classes, length):
    def gain(seed):
        labels = torch.randint(classes, (1440 // length,), generator=rng(seed))
        shots = randn(len(labels), 10, seed=seed + 10) + 2.5 * F.one_hot(labels, 10)
        frames, labels = (t.repeat_interleave(length, 0) for t in (shots, labels))
        frames = frames + 0.3 * randn(1440, 10, seed=seed + 20)
        corrected = replayed(module.Window(module.Config()), frames, randn(288, 10, seed=seed + 30))
        return accuracy(corrected, labels) - accuracy(frames, labels)

    assert sum(map(gain, range(6))) / 6 > -0.01


@both
@given(seeds, st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_a_spells_mean_is_its_images_mean_however_they_are_batched(module, seed, batches):
    logits, window = randn(sum(batches), 4, seed=seed), module.Window(module.Config())
    for batch in logits.split(batches):
        window.observe(batch, batch[:0])
    assert_close(window.memory["lasting"], logits.mean(0) - logits.mean())


def second_look(module, before, after, margin, bias, batch=40, **fields):
    """Generated logits of the classes `before`, clean, and then of those `after` under a shift
    whose bias the probes half miss. Returns the latter, corrected, and their labels."""
    window = module.Window(module.Config(**fields))
    for seed, (classes, height, size) in enumerate([(before, 5, 0), (after, margin, bias)]):
        labels = torch.tensor(classes)[torch.randint(len(classes), (480,), generator=rng(seed))]
        shown, missed = size * randn(2, 10, seed=seed + 10)
        logits = randn(480, 10, seed=seed + 20) + height * F.one_hot(labels, 10) + shown + missed
        window.age = 0
        corrected = replayed(window, logits, randn(96, 10, seed=seed + 30) + shown, batch)
    return corrected[160:], labels[160:]  # once the first look has left the window


@both
@pytest.mark.parametrize("batch", [5, 40])
@pytest.mark.parametrize("classes", [[0, 1], [5, 6, 7, 8]])
def test_the_classes_of_a_mild_look_are_recalled_under_a_harsh_one(module, classes, batch):
    stream = functools.partial(second_look, module, classes, classes, 2, 0.5, batch)
    assert accuracy(*stream()) > accuracy(*stream(recall=False)) + 0.06


@both
@pytest.mark.parametrize(
    ("before", "after", "margin", "bias"),
    [([0, 1], [4, 9], 2, 0.7), ([0, 1], [0, 1, 9], 6, 0), ([0, 1, 9], [0, 1], 6, 0)],
    ids=["other classes", "clean, one more", "clean, one fewer"],
)
def test_nothing_is_recalled_for_other_classes_or_clean_images(module, before, after, margin, bias):
    stream = functools.partial(second_look, module, before, after, margin, bias)
    assert_close(stream(), stream(recall=False), atol=0, rtol=0)


@both
@pytest.mark.parametrize("classes", [[0, 1], [0, 1, 2, 3], [5, 6, 7, 8]])
def test_recall_costs_little_when_a_new_class_joins(module, classes):
    stream = functools.partial(second_look, module, classes, [*classes, 9], 3, 0)
    assert accuracy(*stream()) > accuracy(*stream(recall=False)) - 0.03  # unbounded: 0.07


@both
@given(seeds, st.integers(2, 30))
def test_kinship_falls_with_the_distance_of_the_shares_roots(module, seed, classes):
    p, q = (2 * randn(2, classes, seed=seed)).double().softmax(1)
    gaps = [[math.sqrt(a) - sum(map(math.sqrt, mix)) / classes for a in mix] for mix in (p, q)]
    expected = 1 - math.dist(*gaps) ** 2 / sum(math.hypot(*gap) ** 2 for gap in gaps)
    assert module.kinship(p, q).item() == pytest.approx(expected, abs=1e-3)
    assert module.kinship(p, torch.ones_like(p) / classes).abs() < 1e-3


@both
@given(seeds, st.integers(8, 40), st.integers(2, 60), st.integers(2, 6))
def test_prototypes_are_a_ridge_regression_on_the_votes(module, seed, count, width, classes):
    features = randn(count, width, seed=seed) + 3
    logits = features @ randn(width, classes, seed=seed + 1) / width**0.5
    votes, last = logits.softmax(1), logits[-6:].numpy()
    z, v = (features - features.mean(0)).double().numpy(), votes.double().numpy()
    variances = np.linalg.eigvalsh(z.T @ z)
    ridge = module.RIDGE * np.average(variances, weights=variances)
    solve = functools.partial(np.linalg.solve, z.T @ z + ridge * np.eye(width))
    others = [np.arange(count) != i for i in range(count)]
    left_out = np.stack([row @ solve(z[i].T @ v[i]) for row, i in zip(z, others, strict=True)])[-6:]
    scores = (z @ solve(z.T @ v))[-6:] * last.std(0) / left_out.std(0)
    match = np.diag(np.corrcoef(left_out.T, last.T), classes).clip(0)

    weight, bias, trust = module.fit_prototypes(features, votes, logits[-6:])
    expected = scores - scores.mean(0) + last.mean(0)
    assert (features[-6:] @ weight + bias).numpy() == pytest.approx(expected, abs=2e-3, rel=2e-3)
    assert trust.numpy() == pytest.approx(match**2 / (1 + module.MEMBERS / v.sum(0)), abs=2e-3)


def displaced(module, classes=5, batch=40, edit=lambda features: features, noise=0.7, **fields):
    """Generated features whose classes a shift has moved mostly to where the head does not look."""
    labels = torch.randint(classes, (960,), generator=rng())
    places = F.one_hot(labels, classes).float()
    features = randn(960, 2 * classes) + torch.cat([1.5 * places, 3 * places], 1)
    logits, window = features[:, :classes], module.Window(module.Config(**fields))
    probes = noise * randn(960, classes, seed=1)
    rows = zip(*(t.split(batch) for t in (logits, probes, edit(features))), strict=True)
    return torch.cat([window.observe(*row)[0] for row in rows]), labels


@both
@pytest.mark.parametrize("classes, batch", [(2, 40), (5, 40), (5, 3), (10, 300)])
def test_prototypes_find_classes_that_a_shift_has_moved(module, classes, batch):
    plain = accuracy(*displaced(module, classes, batch, prototypes=0))
    assert accuracy(*displaced(module, classes, batch)) > plain + 0.03


@both
def test_a_model_whose_probes_vary_almost_as_its_images_do_gets_no_prototypes(module):
    found, plain = (displaced(module, 10, noise=1, prototypes=share)[0] for share in (0.8, 0))
    assert torch.equal(found[480:], plain[480:])


@both
@pytest.mark.parametrize("edit", [lambda z: randn(960, 300, seed=2), torch.ones_like])
def test_features_that_say_nothing_are_not_trusted(module, edit):
    found, labels = displaced(module, edit=edit)
    assert accuracy(found, labels) > accuracy(*displaced(module, prototypes=0)) - 0.005


@both
@given(seeds, st.sampled_from([0.01, 50]))
def test_prototypes_ignore_the_features_size_origin_and_axes(module, seed, factor):
    turn, origin = torch.linalg.qr(randn(10, 10, seed=seed)).Q, 5 * randn(10, seed=seed + 1)
    moved = displaced(module, batch=160, edit=lambda z: factor * (z @ turn + origin))
    assert_close(moved, displaced(module, batch=160), atol=5e-3, rtol=0)


@both
def test_prototypes_change_predictions_but_no_weight_and_go_with_the_look(module):
    x, clean = fogged(shapes(160, 0)[0], 0.6), shapes(32, 1)[0]
    ours, plain = (METHODS[module](trained_vit(), prototypes=share) for share in (0.8, 0))
    for batch in x.split(32):
        found, expected = ours(batch), plain(batch)
    assert not torch.allclose(found, expected, atol=0.05)
    assert not torch.allclose(ours.predict(x), plain.predict(x), atol=0.05)
    assert_close(ours.weights, plain.weights, atol=0, rtol=0)
    assert_close(ours(clean), plain(clean), atol=0, rtol=0)


@pytest.mark.parametrize("method", [MoASEPP, DAlign, moase_pp.Correction])
@pytest.mark.parametrize("batch", [1, 32])
def test_a_new_look_starts_a_new_spell(method, batch):
    tta, x = method(trained_vit()), torch.cat([shapes(64, 0)[0], fogged(shapes(32, 1)[0], 0.6)])
    ages = [(tta(part), tta.stabiliser.age)[1] for part in x.split(batch)]
    assert max(ages) >= 64 and ages[-1] <= 32
    memory = tta.state_dict()["memory"]
    assert 0 < memory["earlier"].sum() < memory["tally"].sum()


@both
@given(seeds, st.integers(1, 20), st.integers(32, 128))
def test_novelty_is_the_mahalanobis_distance(module, seed, count, window):
    looks, earlier = randn(count, 4, seed=seed), randn(window, 4) @ randn(4, 4, seed=seed + 1)
    gap = (looks.mean(0) - earlier.mean(0)).numpy()
    inverse = np.linalg.inv(np.cov(earlier.T, bias=True) + module.JITTER * np.eye(4))
    assert module.novelty(looks, earlier) == pytest.approx((gap @ inverse @ gap) ** 0.5, rel=1e-2)


@both
def test_noise_blur_fog_and_light_look_new_and_fresh_images_do_not(module):
    earlier, x = module.looks_of(shapes(128, 0)[0]), shapes(16, 1)[0]
    changed = x + 0.1 * images(16), gaussian_blur(x, 3), fogged(x, 0.3), x + 0.2
    found = [module.novelty(module.looks_of(y), earlier) for y in (x, *changed)]
    assert [distance > module.NEW_LOOK for distance in found] == [False, *[True] * 4]


@both
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize(
    "gain, density, sure, kept",
    [
        (1.0, 0.0, True, True),  # no new look
        (1.0, 0.5, True, False),
        (1.05, 0.5, True, False),
        (1.5, 0.5, True, True),
        (1.05, 0.5, False, True),  # the source is at a loss, so a little help is enough
        (0.95, 0.5, False, False),
    ],
)
def test_weights_are_forgotten_on_a_new_look_unless_they_help(
    module, batch, gain, density, sure, kept
):
    window, weight = module.Window(module.Config()), torch.tensor([gain, 0.5])

    def model(x):
        bars = x[:, :, :15].mean((1, 3)).unflatten(1, (5, 3)).mean(2)  # which scrambling breaks up
        return weight[0] * (30 if sure else 1) * bars + (1 + weight[1]) * torch.linspace(0, 1, 5)

    for x in torch.cat([shapes(64, 0)[0], fogged(shapes(32, 1)[0], density)]).split(batch):
        window.forget(window.notice(x), model, [weight], [torch.tensor([1.0, 0.0])])
        window.gather(x, window.observe(model(x), model(x[:0]))[0])
    assert torch.equal(weight, torch.tensor([gain, 0.5] if kept else [1.0, 0.0]))


@both
def test_weights_that_went_wrong_in_fog_do_not_harm_the_clean_images_after_it(module):
    model, (x, labels), scores = trained_vit(), shapes(128, seed=1000), []
    for pull in (0.02, 0):
        tta = METHODS[module](model, precision="fp32", pull=pull)
        tta(fogged(shapes(128, seed=1001)[0], 0.6))
        for seed, weight in enumerate(getattr(tta, "averages", tta.weights)):
            weight.detach().add_(randn(*weight.shape, seed=seed))
        scores.append(accuracy(tta(x), labels) - accuracy(model(x), labels))
    assert scores[0] > -0.05 and scores[1] < -0.2


@both
@pytest.mark.parametrize("mix, in_fog", [("even", 0.05), ("sorted", 0.0)])
def test_the_defaults_beat_the_source_in_fog_and_spare_clean_images(module, mix, in_fog):
    model, (x, labels) = trained_vit(), shapes(960, seed=1000)
    if mix == "sorted":
        x, labels = x[labels.argsort()], labels.sort()[0]
    for density, gain in ((0.0, -0.01), (0.6, in_fog)):
        tta, stream = METHODS[module](model), fogged(x, density)
        adapted = torch.cat([tta(batch) for batch in stream.split(32)])
        assert accuracy(adapted, labels) > accuracy(model(stream), labels) + gain


@both
def test_the_weights_learn_what_the_correction_finds(module):
    """With no lens, this fog takes `sight` so low that any pull would undo the learning."""
    model, (x, labels) = trained_vit(), shapes(960, seed=1000)
    tta, x = METHODS[module](model, precision="fp32", lens_lr=0, pull=0), fogged(x, 0.6)
    for batch in x.split(32):
        tta(batch)
    adapted = tta.teacher if module is moase_pp else tta.network.model
    assert accuracy(adapted(x), labels) > accuracy(model(x), labels) + 0.05


def random_lens(module, seed, size=0.3):
    lens = module.Lens(torch.device("cpu"))
    lens.load_state_dict({"weight": size * randn(3, 6, seed=seed), "usual": randn(6) - 3})
    return lens


@both
@given(seeds, st.integers(1, 4), st.integers(1, 70), st.integers(1, 70))
def test_the_lens_equals_numpys_filter(module, seed, channels, height, width):
    lens, x = random_lens(module, seed), randn(2, channels, height, width, seed=seed)
    (light, colour, own), usual = lens.weight.detach().numpy(), lens.usual.numpy()
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))

    def curve(values):  # through the values at 1/2, 1/4 ... 1/64 cycles a pixel
        octave = -np.log2(np.maximum(frequency, 1e-9))
        return np.interp(octave, range(1, 7), values) * (frequency > 0)

    for image, ours in zip(x.numpy(), lens(x), strict=True):
        grey, tint = np.fft.rfft2(image.mean(0)), np.fft.rfft2(image - image.mean(0))
        power = np.abs(grey / (height * width)) ** 2
        levels = np.log([(curve(band) * power).sum() + 1e-6 for band in np.eye(6)]) / 2
        gains = [np.exp(curve((g + own * (usual - levels)).clip(-3, 3))) for g in (light, colour)]
        expected = np.fft.irfft2(gains[0] * grey + gains[1] * tint, (height, width))
        assert_close(ours, torch.tensor(expected).float(), atol=1e-3, rtol=1e-3)


@both
def test_a_new_lens_changes_nothing_and_one_of_any_weights_has_a_bounded_gain(module):
    x = torch.cat([images(3), torch.zeros(1, 3, 16, 16)])
    assert torch.equal(module.Lens(x.device)(x), x)
    filtered = random_lens(module, 0, size=1e3)(x)
    assert (filtered.flatten(1).norm(dim=1) <= 20.1 * x.flatten(1).norm(dim=1)).all()


@both
def test_the_lens_sees_through_fog(module):
    model, (x, labels) = trained_vit(), shapes(960, seed=1000)
    x = fogged(x, 0.6)
    runs = [METHODS[module](model, precision="fp32", **off) for off in ({}, {"lens_lr": 0})]
    default, without = (accuracy(torch.cat([*map(tta, x.split(32))]), labels) for tta in runs)
    assert default > without + 0.05 and runs[1].stabiliser.lens is None


@both
@pytest.mark.parametrize(
    "gain, change, left", [(1, 1.5, 0), (1, 0.4, 0.6), (1, -1, 1), (-1, -0.4, -0.6), (-1, 1, -1)]
)
def test_a_new_look_keeps_only_the_gain_that_it_needs(module, gain, change, left):
    window, x = module.Window(module.Config()), images(64, size=(64, 64))
    window.notice(x)
    window.add_lens(x.device).follow(x, 1)
    window.lens.weight.detach()[:2] = gain
    assert len(window.notice(math.exp(change) * x))
    assert_close(window.lens.weight[:2], torch.full((2, 6), float(left)), atol=0.01, rtol=0)


@both
def test_a_lens_that_harms_a_new_look_is_dropped_before_its_first_batch(module):
    model, (x, labels) = trained_vit(), shapes(128, seed=1000)
    tta = METHODS[module](model, precision="fp32")
    tta(fogged(shapes(128, seed=1001)[0], 0.6))
    tta.stabiliser.lens.weight.detach()[0] = -3  # wipes out the bars
    assert accuracy(tta.predict(x), labels) < 0.5
    assert accuracy(tta(x), labels) > accuracy(model(x), labels) - 0.05


@both
@given(seeds, st.integers(1, 9), st.integers(1, 9))
def test_the_lead_ignores_a_bias_and_each_images_level(module, seed, count, classes):
    logits = randn(count, classes, seed=seed)
    rows = logits.numpy()
    interaction = rows - rows.mean(0) - rows.mean(1)[:, None] + rows.mean()
    moved = logits + randn(classes, seed=1) + randn(count, 1, seed=2)
    assert module.lead(moved).item() == pytest.approx(interaction.max(1).mean(), abs=1e-5)


@both
@pytest.mark.parametrize(
    "gain, pull, kept",
    [(0.2, 0.02, 0.98), (-0.05, 0.02, 0.98 * math.exp(-0.6)), (-0.05, 0, 1)],
)
def test_the_lens_shrinks_unless_it_raises_the_lead(module, gain, pull, kept):
    def model(x):  # linear and blind to the mean, so its lead grows by the lens's gain
        return x[:, 0, 0, 1:6] - x[:, 0, 0, :5]

    window, x = module.Window(module.Config(pull=pull)), images(32)
    window.add_lens(x.device).weight.detach()[:2] = gain
    window.observe(model(window.filtered(x)), model(x[:0]))
    window.check_lens(x, model)
    assert_close(window.lens.weight[:2], torch.full((2, 6), gain * kept), atol=1e-4, rtol=0)


@both
@pytest.mark.parametrize("batch, window", [(1, 128), (7, 128), (3, 8), (40, 8)])
def test_the_lens_is_judged_on_the_same_images_with_and_without_it(module, batch, window):
    tta = METHODS[module](vit(), precision="fp32", window=window, skew_limit=0, lens_lr=1e-12)
    for x in images(84).split(batch):
        tta(x)
    assert abs(tta.stabiliser.memory["worth"]) < 1e-4


@both
def test_a_lens_that_does_harm_fades_with_no_new_look(module):
    model, (x, labels) = trained_vit(), shapes(320, seed=1000)
    tta, x = METHODS[module](model, precision="fp32", lens_lr=1e-12), fogged(x, 0.6)
    tta(x[:128])
    before = accuracy(tta.predict(x), labels)
    tta.stabiliser.lens.weight.detach()[0] = -3  # wipes out the bars
    assert accuracy(tta.predict(x), labels) < before - 0.2
    for batch in x[128:].split(32):
        tta(batch)
    assert tta.stabiliser.lens.weight.abs().max() < 0.1


@both
@pytest.mark.parametrize("edit", [torch.Tensor.detach, lambda x: x.mul_(1), lambda x: x.byte() / 1])
def test_a_model_may_detach_overwrite_or_round_its_input(module, edit):
    model = vit()
    model.register_forward_pre_hook(lambda _, args: edit(*args))
    tta = METHODS[module](model, skew_limit=0, pull=0)
    tta(images(32).abs())
    before = [weight.clone() for weight in tta.weights]
    assert tta(images(32, seed=1).abs()).isfinite().all()
    assert not all(map(torch.equal, before, tta.weights))


def test_what_trains_no_weight_has_no_lens():
    model, x = trained_vit(), fogged(shapes(64, seed=1000)[0], 0.6)
    frozen = moase_pp.Correction(model), MoASEPP(model, lr=0), CorA(model), DAlign(model, norm_lr=0)
    for tta in frozen:
        tta(x)
        assert "lens" not in tta.state_dict()


def test_solving_for_w_brings_the_correlations_closer():
    source = randn(500, 4) @ randn(4, 4, seed=1)
    target = source @ (torch.eye(4) + 0.5 * randn(4, 4, seed=2))
    w = d_align.solve_alignment(d_align.moments(target)[1], d_align.moments(source)[1])
    before, after = ((z.T.corrcoef() - source.T.corrcoef()).norm() for z in (target, target @ w))
    assert after < 0.9 * before


def test_alignment_ignores_where_a_heads_features_are_centred():
    """A linear probe's bias offsets the mean of its features, and can be large."""
    labels = torch.randperm(400, generator=rng(0)) % 10
    features = randn(400, 10) + 4 * F.one_hot(labels, 10) + 1.5 * randn(10, seed=1)
    predictions = []
    for centre in (torch.zeros(10), 5 * randn(10, seed=2)):
        head = torch.nn.Linear(10, 10)
        head.load_state_dict({"weight": torch.eye(10), "bias": -centre})
        tta = CorA(torch.nn.Sequential(torch.nn.Flatten(), head), fr=False, precision="fp32")
        predictions.append(torch.cat([*map(tta, (features + centre)[..., None, None].split(40))]))
    assert_close(*predictions, atol=1e-3, rtol=0)
    before, after = ((z.argmax(1) == labels).float().mean() for z in (features, predictions[1]))
    assert after > before + 0.03


@both
def test_cpu_kernels_equal_torchs_own(module, monkeypatch):
    monkeypatch.setattr(module.CpuKernels, "AVX512", True)
    inputs = [randn(*shape).requires_grad_() for shape in ((16, 300, 32), (8, 32), (8,))]
    with module.CpuKernels():
        ours = F.linear(*inputs)
    results = [
        (y, torch.autograd.grad(y.square().mean(), inputs)) for y in (ours, F.linear(*inputs))
    ]
    assert_close(*results, atol=1e-4, rtol=1e-4)
    qkv, mask = randn(3, 2, 2, 9, 8).bfloat16().unbind(), randn(9, 9) > -1
    for options in ({}, {"scale": 0.1}, {"attn_mask": mask}, {"is_causal": True}):
        with module.CpuKernels():
            ours = F.scaled_dot_product_attention(*qkv, **options)
        assert_close(ours, F.scaled_dot_product_attention(*qkv, **options), atol=0.03, rtol=0)


@both
def test_the_pull_returns_the_weights_towards_the_source(module):
    fields = {"lr" if module is moase_pp else "norm_lr": 1e-12, "skew_limit": 0}
    tta = METHODS[module](vit(), pull=0.25, **fields)
    tta(images(32))
    weight = tta.weights[0].detach()
    before = weight.add_(1).clone()
    tta(images(32))
    assert_close(weight, before - 0.25)


# The files


@both
def test_the_paper_recipe_works_without_what_is_not_in_the_paper(module, monkeypatch):
    paper, _ = Path(module.__file__).read_text().split("\n# Not in the paper")
    monkeypatch.setitem(sys.modules, "cut", cut := types.ModuleType("cut"))
    exec(paper, vars(cut))
    name, runs = METHODS[module].__name__, []
    for file in (cut, module):
        tta = getattr(file, name)(vit(), file.Config.paper("imagenet"), precision="fp32")
        runs.append([*(tta(images(12, seed)) for seed in range(3)), tta.predict(images(2))])
    assert_close(*runs, atol=0, rtol=0)
    assert not hasattr(cut, "Stabiliser")


@both
def test_the_file_works_copied_alone(module, tmp_path):
    name, text = METHODS[module].__name__, Path(module.__file__).read_text()
    (tmp_path / "copied.py").write_text(text)
    script = f"""
import timm, torch
from copied import {name}
tta = {name}(timm.create_model("test_vit", img_size=32, num_classes=7))
print(tta(torch.rand(20, 3, 32, 32)).shape)"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "torch.Size([20, 7])", done.stderr
    tree = ast.parse(text, feature_version=(3, 12))
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
    imported = {getattr(n, "module", n.names[0].name).split(".")[0] for n in imports}
    assert imported <= {"torch", *sys.stdlib_module_names}

"""The two methods against their equations, each computed again the slow and literal way."""

import copy
import math
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torchvision.transforms.functional import gaussian_blur

import d_align
import moase_pp
from d_align import CorA, DAlign
from moase_pp import MoASEPP
from tests.helpers import images, same, vit

seeds = st.integers(0, 10_000)


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def randn(*shape, seed=0):
    return torch.randn(shape, generator=rng(seed))


def entropy(row):
    return -sum(p * math.log(p) for p in row.double().softmax(0).tolist())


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
    "settings",
    [{}, {"score": "mean"}, {"sdd": "channel"}, {"sdd": "off"}, {"dar": False}, {"asg": False},
     {"rank": (1, 2, 9, 3)}, {"experts": 8}, {"top_experts": 0}, {"top_experts": 3}],
)  # fmt: skip
@given(seed=seeds, tokens=st.integers(2, 23))
def test_adapter_is_eq_2_to_9(settings, seed, tokens):
    adapter = moase_pp.MoASE(7, moase_pp.Config(**{"rank": 3} | settings)).requires_grad_(False)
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


def test_paper_step_is_eq_18_then_eq_10():
    config = moase_pp.Config.paper("cifar10")
    tta, x = MoASEPP(vit(), config, precision="fp32", tie_break=0.05, restore=0, ema=0.7), images(4)
    student, teacher, generator = *copy.deepcopy((tta.student, tta.teacher)), rng(hash((1, 0)))
    expected = teacher(x)
    loss = -(expected.softmax(1) * student(x).log_softmax(1)).sum(1).mean()
    for strength in tta.policy(student(x), 2, generator)[0]:
        view = moase_pp.augment(x, strength, tta.scale, generator)[0]
        p, q = student(view).softmax(1), teacher(view).softmax(1)
        loss += 0.5 / 2 * (p * (p / q).log()).sum(1).mean()
    loss.backward()
    assert_close(tta(x), expected)
    for ours, literal in zip(tta.student.parameters(), student.parameters(), strict=True):
        assert_close(ours.grad, literal.grad, atol=1e-6, rtol=1e-3)
        steep = literal.grad.abs() > 1e-5  # Adam's first step is lr against the gradient's sign
        assert_close((literal - ours)[steep], 1e-4 * literal.grad.sign()[steep], atol=2e-6, rtol=0)
    for new, old, learner in zip(
        *(m.parameters() for m in (tta.teacher, teacher, tta.student)), strict=True
    ):
        assert_close(new, 0.7 * old + 0.3 * learner)


@pytest.mark.parametrize(
    "config", [moase_pp.Config(skew_limit=0), moase_pp.Config.paper("cifar100")]
)
def test_gradients_reach_experts_dar_asg_and_policy(config):
    tta = MoASEPP(vit(), config, precision="fp32")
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
def test_saliency_masking_and_head_follow_section_3_2(kind):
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
    bias = seen.views[0] - seen.features @ seen.head.T
    assert_close(bias, bias[:1].expand_as(bias))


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
    tta.build(3, 16, 16, classes=1, d=4)
    tta.bank = d_align.Bank(source[None], torch.zeros(1, 500))
    tta.fit(rows, pace=1)
    assert (target.T.cov() - source.T.cov()).abs().max() > 1
    assert_close((target @ tta.w).T.cov(), source.T.cov(), atol=0.03, rtol=0)


def test_paper_prediction_is_the_fusion_of_the_updated_models_features():
    config = d_align.Config.paper("imagenet")
    tta = DAlign(vit(), config, precision="fp32", bank_ready=0.2, align_lr=0.01, align_prompt=False)
    for seed in range(4):
        logits = tta(x := images(12, seed))
    model = tta.network.model
    z = model.forward_head(model.forward_features(x), pre_logits=True)
    aligned = (z - z.mean(0)) @ tta.w + tta.bank.features[tta.bank.scores.isfinite()].mean(0)
    assert_close(logits, model.head(0.3 * z + 0.7 * aligned))
    assert not torch.equal(tta.w, torch.eye(16))


def test_nothing_is_aligned_until_the_bank_is_ready():
    model, x = vit(), images(12)
    tta = CorA(model, d_align.Config.paper("cifar10"), precision="fp32")
    assert_close(tta(x), model(x))
    assert torch.equal(tta.w, torch.eye(16))


def test_both_prompts_and_only_the_early_norms_learn():
    model = vit(depth=4)
    tta = DAlign(
        model, d_align.Config.paper("imagenet"), precision="fp32", bank_ready=0.2, bank_size=2
    )
    for seed in range(3):
        tta(images(12, seed))
    after = tta.network.model.state_dict()
    changed = {name for name, p in model.state_dict().items() if not torch.equal(p, after[name])}
    assert changed == {
        f"blocks.{b}.norm{n}.{p}" for b in "012" for n in "12" for p in ("weight", "bias")
    }
    assert tta.image_prompt[0].abs().max() > 0 and tta.align_prompt[0].abs().max() > 0
    x, (a, b) = images(1), tta.image_prompt
    assert_close(d_align.prompt(x, a, b)[0], torch.stack([x[0, c] + a[c] @ b[c] for c in range(3)]))


# Both


@pytest.mark.parametrize("module", [moase_pp, d_align])
@given(seeds, st.integers(3, 12), st.integers(2, 130))
def test_evidence_equals_a_loop_over_pairs(module, seed, classes, count):
    labels = torch.randint(classes, (count,), generator=rng(seed))
    logits = randn(count, classes, seed=seed) + 4 * F.one_hot(labels, classes) + randn(classes)
    raw, age = (logits - logits.mean(1, keepdim=True)).double().numpy(), np.arange(1, count + 1)
    mean = np.average(raw, 0, age)
    variance = np.average((raw - mean) ** 2, 0, age)
    z, (i, j) = (raw - mean) / variance**0.5, np.triu_indices(count, 1)

    def excess(logits):
        p = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        return max(np.average((p[i] * p[j]).sum(1), 0, age[i] * age[j]) - 1 / classes, 0)

    related = np.average((z[i] * z[j]).mean(1) ** 2, 0, age[i] * age[j]) - 1 / (classes - 1)
    structure = np.clip(np.average(z**3, 0, age).mean() * max(related, 0.04), 1e-4, 0.15)
    crowding = (0.15 * excess(raw) + 4 * excess(raw - mean)) * (classes / 10) ** 0.5
    runs = sum(age[k] * (z[k] * z[k - 1]).mean() for k in range(1, count)) / age.sum()
    skew = max((crowding / structure) ** 0.5, 3 * runs)
    shifted = np.linalg.norm(mean) / variance.sum() ** 0.5 / 0.3
    expected = np.array([0.5, min(shifted, 1)]) * min(count / 64, 1)
    assert np.allclose(module.evidence(logits, skew + 0.06), expected, atol=0.02)


@pytest.mark.parametrize("module", [moase_pp, d_align])
@pytest.mark.parametrize("classes, margin", [(3, 4), (10, 2), (10, 6), (100, 4), (1000, 8)])
def test_trust_needs_an_even_mix(module, classes, margin):
    """Weak heads too: the class that fills a stream barely varies more than the others."""

    def even(labels, shift=0.5):
        signal = margin * F.one_hot(labels, classes)
        logits = randn(128, classes) + signal + shift * randn(classes, seed=1)
        return module.evidence(logits, 0.7)[0]

    mixed = torch.randperm(max(classes, 128), generator=rng(0))[:128] % classes
    assert even(mixed) == 1
    assert even(mixed * 0) == even(mixed * 0, shift=0) == even(mixed % 2) == 0


@pytest.mark.parametrize("module", [moase_pp, d_align])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_small_head_is_not_trusted_on_mostly_one_class(module, classes):
    labels = torch.arange(128) % 10
    logits = randn(128, classes) + 4 * F.one_hot(labels * (labels < classes), classes)
    assert module.evidence(logits, 0.7)[0] == 0


@pytest.mark.parametrize("module", [moase_pp, d_align])
def test_trust_needs_a_shift_and_no_runs(module):
    labels = torch.randperm(128, generator=rng(0)) % 10
    logits = randn(128, 10) + 6 * F.one_hot(labels, 10)
    assert module.evidence(logits + 1.5 * randn(10, seed=1), 0.7).prod() == 1
    assert module.evidence(logits, 0.7)[1] < 0.5
    runs = (torch.arange(128) // 4) % 10  # even over the window, but ordered
    assert module.evidence(randn(128, 10) + 6 * F.one_hot(runs, 10), 0.7)[0] == 0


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


def test_balance_removes_a_class_bias():
    labels = torch.randperm(128, generator=rng(0)) % 10
    shifted = (plain := randn(128, 10) + 3 * F.one_hot(labels, 10)) + 1.5 * randn(10, seed=1)
    versions = plain, shifted, moase_pp.balance(shifted, shifted, 0.7)[0]
    before, biased, after = ((z.argmax(1) == labels).float().mean() for z in versions)
    assert biased < before - 0.1 and after > before - 0.03
    dense = moase_pp.balance(torch.zeros(1, 2, 1, 1), torch.tensor([[0.8, 0.2]]), 0.7)[0]
    assert_close(dense.flatten().exp(), torch.tensor([0.81, 0.21]) ** -0.4)


@pytest.mark.parametrize("module", [moase_pp, d_align])
def test_cpu_kernels_equal_torchs_own(module):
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


@pytest.mark.parametrize("method", [MoASEPP, DAlign])
def test_the_pull_returns_an_idle_model_to_its_source(method):
    tta = method(vit(), pull=0.5, skew_limit=1e-9)  # always skewed: no learning, a faster pull
    tta(images(32))
    before = [p.detach().add_(1).clone() for p in tta.weights]
    tta(images(32))
    assert same([p.detach() for p in tta.weights], [p - 0.5**0.4 for p in before], atol=1e-6)


@pytest.mark.parametrize("module, name", [(moase_pp, "MoASEPP"), (d_align, "DAlign")])
def test_the_file_works_copied_alone(module, name, tmp_path):
    shutil.copy(module.__file__, tmp_path)
    script = f"""
import timm, torch
from {module.__name__} import {name}
tta = {name}(timm.create_model("test_vit", img_size=32, num_classes=7))
print(tta(torch.rand(2, 3, 32, 32)).shape)"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "torch.Size([2, 7])", done.stderr
    lines = Path(module.__file__).read_text().splitlines()
    imported = {
        line.split()[1].split(".")[0] for line in lines if line.startswith(("import ", "from "))
    }
    assert imported <= {"torch", *sys.stdlib_module_names}

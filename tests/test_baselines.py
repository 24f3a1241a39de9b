"""Each baseline's first steps against a plain rendering of its published rule."""

import copy

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import d_align
from ctta_eval.baselines import cotta, rem, roid, tent, vida
from tests.helpers import images, vit


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def cross(a, b):
    return -(b.softmax(1) * a.log_softmax(1)).sum(1)


def first_generator():
    return torch.Generator().manual_seed(hash((1, 0)))


def test_tent_is_adam_on_the_entropy_over_norm_layers():
    model = vit()
    tta = tent.Tent(model, precision="fp32")
    optimizer = torch.optim.Adam([p for n, p in model.named_parameters() if "norm" in n], 1e-3)
    for seed in range(3):
        logits = model(x := images(6, seed))
        assert_close(tta(x), logits)
        optimizer.zero_grad()
        entropy(logits).mean().backward()
        optimizer.step()


def test_cotta_averages_views_only_when_the_source_is_unsure():
    model, x = vit(), images(4)
    assert_close(cotta.CoTTA(model, precision="fp32", confidence=0)(x), model(x))
    tta, rng = cotta.CoTTA(model, precision="fp32", views=3, ema=0.9, restore=0), first_generator()
    mean = sum(model(tta.augment(x, cotta.STRENGTHS, rng)) for _ in range(3)) / 3
    assert_close(tta(x), mean)
    assert not torch.equal(tta.model.head.weight, model.head.weight)
    assert_close(tta.teacher.head.weight, 0.9 * model.head.weight + 0.1 * tta.model.head.weight)


def test_vida_weights_its_two_adapters_by_uncertainty():
    model, x = vit(), images(4)
    for threshold, sign in ((0, 1), (100, -1)):
        tta, rng = vida.ViDA(model, precision="fp32", threshold=threshold), first_generator()
        views = torch.stack([model(tta.augment(x, cotta.STRENGTHS, rng)) for _ in range(10)])
        tta(x)
        assert_close(tta.memory, lead := sign * 0.1 * views.var(0).mean())
    layer, z = tta.model.blocks[0].attn.qkv, torch.randn(3, 16)
    up, down = layer.vida.up.detach().normal_(), layer.vida.down
    low, high = z @ down[:1].T @ up[:, :1].T, z @ down[1:].T @ up[:, 1:].T
    assert_close(
        layer(z), F.linear(z, layer.weight, layer.bias) + (1 - lead) * low + (1 + lead) * high
    )


def test_rem_uses_every_pair_of_views():
    model, x = vit(), images(4)
    views = d_align.Network(copy.deepcopy(model), True, False)(x, (0.1, 0.2)).views
    pairs = [(views[i], views[j]) for i, j in ((0, 1), (0, 2), (1, 2))]
    expected = sum(cross(b, a).mean() + (entropy(a) - entropy(b)).relu().mean() for a, b in pairs)
    assert_close(rem.REM(model, precision="fp32").loss(x, first_generator())[1], expected)


def test_roid_loss_and_prior_correction():
    model, x = vit(), images(8)
    tta, logits = roid.ROID(model, precision="fp32"), model(x)
    p = logits.softmax(1)
    diversity, certainty = 1 - p.sum(1) / p.norm(dim=1) / 5**0.5, -entropy(logits)
    diversity, certainty = ((v - v.min()) / (v.max() - v.min()) for v in (diversity, certainty))
    kept = [i for i in range(8) if diversity[i] >= diversity.mean()]
    view = model(tta.augment(x[kept], (1.0, 1.0, 0.0), first_generator()))
    ratio = -(p * (p / (1 - p) + 1e-5).log()).sum(1)[kept]
    consistency = (cross(view, logits[kept]) + cross(logits[kept], view)) / 2
    expected = ((3 * diversity * certainty).exp()[kept] * (ratio + consistency)).sum() / 8
    output, loss, marginal = tta.loss(x, first_generator())
    smooth = (1 / 5) / p.mean(0).max()
    assert_close(loss, expected)
    assert_close(output, logits * (p.mean(0) + smooth) / (1 + 5 * smooth))
    assert_close(marginal, 0.9 / 5 + 0.1 * p.mean(0))

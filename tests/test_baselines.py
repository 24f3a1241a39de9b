"""Each baseline's first steps against a plain rendering of its published rule."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from ctta_eval.baselines import base, cotta, rem, roid, tent, vida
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
    mean = sum(model(tta.augment(x, rng)) for _ in range(3)) / 3
    assert_close(tta(x), mean)
    assert not torch.equal(tta.model.head.weight, model.head.weight)
    assert_close(tta.teacher.head.weight, 0.9 * model.head.weight + 0.1 * tta.model.head.weight)


def test_vida_weights_its_two_adapters_by_uncertainty():
    model, x = vit(), images(4)
    for threshold, sign in ((0, 1), (100, -1)):
        tta, rng = vida.ViDA(model, precision="fp32", threshold=threshold), first_generator()
        views = torch.stack([model(tta.augment(x, rng)) for _ in range(10)])
        tta(x)
        assert_close(tta.memory, lead := sign * 0.1 * views.var(0).mean())
    layer, z = tta.model.blocks[0].attn.qkv, torch.randn(3, 16)
    up, down = layer.vida.up.detach().normal_(), layer.vida.down
    low, high = z @ down[:1].T @ up[:, :1].T, z @ down[1:].T @ up[:, 1:].T
    assert_close(
        layer(z), F.linear(z, layer.weight, layer.bias) + (1 - lead) * low + (1 + lead) * high
    )


@pytest.mark.parametrize("margin", [0, 0.1])
def test_rem_uses_every_pair_of_views_and_a_margin_in_units_of_log_classes(margin):
    tta, x = rem.REM(vit(), precision="fp32", margin=margin), images(4)
    views = tta.network(x, (0.1, 0.2)).views
    pairs = [(views[i], views[j]) for i, j in ((0, 1), (0, 2), (1, 2))]
    ranking = sum((entropy(a) - entropy(b) + margin * math.log(5)).relu() for a, b in pairs)
    expected = sum(cross(b, a) for a, b in pairs) + ranking
    assert_close(tta.loss(x, first_generator())[1], expected.mean())


@pytest.mark.parametrize("batch", [2, 8])
def test_roid_follows_its_rule_for_several_steps(batch):
    model, marginal = vit(), torch.full((5,), 1 / 5)
    tta = roid.ROID(model, precision="fp32")
    norms = {p: p.detach().clone() for name, p in model.named_parameters() if "norm" in name}
    optimizer = torch.optim.Adam(list(norms), 1e-3)
    for step in range(4):
        logits = model(x := images(batch, step))
        p = logits.softmax(1)
        with torch.no_grad():
            signs = 1 - p @ marginal / p.norm(dim=1) / marginal.norm(), -entropy(logits)
            diversity, certainty = ((v - v.min()) / (v.max() - v.min()) for v in signs)
            marginal = 0.9 * marginal + 0.1 * p.mean(0)
            smooth = 1 / min(batch, 5) / p.mean(0).max()
        kept, rng = diversity >= diversity.mean(), torch.Generator().manual_seed(hash((1, step)))
        view = model(tta.augment(x[kept], rng, degrade=False))
        ratio = -(p * (p / (1 - p) + 1e-5).log()).sum(1)[kept]
        consistency = (cross(view, logits[kept]) + cross(logits[kept], view)) / 2
        loss = ((3 * diversity * certainty).exp()[kept] * (ratio + consistency)).sum() / batch
        assert_close(tta.loss(x, rng.manual_seed(rng.initial_seed()))[1], loss)
        assert_close(tta(x), logits * (p.mean(0) + smooth) / (1 + 5 * smooth))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for weight, source in norms.items():
            weight.data = 0.99 * weight.data + 0.01 * source


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_roid_splits_a_large_batch_only_where_that_changes_nothing(batch_statistics, monkeypatch):
    torch.manual_seed(0)
    cnn = nn.Sequential(nn.Conv2d(3, 5, 16), nn.BatchNorm2d(5), nn.Flatten())
    model, x, found = cnn if batch_statistics else vit(), images(16), []
    for count in (16, 3):
        monkeypatch.setattr(roid, "MAX_PIXELS", count * 16**2)
        tta, sizes = roid.ROID(model, precision="fp32"), []
        tta.model.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(len(args[0])))
        logits, loss, _ = tta.loss(x, first_generator())
        found.append([logits, *torch.autograd.grad(loss, tta.weights)])
        assert max(sizes) == (16 if batch_statistics else count)
    assert_close(*found)


CIFAR = {"optimizer": "adam", "ema": 0.999, "symmetric": False}
IMAGENET = {"optimizer": "sgd", "ema": 0.999, "symmetric": True}
COTTA = {"restore": 0.01, "confidence": 0.92, "views": 32}
VIDA = {"restore": 0.1, "threshold": 0.05, "adapter_ema": 0.999, "views": 10}


@pytest.mark.parametrize(
    "method, benchmark, values",
    [
        (tent.Tent, "cifar10", {"optimizer": "adam", "lr": 1e-3}),
        (tent.Tent, "cifar100", {"optimizer": "adam", "lr": 3e-4}),
        (tent.Tent, "imagenet", {"optimizer": "sgd", "lr": 1e-4}),
        (tent.Tent, "acdc", {"optimizer": "adam", "lr": 6e-5 / 8}),
        (tent.Tent, "clip", {"optimizer": "adam", "lr": 1e-4}),
        (cotta.CoTTA, "cifar10", CIFAR | COTTA | {"lr": 1e-3}),
        (cotta.CoTTA, "cifar100", CIFAR | COTTA | {"lr": 3e-4}),
        (cotta.CoTTA, "imagenet", IMAGENET | {"lr": 1e-4, "restore": 0.001, "confidence": 0.1}),
        (cotta.CoTTA, "acdc", CIFAR | {"lr": 6e-5 / 8, "restore": 0.01, "confidence": 0.69}),
        (vida.ViDA, "cifar10", CIFAR | VIDA | {"lr": 1e-4, "adapter_lr": 1e-5}),
        (vida.ViDA, "cifar100", CIFAR | VIDA | {"lr": 3e-4, "adapter_lr": 1e-6}),
        (vida.ViDA, "imagenet", IMAGENET | {"lr": 5e-7, "adapter_lr": 2e-7, "restore": 0}),
        (vida.ViDA, "imagenet", {"threshold": 0.2, "adapter_ema": 0.8}),
        (rem.REM, "imagenet", {"optimizer": "adam", "lr": 1e-3, "masks": (0.1, 0.2), "margin": 0}),
        (roid.ROID, "cifar100", {"optimizer": "adam", "lr": 1e-3, "pull": 0.01}),
        (roid.ROID, "imagenet", {"optimizer": "sgd", "lr": 2.5e-4, "pull": 0.01}),
    ],
)
def test_settings_are_those_of_the_original_repositories(method, benchmark, values):
    config = method.Settings.paper(benchmark)
    assert {key: getattr(config, key) for key in values} == values


def test_vida_on_imagenet_is_symmetric_and_its_adapters_average_faster():
    model, x = vit(), images(4)
    tta = vida.ViDA(model, vida.Config.paper("imagenet"), precision="fp32", lr=0.1, adapter_lr=0.1)
    tta.model.head.bias.data[0] += 1
    student, teacher = tta.model(x), model(x)
    expected = (cross(student, teacher) + cross(teacher, student)).mean() / 2
    assert_close(tta.loss(x, first_generator())[1], expected)
    tta(x)
    student, teacher = (network.blocks[0].attn.proj for network in (tta.model, tta.teacher))
    source = model.blocks[0].attn.proj.bias
    assert student.vida.up.any() and student.bias.any()
    assert_close(teacher.vida.up, 0.2 * student.vida.up, atol=0, rtol=1e-4)
    assert_close(teacher.bias - source, 0.001 * (student.bias - source), atol=0, rtol=1e-4)


def test_cotta_leaves_the_class_token_and_positions_alone():
    model = vit()
    tta = cotta.CoTTA(model, precision="fp32", views=2)
    tta(images(4))
    after = dict(tta.model.named_parameters())
    still = {name for name, weight in model.named_parameters() if torch.equal(weight, after[name])}
    assert still == {"cls_token", "pos_embed"}


def test_cotta_loads_a_state_in_which_every_weight_was_trained():
    """As release 0.1.1 saved it: the student's weights, the teacher's, and a scalar."""
    model, x = vit(), images(4)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(x).sum().backward()
    optimizer.step()
    tensors = [*model.parameters(), *model.parameters(), torch.zeros(())]
    tta = cotta.CoTTA(vit(), precision="fp32", confidence=0)
    tta.load_state_dict({"tensors": tensors, "optimizer": optimizer.state_dict(), "steps": 1})
    assert_close(tta(x), model(x))


@pytest.mark.parametrize("method", [tent.Tent, cotta.CoTTA])
def test_segformers_batch_norm_learns_but_keeps_the_sources_statistics(method):
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8,
        sr_ratios=[1] * 4, num_labels=5, initializer_range=0.3,
    )  # fmt: skip
    model, x = transformers.SegformerForSemanticSegmentation(config).eval(), images(1, 0, (64, 64))
    tta = method(model, method.Settings.paper("acdc"), precision="fp32")
    assert_close(tta.predict(x), model(x).logits)
    tta(x)
    before, after = (
        next(m for m in network.modules() if isinstance(m, nn.BatchNorm2d))
        for network in (model, tta.model)
    )
    assert torch.equal(after.running_mean, before.running_mean)
    assert not torch.equal(after.weight, before.weight)


@pytest.mark.parametrize("method", [tent.Tent, cotta.CoTTA, roid.ROID])
def test_a_cnns_batch_norms_use_the_batchs_statistics(method):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 5, 16), nn.BatchNorm2d(5), nn.Flatten()), images(6)
    expected = copy.deepcopy(model).train()(x)
    assert_close(method(model.eval(), precision="fp32").predict(x), expected)


def spread_of_views(augment, count):
    """The std over views of a red square on grey: brightness, hue, position, area; and noise."""
    x = torch.full((1, 3, 32, 32), 0.4)
    x[..., 10:22, 10:22] = torch.tensor([0.6, 0.3, 0.3])[:, None, None]
    views = torch.cat([augment(x) for _ in range(count)])
    red, green, blue = views[..., 16, 16].T
    square = (views[:, 0] - views[:, 1:].mean(1)) > (red - (green + blue) / 2)[:, None, None] / 2
    area, corner = square.sum((1, 2)).float(), views[..., :2, :2].flatten(1)
    position = (square * torch.arange(32)).sum((1, 2)) / area
    spreads = [t.std() for t in (corner.mean(1), green - blue, position, area)]
    return torch.stack([*spreads, corner.std(1).mean()])


@pytest.mark.parametrize(
    "degrade, original",
    [(True, [0.113, 0.0688, 2.35, 16.8, 0.00489]), (False, [0.112, 0.0671, 2.35, 16.6, 0])],
)
def test_views_vary_as_much_as_those_of_the_original_pipelines(degrade, original):
    """The figures are from 4,000 views of CoTTA's and ROID's own transforms."""
    rng = first_generator()
    ours = spread_of_views(lambda x: base.view(x, rng, degrade), 400)
    assert_close(ours, torch.tensor(original), rtol=0.1, atol=1e-4)


def test_views_follow_the_inputs_scale_and_never_clip_an_unknown_one():
    pixels, told = images(2).sigmoid(), base.Source(vit(), mean=(0.5,), std=(0.25,))
    expected = (base.view(pixels, first_generator(), True) - 0.5) / 0.25
    x = (pixels - 0.5) / 0.25
    assert_close(told.augment(x, first_generator()), expected, atol=1e-4, rtol=0)
    assert base.Source(vit()).augment(x, first_generator()).min() < -0.5


@pytest.mark.parametrize(
    "method", [base.Source, tent.Tent, cotta.CoTTA, vida.ViDA, rem.REM, roid.ROID]
)
def test_input_that_is_not_a_float_batch_is_refused(method):
    tta = method(vit())
    for call in (tta, tta.predict):
        for x in (images(2).byte(), images(1)[0], torch.tensor(1.0)):
            with pytest.raises(ValueError, match=r"expected float images \(B, C, H, W\), not"):
                call(x)

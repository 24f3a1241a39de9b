"""The code in docs/plugin.md, against a stand-in for the benchmark's interface."""

import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchvision.transforms.v2 import Normalize

import d_align
import moase_pp
from tests.helpers import images, same, vit

DOC = (Path(__file__).parents[1] / "docs/plugin.md").read_text("utf-8")
# The papers' recipes, since the stable ones rightly leave a random model alone.
MOASEPP = partial(moase_pp.MoASEPP, config=moase_pp.Config.paper("imagenet"))
DALIGN = partial(d_align.DAlign, config=d_align.Config.paper("imagenet"))
METHODS = {"moasepp": partial(MOASEPP, mean=(0,) * 3, std=(1,) * 3), "dalign": DALIGN}
both = pytest.mark.parametrize("name", METHODS)


class Source(nn.Module):
    """Freezes the model. The benchmark hands each hook a list that starts with the batch."""

    def __init__(self, cfg, model, num_classes):
        super().__init__()
        self.model = model.eval().requires_grad_(False)

    def forward(self, x):
        return self.forward_and_adapt([x])

    def forward_and_adapt(self, x):
        return self.model(x[0])

    forward_sliding_window = forward_and_adapt

    def reset(self):
        pass


def model():
    """As the benchmark builds one: it takes [0, 1], though the inner model records a mean."""
    inner = vit()
    inner.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    return nn.Sequential(Normalize(**inner.pretrained_cfg), inner)


@pytest.fixture
def plugged(name, monkeypatch):
    classes = {}
    registry = SimpleNamespace(register=lambda: lambda c: classes.setdefault(c.__name__.lower(), c))
    monkeypatch.setitem(sys.modules, "methods.source", SimpleNamespace(Source=Source))
    monkeypatch.setitem(
        sys.modules, "utils.registry", SimpleNamespace(ADAPTATION_REGISTRY=registry)
    )
    monkeypatch.setitem(sys.modules, "moase_pp", SimpleNamespace(MoASEPP=MOASEPP))
    monkeypatch.setitem(sys.modules, "d_align", SimpleNamespace(DAlign=DALIGN))
    exec(re.findall(r"```python\n(.*?)```", DOC, re.DOTALL)[0], {})
    cfg = SimpleNamespace(MIXED_PRECISION=False, RNG_SEED=7)
    return classes[name](cfg=cfg, model=model(), num_classes=5)


def batch(seed):
    return images(8, seed).sigmoid()


@torch.no_grad()
def play(method):
    return [method(batch(seed)) for seed in range(5)]


@both
def test_the_plugin_adapts_as_the_method_does_and_reset_forgets(name, plugged):
    expected = play(METHODS[name](model(), precision="fp32", seed=7))
    assert not same(plugged(batch(4)), expected[-1])  # so the earlier batches matter
    for _ in range(2):
        plugged.reset()
        assert same(play(plugged), expected)


@both
def test_images_between_two_steps_are_scored_by_the_adapted_model(name, plugged):
    play(direct := METHODS[name](model(), precision="fp32", seed=7))
    play(plugged)
    x = batch(9)[:1]
    assert same(plugged.forward_sliding_window([x]), direct.predict(x))
    assert same(play(plugged), play(direct))

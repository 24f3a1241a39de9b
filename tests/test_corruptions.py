import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ctta_eval.corruptions import BY_NAME, corrupt, glass_blur


def statistics(clean, corrupted):
    x = corrupted.float()
    edge = (x.diff(dim=2).abs().mean() + x.diff(dim=3).abs().mean()) / 2
    return {"mean": x.mean(), "rmse": (x - clean).square().mean().sqrt(), "edge": edge}


@pytest.fixture(scope="module")
def official():
    """By size: the clean images, and what the official generators made of them."""
    if "CTTA_TEST_DATA" not in os.environ:
        pytest.skip("CTTA_TEST_DATA is not set")
    root = Path(os.environ["CTTA_TEST_DATA"])
    names = sorted((root / "imagenet_val_order.txt").read_text().split()[:200])[::5]
    large = [np.array(Image.open(root / "imagenet_val" / name).convert("RGB")) for name in names]
    clean = {
        "32": np.load(root / "cifar10_test.npz")["images"][:300],
        "224": np.stack(large)[:, 1:225, 1:225],
    }
    expected = json.loads((root / "corruption_stats.json").read_text())
    return {s: (torch.from_numpy(x).permute(0, 3, 1, 2), expected[s]) for s, x in clean.items()}


@pytest.mark.parametrize("size", ["32", "224"])
@pytest.mark.parametrize("name", BY_NAME)
def test_statistics_match_the_official_generators(official, name, size):
    clean, expected = official[size]
    for severity, figures in expected[name].items():
        ours = statistics(clean, corrupt(clean, name, int(severity), seed=0))
        tolerance = 0.25 if name in ("fog", "frost") else 0.10
        assert {k: v.item() for k, v in ours.items()} == pytest.approx(figures, rel=tolerance)


@pytest.mark.parametrize("name", BY_NAME)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 3), st.integers(1, 100), st.integers(1, 100), st.integers(1, 5))
def test_any_size_is_seeded_and_leaves_input_and_global_state_alone(name, n, h, w, severity):
    images = torch.randint(256, (n, 3, h, w), dtype=torch.uint8)
    before, state = images.clone(), torch.get_rng_state()
    out = corrupt(images, name, severity, seed=1)
    assert out.shape == images.shape and out.dtype == torch.uint8
    assert torch.equal(out, corrupt(images, name, severity, seed=1))
    assert torch.equal(images, before) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["shot_noise", "motion_blur", "snow", "frost", "fog"])
def test_each_image_and_seed_gets_its_own_draw(name):
    image = torch.randint(256, (1, 3, 70, 90), generator=torch.Generator().manual_seed(0)).byte()
    first, second = corrupt(image.expand(2, -1, -1, -1), name, 5, seed=0)
    assert not torch.equal(first, second)
    assert not torch.equal(corrupt(image, name, 5, seed=0), corrupt(image, name, 5, seed=1))


def test_glass_blur_equals_the_pixel_by_pixel_loop():
    x, shift = torch.rand(1, 3, 11, 14), 2
    dy, dx = torch.randint(-2, 2, (2, 11, 14), generator=torch.Generator().manual_seed(3))
    expected = x.clone()
    for row in range(11 - shift, shift, -1):
        for col in range(14 - shift, shift, -1):
            expected[..., row, col] = expected[..., row + dy[row, col], col + dx[row, col]]
    assert torch.equal(glass_blur(x, torch.Generator().manual_seed(3), 0, shift, 1), expected)


@pytest.mark.parametrize(
    "dtype, name, severity, cause",
    [
        (torch.uint8, "rain", 1, "unknown corruption"),
        (torch.uint8, "fog", 0, "1 to 5"),
        (torch.float32, "fog", 1, "uint8"),
    ],
)
def test_bad_arguments_name_the_cause(dtype, name, severity, cause):
    with pytest.raises(ValueError, match=cause):
        corrupt(torch.zeros(1, 3, 8, 8, dtype=dtype), name, severity, seed=0)

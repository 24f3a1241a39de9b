"""Both defaults on real CIFAR-10 images. CTTA_TEST_DATA names the folder that holds them."""

import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from timm.models import load_checkpoint

import eval_cifar
from ctta_eval.results import mean_score
from d_align import DAlign
from moase_pp import MoASEPP
from tests.conftest import results

pytestmark = pytest.mark.skipif(
    "CTTA_TEST_DATA" not in os.environ, reason="CTTA_TEST_DATA is not set"
)


def test_both_methods_beat_the_source():
    root = Path(os.environ["CTTA_TEST_DATA"])
    eval_cifar.main([
        "--domains", str(root / "cifar10_stream"), "--only", "gaussian_noise", "shot_noise",
        "--checkpoint", str(root / "cifar10_vit_tiny_96.safetensors"), "--normalize", "none",
        "--method", "moasepp", "dalign", "--images", "600",
    ])  # fmt: skip
    error = {r["method"]: mean_score(r) for r in results()}
    assert max(error["moasepp"], error["dalign"]) < error["source"] - 5


@pytest.mark.parametrize("method", [MoASEPP, DAlign])
@torch.no_grad()
def test_a_weak_model_is_not_harmed_on_clean_images(method):
    """A linear probe of the first three blocks, which see little more than colour and texture."""
    root = Path(os.environ["CTTA_TEST_DATA"])
    model = timm.create_model("vit_tiny_patch16_224", img_size=96, num_classes=10).eval()
    load_checkpoint(model, root / "cifar10_vit_tiny_96.safetensors")
    model.blocks = model.blocks[:3]
    with np.load(root / "cifar10_test.npz") as file:
        pixels, labels = (torch.tensor(file[key][:2000]) for key in ("images", "labels"))
    x = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, 96, mode="bilinear")
    features = torch.cat([model.forward_features(batch)[:, 0] for batch in x[:1000].split(100)])
    head = LogisticRegression(C=0.05, max_iter=500).fit(features, labels[:1000])
    model.head.weight.copy_(torch.tensor(head.coef_))
    model.head.bias.copy_(torch.tensor(head.intercept_))

    def accuracy(predict):
        logits = torch.cat([predict(batch) for batch in x[1000:].split(32)])
        return (logits.argmax(1) == labels[1000:]).float().mean()

    assert accuracy(method(model, precision="fp32")) > accuracy(model) - 0.02

"""Both defaults help on real CIFAR-10 images. CTTA_TEST_DATA names the folder that holds them."""

import os
from pathlib import Path

import pytest

import eval_cifar
from ctta_eval.results import mean_score
from tests.conftest import results


@pytest.mark.skipif("CTTA_TEST_DATA" not in os.environ, reason="CTTA_TEST_DATA is not set")
def test_both_methods_beat_the_source():
    root = Path(os.environ["CTTA_TEST_DATA"])
    eval_cifar.main([
        "--domains", str(root / "cifar10_stream"), "--only", "gaussian_noise", "shot_noise",
        "--checkpoint", str(root / "cifar10_vit_tiny_96.safetensors"), "--normalize", "none",
        "--method", "moasepp", "dalign", "--images", "600",
    ])  # fmt: skip
    error = {r["method"]: mean_score(r) for r in results()}
    assert max(error["moasepp"], error["dalign"]) < error["source"] - 5

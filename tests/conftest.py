import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import eval_cifar
import tests.helpers  # noqa: F401
from ctta_eval import generated


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in an empty folder, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CTTA_HOME", str(tmp_path / "cache"))


def tiny_state(classes=10):
    torch.manual_seed(0)
    state = timm.create_model("test_vit", img_size=32, num_classes=classes).state_dict()
    return {key: 8 * value if value.ndim > 1 else value for key, value in state.items()}


def tiny_flags(classes=10):
    torch.save(tiny_state(classes), "tiny.pt")
    return ["--model", "test_vit", "--checkpoint", "tiny.pt", "--normalize", "half"]


def write_npz(path, count=24, seed=0):
    domain = generated.demo(count, seed)
    Path(path).parent.mkdir(exist_ok=True)
    np.savez(path, images=domain.read(np.arange(count)), labels=domain.labels)
    return domain


def results(folder="results"):
    found = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return sorted(
        found, key=lambda r: (r["method"], json.dumps(r["config"]), r["protocol"]["order"])
    )


def failure(main, *flags):
    """The one line that a script exits with."""
    with pytest.raises(SystemExit) as caught:
        main([*flags])
    assert caught.value.code.startswith("error: ") and "\n" not in caught.value.code
    return caught.value.code


@pytest.fixture
def flags():
    """eval_cifar.py's flags for a tiny model on two small domains."""
    write_npz("domains/fog.npz"), write_npz("domains/snow.npz", seed=1)
    return [*tiny_flags(), "--domains", "domains", "--batch-size", "8", "--precision", "fp32"]


@pytest.fixture
def run(flags):
    return lambda *more: eval_cifar.main([*flags, *more])

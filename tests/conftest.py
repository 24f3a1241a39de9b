import json
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import eval_own
from ctta_eval import devices
from tests.helpers import fogged, shapes, trained_vit

ROOT = Path(__file__).parent.parent
SOURCE = ["--method", "source"]
CLASSES = int(shapes(200, 0)[1].max()) + 1
BUILD = """
import copy
from tests.helpers import trained_vit

def build():
    return copy.deepcopy(trained_vit())
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test works in an empty folder, with an empty cache, and its own files' imports end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CTTA_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "data", eval_own.data)
    monkeypatch.setattr(devices, "gc", Mock())  # collecting takes longer than a run here
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def tiny_state(classes=10):
    """Untrained weights for timm's test_vit, for tests of loading."""
    torch.manual_seed(0)
    state = timm.create_model("test_vit", img_size=32, num_classes=classes).state_dict()
    return {key: 8 * value if value.ndim > 1 else value for key, value in state.items()}


def tiny_flags(classes=10):
    torch.save(tiny_state(classes), "tiny.pt")
    return ["--model", "test_vit", "--checkpoint", "tiny.pt", "--normalize", "half"]


def arrays(count=48, seed=0, fog=0.0):
    """Drawn shapes as uint8 (N, H, W, 3), faded into a brown fog, and their labels."""
    x, labels = shapes(count, seed)
    x = fogged(x, fog)
    return (255 * x.clamp(0, 1)).byte().permute(0, 2, 3, 1).contiguous().numpy(), labels.numpy()


def write_npz(path, count=48, seed=0, fog=0.0):
    Path(path).parent.mkdir(exist_ok=True)
    images, labels = arrays(count, seed, fog)
    np.savez(path, images=images, labels=labels)


def write_folder(folder, names, suffix="png"):
    """The images of `arrays()`, each under the name of its class."""
    for i, (image, label) in enumerate(zip(*arrays(), strict=True)):
        write_image(f"{folder}/{names[label]}/{i:03}.{suffix}", image)


def write_image(path, pixels=(32, 32)):
    """An array, or noise of this size."""
    if isinstance(pixels, tuple):
        pixels = np.random.RandomState(0).randint(0, 256, (*pixels, 3), np.uint8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def inputs(images):
    return torch.from_numpy(images).permute(0, 3, 1, 2).contiguous() / 255


@torch.no_grad()
def plain_error(images, labels):
    return 100 * (trained_vit()(inputs(images)).argmax(1).numpy() != labels).mean()


def results(folder="results"):
    """By method, the source first."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return sorted(found, key=lambda r: (r["method"] != "source", r["method"], r["seed"]))


def scores(result):
    return [column["score"] for column in result["columns"]]


def failure(main, *flags):
    """The one line that a script exits with."""
    with pytest.raises(SystemExit) as caught:
        main([*flags])
    assert caught.value.code.startswith("error: ") and "\n" not in caught.value.code
    return caught.value.code


@pytest.fixture
def model():
    """The flags for the small trained model."""
    Path("model.py").write_text(BUILD)
    return ["--model", "model.py:build", "--size", "16", "--normalize", "none"]


@pytest.fixture
def flags(model):
    """eval_own.py's flags for it on two domains, which run in the order snow, fog."""
    write_npz("domains/snow.npz", fog=0.5), write_npz("domains/fog.npz", seed=1, fog=0.7)
    return ["domains", *model, "--batch-size", "16", "--precision", "fp32"]


@pytest.fixture
def run(flags):
    return lambda *more: eval_own.main([*flags, *more])


@pytest.fixture
def refused(flags):
    return lambda *more: failure(eval_own.main, *flags, *more)

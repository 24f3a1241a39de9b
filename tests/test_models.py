"""Checkpoints load strictly and safely, and every flag is applied or refused."""

import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file

import eval_cifar
from ctta_eval import models
from ctta_eval.models import Choice
from tests.conftest import failure, tiny_flags, tiny_state
from tests.helpers import same
from tests.test_users_models import hub_vit


@pytest.fixture
def flags():
    np.savez("set.npz", images=np.zeros((10, 32, 32, 3), np.uint8), labels=np.arange(10))
    return [*tiny_flags(), "--domains", "set.npz"]


def test_a_t7_with_its_training_state_a_plain_state_and_safetensors_are_one_model():
    model = torch.nn.DataParallel(timm.create_model("test_vit", img_size=32, num_classes=7))
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    scaler.scale(model.module(torch.ones(1, 3, 32, 32)).sum()).backward()
    scaler.step(optimizer)
    training = {"optimizer": optimizer.state_dict(), "scaler": scaler.state_dict(), "epoch": 3}
    training |= {"acc": np.float64(97.5), "args": argparse.Namespace(lr=0.1)}
    torch.save({"model": model.state_dict()} | training, "a.t7")
    state = model.module.state_dict()
    torch.save(state, "b.pth"), save_file(state, "c.safetensors")
    torch.save({"model_state_dict": {f"_orig_mod.{k}": v for k, v in state.items()}}, "d.pt")
    described = []
    for path in ("a.t7", "b.pth", "c.safetensors", "d.pt"):
        source = models.load(Choice("test_vit", Path(path), normalize="none"))
        assert same(source.model.state_dict(), state)
        assert (source.input.size, source.classes) == (32, 7)
        described.append(source.describe())
    assert described == described[:1] * 4


def test_a_size_is_applied_to_a_checkpoint_as_timm_applies_it(flags):
    source = models.load(Choice("test_vit", Path("tiny.pt"), 64, "half"))
    expected = timm.create_model("test_vit", img_size=64, num_classes=10).eval()
    expected.load_state_dict(
        timm.models.vision_transformer.checkpoint_filter_fn(tiny_state(), expected)
    )
    x = source.input.batch([np.random.RandomState(0).randint(0, 256, (32, 32, 3), np.uint8)])
    assert x.shape == (1, 3, 64, 64)
    torch.testing.assert_close(source.model(x), expected(x))


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    "write, cause",
    [
        (
            lambda p: p.write_text("<!DOCTYPE html><html>quota exceeded"),
            "tiny.pt is not a checkpoint: it is a web page",
        ),
        (lambda p: p.write_bytes(p.read_bytes()[:5000]), "truncated"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: torch.save({"model": Payload()}, p), "more than tensors"),
        (lambda p: torch.save([1], p), "holds no weights"),
        (
            lambda p: torch.save({k: v for k, v in tiny_state().items() if "head" not in k}, p),
            "head.bias (absent in the file",
        ),
        (lambda p: torch.save(tiny_state() | {"head.bias": torch.ones(10) / 0}, p), "head.bias"),
        (lambda p: torch.save(tiny_state() | {"norm.bias": torch.zeros(64) / 0}, p), "NaN"),
        (lambda p: torch.save(tiny_state(100), p), "has 100 classes, the data 10"),
        (lambda p: torch.save(tiny_state(4), p), "has 4 classes, the data 10"),
    ],
)
def test_a_bad_checkpoint_names_the_cause(flags, write, cause):
    write(Path("tiny.pt"))
    assert cause in failure(eval_cifar.main, *flags) and not Path("ran").exists()


def test_an_unknown_tag_is_one_line(flags):
    assert "pretrained tag" in failure(eval_cifar.main, *flags, "--model", "test_vit.unknown")


def test_normalisation_is_never_guessed(flags):
    assert "give --normalize" in failure(eval_cifar.main, *flags[:4], *flags[6:])


def test_a_hugging_face_folder_brings_its_preprocessing_and_needs_its_head():
    processor = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, image_mean=[0.1, 0.2, 0.3]
    )
    for folder, model in (("whole", hub_vit()), ("headless", hub_vit().vit)):
        model.save_pretrained(folder), processor.save_pretrained(folder)
    images = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    expected = processor(list(images.numpy()), return_tensors="pt").pixel_values
    torch.testing.assert_close(models.load(Choice("whole")).input.batch(images.numpy()), expected)
    with pytest.raises(ValueError, match="no trained weights for classifier"):
        models.load(Choice("headless"))
    with pytest.raises(ValueError, match="whole fails on an image of 48 px"):
        models.load(Choice("whole", size=48))


def test_training_does_not_ignore_a_checkpoint(flags):
    assert "does not go with a checkpoint" in failure(eval_cifar.main, *flags, "--train", "set.npz")

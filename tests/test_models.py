"""Checkpoints load strictly and safely; downloads appear verified or not at all."""

import functools
import hashlib
import http.server
import io
import os
import tarfile
import threading
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import eval_cifar
from ctta_eval import files, models, tasks
from tests.conftest import failure, results, tiny_state, write_npz
from tests.helpers import same
from tests.test_api import hub_vit
from tests.test_benchmarks import write_cifar_c


def test_the_papers_t7_a_plain_state_and_safetensors_are_one_model():
    state = tiny_state(7)
    torch.save(
        {"model": {f"module.{k}": v for k, v in state.items()}, "optimizer": {"lr": 1}}, "a.t7"
    )
    torch.save(state, "b.pth"), save_file(state, "c.safetensors")
    sources = [
        models.load("test_vit", Path(p), 96, "none") for p in ("a.t7", "b.pth", "c.safetensors")
    ]
    assert all(
        same(s.model.state_dict(), state) and (s.size, s.classes()) == (32, 7) for s in sources
    )
    assert len({source.describe()["weights"] for source in sources}) == 1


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
        (lambda p: torch.save(tiny_state(100), p), "has 100 classes, the data 10"),
        (lambda p: torch.save(tiny_state(4), p), "has 4 classes, the data 10"),
    ],
)
def test_a_bad_checkpoint_names_the_cause(flags, write, cause):
    write(Path("tiny.pt"))
    assert cause in failure(eval_cifar.main, *flags) and not Path("ran").exists()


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
    torch.testing.assert_close(models.load("whole").pixels(images), expected)
    with pytest.raises(ValueError, match="no trained weights for classifier"):
        models.load("headless")


@pytest.fixture
def server():
    """Serves the folder `served` on this machine's loopback address."""
    Path("served").mkdir()
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=Path("served").absolute()
    )
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_download_fetches_what_the_paper_preset_needs(server, monkeypatch, capsys):
    write_cifar_c("source/CIFAR-10-C")
    with tarfile.open("served/c.tar", "w") as tar:
        tar.add("source/CIFAR-10-C", "CIFAR-10-C")
    md5 = hashlib.md5(Path("served/c.tar").read_bytes()).hexdigest()
    monkeypatch.setitem(tasks.CIFAR_C, "cifar10", ("CIFAR-10-C", f"{server}/c.tar", md5, "weights"))
    monkeypatch.setattr(tasks, "DRIVE", f"{server}/")
    monkeypatch.setitem(eval_cifar.PRESETS["paper"], "model", "test_vit")
    command = ["--preset", "paper", "--method", "source", "--download"]
    Path("served/weights").write_text("<html>Virus scan warning")
    assert "a web page" in failure(eval_cifar.main, *command)
    assert not list(Path("cache/models").iterdir())
    torch.save({"model": tiny_state()}, "served/weights")
    eval_cifar.main(command)
    assert results()[0]["protocol"]["model"]["mean"] == [0, 0, 0]
    assert "MoASE++, MoASE++ Table II (quoted)" in capsys.readouterr().out
    eval_cifar.main([*command, "--severity", "3"])
    assert "quoted" not in capsys.readouterr().out


def test_failed_downloads_leave_nothing(server):
    with tarfile.open("served/evil.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../../../escaped"), io.BytesIO())
    for name, md5, cause in (
        ("evil.tar", "0" * 32, "checksum"),
        ("evil.tar", "", "cannot unpack"),
        ("gone.tar", "", "404"),
    ):
        with pytest.raises(ValueError, match=f"{name}.*{cause}|{cause}.*{name}"):
            files.download_archive(f"{server}/{name}", Path("into/set"), md5)
        assert not list(Path("into").iterdir()) and not Path("escaped").exists()


def test_no_network_is_one_line(monkeypatch):
    def unreachable(*arguments):
        raise OSError("Network is unreachable")

    monkeypatch.setattr(torch.hub, "download_url_to_file", unreachable)
    assert "CIFAR-10-C.tar: Network is unreachable" in failure(eval_cifar.main, "--download")


def test_a_source_model_is_trained_once_and_describes_itself(monkeypatch):
    create = models.timm.create_model
    monkeypatch.setattr(
        models.timm, "create_model", lambda name, pretrained=False, **k: create(name, **k)
    )
    write_npz("train.npz", 60)
    common = ["--clean", "train.npz", "--only", "fog", "--method", "source"]
    for _ in range(2):
        eval_cifar.main([*common, "--train", "train.npz", "--model", "test_vit", "--size", "32"])
    (checkpoint,) = Path("cache/models").iterdir()
    eval_cifar.main([*common, "--model", str(checkpoint)])
    (result,) = results()
    assert result["protocol"]["data"] == "generated corruptions of train, severity 5"

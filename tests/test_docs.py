"""The manual's Python blocks and commands run, in each page's order, on small stand-ins."""

import importlib
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers

import data
from ctta_eval import files, generated
from tests.conftest import ROOT, tiny_state, write_image
from tests.test_benchmarks import clip, write_acdc, write_cifar_c  # noqa: F401
from tests.test_users_models import hub_vit

# plugin.md's code runs in another project; test_plugin.py has a stand-in for that.
PAGES = [ROOT / "README.md", *sorted(set(ROOT.glob("docs/*.md")) - {ROOT / "docs/plugin.md"})]
PIECE = re.compile(r"```(\w+)\n(.*?)```|`((?:python|ctta) [^`]+)`", re.S)
NOT_OURS = ("pip ", "python -m pytest", "python -X dev")


def pieces(page):
    for language, block, inline in PIECE.findall(page.read_text("utf-8")):
        if language == "python":
            yield "python", block
        elif language == "sh" or inline:
            for line in re.split(r"\n|&&", block.replace("\\\n", "") or inline.replace("\n", " ")):
                if line.strip() and not line.strip().startswith(NOT_OURS):
                    yield "sh", line.strip()


@pytest.fixture
def stand_ins(clip, monkeypatch):  # noqa: F811
    """Data where each command looks for it, and small untrained models for the large ones."""
    store = files.home() / "data"
    for name in ("CIFAR-10-C", "CIFAR-100-C"):
        write_cifar_c(store / name)
    for name, kinds in (("ImageNet-C", data.CORRUPTIONS), ("ImageNet-3DCC", data.IMAGENET_3DCC)):
        for kind in kinds:
            write_image(store / f"{name}/{kind}/5/n01443537/a.JPEG")
    Path("ids.txt").write_text("n01443537/a.JPEG")
    write_acdc(".")
    styles = [f"PACS/{style}" for style in ("photo", "sketch", "art_painting", "cartoon")]
    corrupted = [f"corrupted/{kind}" for kind in data.CORRUPTIONS]
    for folder in ("photos", "test", "train", "pets", *styles, *corrupted):
        for name in ("cat", "dog", "emu", "fox"):
            write_image(f"{folder}/{name}/a.png")
    for folder in (
        "day_train",
        "conditions/fog",
        "camvid/day_train",
        "camvid/day_test",
        "camvid/dusk",
    ):
        write_image(f"{folder}/images/a.png")
        write_image(f"{folder}/labels/a.png", np.eye(32, dtype=np.uint8))
    for classes in (10, 100, 1000):
        torch.save(tiny_state(classes), f"{classes}.pt")
    Path("small.safetensors").touch()  # must exist, though `smaller` replaces it
    model = hub_vit()
    model.config.id2label = dict(enumerate(["cat", "dog", "emu", "fox", "gnu"]))
    model.save_pretrained("hub")
    transformers.ViTImageProcessor(size=32).save_pretrained("hub")
    shutil.copy(ROOT / "moase_pp.py", ".")

    create, config = timm.create_model, model.config
    config.image_size, config.patch_size = 224, 56
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: create(name, **k))
    monkeypatch.setattr(generated, "demo", lambda _, seed, demo=generated.demo: demo(10, seed))
    return lambda _: type(model)(config)


def smaller(script, flags):
    """Flags that come last, and so replace the command's model and sizes."""
    tiny = ["--model", "test_vit", "--size", "32"]
    if script == "ctta_eval.benchmark":
        return [*tiny, "--steps", "1", "--batch-size", "2"]
    if "--train" in flags:
        return tiny
    weights = [*tiny, "--normalize", "half", "--checkpoint"]
    return {
        "eval_cifar": [*weights, "100.pt" if "cifar100" in flags else "10.pt", "--images", "4"],
        "eval_imagenet": [*weights, "1000.pt", "--ids", "ids.txt", "--images", "1"],
        "eval_acdc": ["--model", "b0", "--size", "64", "--images", "1"],
        "eval_clip": ["--model", "clip", "--images", "0"],
        "eval_own": ["--model", "hub"],
        "ctta_eval.report": [],
    }[script]


def run(line):
    if line.startswith("sed "):
        subprocess.run(line, shell=True, check=True)
        source, edited = shlex.split(line)[-3::2]
        assert Path(source).read_text() != Path(edited).read_text()
        return
    line = re.sub(r"^ctta (\w+)", r"python eval_\1.py", line)
    line = re.sub(r"^(torchrun \S+ \d+|python -m|python) ", "", line)
    script, *flags = shlex.split(line, comments=True)
    script = script.removesuffix(".py")
    if script == "ctta_eval.report":
        run(f"python eval_cifar.py --out {flags[0]} --figures")
    if "--download" in flags:  # everything is in place already
        flags[flags.index("--download")] = "--device=cpu"
    if "--grid" in flags and not {"--adapt-on", "--dataset", "--only"} & {*flags}:
        flags += ["--only", "fog"]
    importlib.import_module(script).main([*flags, *smaller(script, flags)])


@pytest.mark.parametrize("page", [p for p in PAGES if any(pieces(p))], ids=lambda page: page.name)
def test_the_page_runs(page, stand_ins, monkeypatch, capsys):
    for language, text in pieces(page):
        if language == "sh":
            run(text)
            printed = capsys.readouterr().out
            assert text.startswith("sed ") or re.search(r"\d\.\d|\| +\d", printed), text
            continue
        with monkeypatch.context() as patch:
            patch.setattr(
                transformers.AutoModelForImageClassification, "from_pretrained", stand_ins
            )
            exec(text, names := {"__name__": __name__})
        if "MyMethod" in names:
            Path("my.py").write_text(text)
        else:
            assert names["logits"].isfinite().all()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        assert (target := page.parent / path if path else page).exists()
        if anchor:
            heads = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", head).replace(" ", "-") for head in heads]

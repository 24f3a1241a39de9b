"""A result is reused only if nothing that can change it has changed, and no work is lost."""

import contextlib
import io
import os
import resource
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import timm
from PIL import Image

import data
import eval_own
from ctta_eval import digests, files, models, readers
from tests.conftest import (
    CLASSES,
    SOURCE,
    arrays,
    results,
    scores,
    write_folder,
    write_image,
)  # fmt: skip


def swap(path, pixels):
    """Other content, with the same size and time of modification."""
    before = os.stat(path)
    Image.fromarray(pixels).save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.stat(path).st_size == before.st_size


def test_one_pixel_of_any_row_changes_an_arrays_digest():
    images, labels = np.zeros((200, 2, 2, 3), np.uint8), np.arange(200) % 3
    found = {readers.from_arrays("a", images, labels, (), "").digest()}
    for row in range(200):
        changed = images.copy()
        changed[row, 1, 1, 2] = 1
        found.add(readers.from_arrays("a", changed, labels, (), "").digest())
    assert len(found) == 201


def test_files_are_keyed_on_their_bytes_which_a_rerun_does_not_read(monkeypatch):
    def digest():
        return data.read_set(Path("scenes").absolute(), 3).digest()

    monkeypatch.setattr(digests, "CLOCK_TICK", 0)
    (
        write_image("scenes/images/a.bmp", (4, 4)),
        write_image("scenes/labels/a.bmp", np.eye(4, dtype=np.uint8)),
    )
    first = digest()
    with monkeypatch.context() as patch:
        patch.delattr(digests, "of_file")
        assert digest() == first
    swap("scenes/images/a.bmp", np.zeros((4, 4, 3), np.uint8))
    second = digest()
    swap("scenes/labels/a.bmp", 2 * np.eye(4, dtype=np.uint8))
    third = digest()
    assert len({first, second, third}) == 3
    os.utime("scenes/images/a.bmp")
    assert digest() == third


WRAPPER = """
import copy, json, sys, torch
sys.path.append("elsewhere")
import far
from tests.conftest import trained_vit

class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, settings = copy.deepcopy(trained_vit()), json.load(open("settings.json"))
        self.sign = settings["sign"]
        self.register_buffer("scale", torch.tensor(settings["scale"]), persistent=False)

    def forward(self, x):
        from parts.last import finish
        return far.SIGN * finish(+self.inner(x)) * self.sign * self.scale

def build():
    return Wrapper()
"""


@pytest.mark.parametrize(
    "file, old, new",
    [
        ("model.py", "+self", "-self"),
        ("parts/last.py", "+x", "-x"),
        ("elsewhere/far.py", "+1", "-1"),
        ("settings.json", '"sign": 1', '"sign": -1'),
        ("settings.json", '"scale": 1', '"scale": -1'),
    ],
)
def test_any_edit_to_a_users_model_gives_a_new_result(run, file, old, new):
    Path("parts").mkdir(), Path("elsewhere").mkdir()
    Path("elsewhere/far.py").write_text("SIGN = +1")
    Path("model.py").write_text(WRAPPER)
    Path("parts/last.py").write_text("def finish(x): return +x")
    Path("settings.json").write_text('{"sign": 1, "scale": 1}')
    run(*SOURCE), run(*SOURCE)
    assert len(results()) == 1
    Path(file).write_text(Path(file).read_text().replace(old, new))
    del sys.modules["parts.last"], sys.modules["far"]  # as in a new process
    run(*SOURCE)
    first, second = results()
    assert scores(first) != scores(second)


def test_a_new_library_version_or_harness_gives_a_new_result(run, monkeypatch, capsys):
    run(*SOURCE)
    monkeypatch.setattr(digests, "versions", lambda: {"pillow": "99"})
    run(*SOURCE)
    monkeypatch.setattr(digests, "SCORING", digests.SCORING[1:])
    run(*SOURCE)
    assert len(results()) == 3


def test_a_source_model_is_trained_once_for_each_content_and_describes_itself(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **k: create(name, **k))
    names = [f"class{i}" for i in range(8, 8 + CLASSES)]  # text and numbers sort these differently
    write_folder("train", names, "bmp")
    common = ["train", "--corrupt", "--only", "fog", *SOURCE]
    training = [*common, "--train", "train", "--model", "test_vit", "--size", "16"]
    eval_own.main(training), eval_own.main(training)
    (checkpoint,) = Path("cache/models").glob("*.safetensors")
    eval_own.main([*common, "--model", str(checkpoint)])
    (result,) = results()
    assert result["protocol"]["data"] == "generated corruptions of train, severity 5"
    assert models.load(models.Choice(checkpoint=checkpoint)).names == tuple(sorted(names))
    eval_own.main([*training, "--normalize", "none"])
    swap(next(Path("train").glob("*/*")), arrays(1, seed=5)[0][0])
    eval_own.main(training)
    assert len(list(Path("cache/models").glob("*.safetensors"))) == 3


def test_a_second_command_waits_for_a_run_and_then_reuses_it(run, monkeypatch):
    run(*SOURCE)
    (result,) = Path("results").glob("*.json")
    content, holding, waiting, notes = result.read_bytes(), threading.Event(), threading.Event(), []
    result.unlink()

    def first_command():
        with files.locked(result.with_suffix("")):
            holding.set()
            waiting.wait(60)
            result.write_bytes(content)

    def note(text):
        notes.append(text.split()[:2])
        if text.startswith("waiting"):
            waiting.set()

    monkeypatch.setattr(files, "note", note)
    threading.Thread(target=first_command).start()
    holding.wait(60)
    run(*SOURCE)
    assert notes[-2:] == [["waiting", "for"], ["Source:", "reusing"]]


@pytest.mark.parametrize("more, limit", [(["--save"], 5000), (["--predictions"], 900), ([], 200)])
def test_a_full_disk_is_one_line_and_leaves_no_broken_file(run, refused, more, limit):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            message = refused(*more)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "cannot write results/" in message and "disk full" in message
    run(*more)
    assert len(results()) == 2 and not list(Path("results").glob(".part*"))

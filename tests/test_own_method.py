"""A user's class in the table, with and without each optional part."""

import os
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

import eval_own
import moase_pp
from ctta_eval import report, scores
from tests.conftest import ROOT, arrays, results, write_image
from tests.conftest import scores as scores_of
from tests.test_users_models import hub_vit

BARE = """
class Mine:
    def __init__(self, model):
        self.model, self.calls = model, 0

    def __call__(self, x):
        self.calls += 1
        logits = self.model(x)
        return {answer}
"""
ONE_CLASS = "0 * logits + (logits.new_ones(logits.shape[1]).cumsum(0) == 1)"
MINE = ["--method", "my.py:Mine"]


def write(answer="logits", more=""):
    Path("my.py").write_text(BARE.format(answer=answer) + more)


def stop_at(monkeypatch, batch):
    add, calls = scores.Tally.add, []

    def interrupt(*arguments):
        add(*arguments)
        calls.append(1)
        if len(calls) == batch:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(scores.Tally, "add", interrupt)
    return calls


def test_the_manuals_example_sweeps_resumes_and_makes_a_table(flags, monkeypatch, capsys):
    section = (ROOT / "docs/own.md").read_text().partition("## Your own method")[2]
    Path("my.py").write_text(re.search(r"```python\n(.*?)```", section, re.S)[1])
    sweep, table = map(shlex.split, re.search(r"```sh\n(.*?)```", section, re.S)[1].splitlines())
    command = [*flags, *sweep[sweep.index("--method") :]]
    eval_own.main([*command, "--out", "whole"])
    calls = stop_at(monkeypatch, 9)
    with pytest.raises(SystemExit):
        eval_own.main(command)
    eval_own.main([*command, "--resume"])
    assert len(calls) == 6 * len(results())
    assert sorted(map(scores_of, results())) == sorted(map(scores_of, results("whole")))
    own = [scores_of(r) for r in results() if r["method"].startswith("my.py")]
    assert any(found != scores_of(results()[0]) for found in own)
    capsys.readouterr()
    report.main(table[table.index("results") :])
    assert re.search(r"MyMethod \(lr=0.01\), 2 seeds &", capsys.readouterr().out)


def test_a_bare_class_is_rebuilt_for_a_reset_and_gets_its_own_model(run):
    write("logits if self.calls <= 3 else -logits", "        next(self.model.parameters()).zero_()")
    run(*MINE, "--stream", "reset"), run(*MINE, "--out", "b")
    (source, reset), (_, continual) = results(), results("b")
    assert scores_of(reset) == scores_of(source) and scores_of(continual)[1] > scores_of(source)[1]


def test_seeds_reach_a_class_without_a_config(run):
    write(
        "torch.rand_like(logits) * torch.tensor(numpy.random.rand(logits.shape[1]))",
        "import numpy, torch",
    )
    for out in "ab":
        run(*MINE, "--seed", "1", "2", "--out", out)
    assert [r["curve"] for r in results("a")] == [r["curve"] for r in results("b")]
    assert results("a")[1]["curve"] != results("a")[2]["curve"]


def test_a_modules_inherited_state_dict_is_not_trusted_to_resume(run, monkeypatch):
    text = BARE.format(answer="logits * (-1) ** self.calls").replace("__call__", "forward")
    text = text.replace("Mine:", "Mine(torch.nn.Module):").replace(
        "model):", "model):\n        super().__init__()"
    )
    Path("my.py").write_text(f"import torch{text}")
    run(*MINE, "--out", "whole")
    stop_at(monkeypatch, 7)
    with pytest.raises(SystemExit):
        run(*MINE)
    run(*MINE)
    assert results()[1]["curve"] == results("whole")[1]["curve"]


def test_neighbours_are_the_users_own_and_an_edit_to_one_counts(run):
    Path("mine").mkdir()
    Path("mine/my.py").write_text(
        "import data, moase_pp" + BARE.format(answer="data.SIGN * logits * moase_pp.ONE")
    )
    Path("mine/moase_pp.py").write_text("ONE = 1")
    for sign in ("1", "-1.0"):
        Path("mine/data.py").write_text(f"SIGN = {sign}")
        run("--method", "mine/my.py:Mine", "moasepp")
        del sys.modules["data"]  # as in a new process
    source, *own, _ = map(scores_of, results())
    assert len(own) == 2 and own.count(source) == 1 and sys.modules["moase_pp"] is moase_pp


def test_a_class_gets_plain_logits_from_a_hugging_face_model():
    hub_vit().save_pretrained("hub")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("hub")
    write("2 * logits"), write_image("photos/a.png")
    eval_own.main(["photos", "--model", "hub", *MINE, "--precision", "fp32", "--figures"])
    source, mine = (c["top"] for r in results() for c in r["columns"])
    assert mine == source and not list(Path("results").glob("figures-*/curve.*"))


def test_a_copy_of_a_method_file_runs_like_the_original(run):
    shutil.copy(moase_pp.__file__, "edited.py")
    run("--method", "edited.py:MoASEPP", "moasepp", "--set", "rank=4")
    _, copied, original = results()
    assert (copied["config"], copied["columns"]) == (original["config"], original["columns"])


@pytest.mark.parametrize(
    "answer, more, cause",
    [
        ("logits", ["--set", "lr=1"], "has no Config"),
        ("logits", ["--adapt-on", "1"], "needs predict"),
        ("logits", ["--save"], "needs its own state_dict"),
        ("logits", ["--precision", "bf16"], "--precision does not apply"),
        ("logits", ["--method", "my.py:Other"], "no function or class Other"),
        ("logits", ["--method", "gone.py:Mine"], "no Python file gone.py"),
        ("logits.argmax(1)", [], "gave (16,), not logits"),
        ("None", [], "gave NoneType"),
        ("(", [], "cannot import my.py"),
    ],
)
def test_what_a_class_cannot_do_is_refused(refused, answer, more, cause):
    write(answer)
    assert cause in refused(*MINE, *more)


def test_non_finite_logits_get_no_score_and_the_sweep_goes_on(run, refused):
    write("logits / 0 if self.calls == 5 else logits")
    assert "Mine, on fog, gave NaN or infinite" in refused("--method", "my.py:Mine", "tent")
    assert [r["method"] for r in results()] == ["source", "tent"]
    write("logits.masked_fill(logits < logits.amax(1, True), -float('inf'))")
    run(*MINE)
    assert scores_of(results()[1]) == scores_of(results()[0])


def test_estimates_are_averaged_over_each_domains_images(run, capsys):
    write("logits", "")
    text = Path("my.py").read_text()
    Path("my.py").write_text(
        text.replace("+= 1", "+= 1; self.estimates = {'shift': self.calls / 10}")
    )
    run(*MINE, "--batch-size", "36")
    means = [column["estimates"]["shift"] for column in results()[1]["columns"]]
    assert means == pytest.approx([(36 * 0.1 + 12 * 0.2) / 48, (36 * 0.3 + 12 * 0.4) / 48])
    assert re.search(r"\| Mine: shift +\| 0.1\d \| 0.3\d \|", capsys.readouterr().out)


def test_a_collapse_is_reported_with_and_without_labels(model, capsys):
    def warning(images, labels, *more):
        np.savez("set.npz", images=images, **{} if labels is None else {"labels": labels})
        eval_own.main(["set.npz", *model, *MINE, "--classes", "names.txt"])
        return capsys.readouterr().err.partition("warning: ")[2]

    images, labels = arrays(400)
    Path("names.txt").write_text("\n".join(f"c{k}" for k in np.unique(labels)))
    write(ONE_CLASS)
    assert warning(images, labels).startswith("Mine collapsed to one class on set")
    assert warning(images, None).startswith("Mine gives one class to most of set")
    for known in (labels[labels == 0], None):  # the stream really is one class
        assert not warning(images[labels == 0], known)
    for known in (labels, None):  # the source has collapsed too
        assert not warning(0 * images, known)
    assert not warning(images[:20], labels[:20])  # too few to tell
    write()
    assert not warning(images, labels) and not warning(images, None)

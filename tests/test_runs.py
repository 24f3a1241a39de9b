"""The run loop and sweeps, with each method's own defaults on the small trained model."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from sklearn.metrics import jaccard_score

import d_align
import eval_own
from ctta_eval import catalogue, devices, loop, methods
from ctta_eval import scores as scoring
from moase_pp import MoASEPP
from tests.conftest import (
    ROOT,
    SOURCE,
    arrays,
    inputs,
    results,
    scores,
    trained_vit,
    write_image,
)  # fmt: skip
from tests.helpers import same


def batches(name):
    with np.load(f"domains/{name}.npz") as file:
        return list(
            zip(
                inputs(file["images"]).split(16),
                torch.from_numpy(file["labels"]).split(16),
                strict=True,
            )
        )


def saved(folder, method="moasepp"):
    return torch.load(next(Path(folder).glob(f"{method}*.pt")), weights_only=True)


def child(*command):
    """A second process, in which `model.py` can import the tests."""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True)


def test_every_method_runs_and_the_scores_equal_a_plain_loop(run, capsys):
    run("--method", *methods.CLASSES)
    table, found = capsys.readouterr().out, {r["method"]: r for r in results()}
    assert all(f"| {catalogue.METHODS[name]} " in table for name in methods.CLASSES)
    assert "| MoASE++ (stable, ours) " in table and "| D-Align (stable, ours) " in table
    for name, method in (
        ("source", trained_vit()),
        ("moasepp", MoASEPP(trained_vit(), precision="fp32")),
        ("dalign", d_align.DAlign(trained_vit(), precision="fp32")),
    ):
        for column in found[name]["columns"]:
            wrong = [(method(x).argmax(1) != y).sum().item() for x, y in batches(column["domain"])]
            assert column["score"] == pytest.approx(100 * sum(wrong) / 48)
    assert found["source"]["versions"]["timm"] == timm.__version__
    assert not found["moase"]["config"]["opd"]


@pytest.mark.parametrize("stream", ["reset", "episodic", "mixed", "sorted"])
def test_the_stream_changes_the_method_but_not_the_source(run, stream):
    for out, more in (("a", []), ("b", ["--stream", stream, "--order", "3"])):
        run("--method", "tent", "--set", "lr=0.1", "--out", out, "--predictions", *more)
    by_domain = [{c["domain"]: c["score"] for c in results(out)[0]["columns"]} for out in "ab"]
    tent = [sorted(next(Path(out).glob("tent*.csv")).read_text().splitlines()) for out in "ab"]
    assert by_domain[0] == by_domain[1]
    assert tent[0] != tent[1] and len(tent[0]) == len(tent[1]) == 1 + 96


def test_a_label_shift_is_scored_and_named(run, capsys):
    run(*SOURCE, "--label-shift", "subset:2", "--predictions")
    rows = list(csv.DictReader(next(Path("results").glob("*.csv")).read_text().splitlines()))
    assert len({row["label"] for row in rows}) == 2
    assert sum(count for _, count, _ in results()[0]["protocol"]["domains"]) == len(rows)
    assert "label shift subset 2" in capsys.readouterr().out


def test_the_probe_disturbs_nothing_and_freezing_stops_learning(run, capsys):
    for out, more in (
        ("a", []),
        ("b", ["--probe", "domains/fog.npz"]),
        ("c", ["--adapt-on", "1"]),
        ("d", ["--only", "snow"]),
    ):
        run("--save", "--out", out, *more)
    a, b, c, d = (saved(out)["state"] for out in "abcd")
    assert same(a, b) and same(c, d) and not same(a, c)
    assert "Clean |" in capsys.readouterr().out


def test_a_saved_model_loads_with_only_the_method_file(run):
    run("--save")
    loaded, direct = (MoASEPP(trained_vit(), **saved("results")["config"]) for _ in range(2))
    loaded.load_state_dict(saved("results")["state"])
    for x, _ in batches("snow") + batches("fog"):
        direct(x)
    assert torch.equal(loaded.predict(x), direct.predict(x))


@pytest.mark.parametrize("method", ["moasepp", "dalign"])
@pytest.mark.parametrize("killed", [False, True])
def test_resume_is_bit_for_bit(run, refused, monkeypatch, method, killed):
    more = ["--method", method, "--stream", "mixed"]
    run(*more, "--save", "--predictions", "--out", "whole")
    add, calls = scoring.Tally.add, []

    def interrupt(*arguments):
        add(*arguments)
        calls.append(1)
        if len(calls) == 10:  # the source took six batches
            if killed:
                raise SystemExit  # after the batch was counted, before the state was saved
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(scoring.Tally, "add", interrupt)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0 if killed else 30)
    monkeypatch.setattr(loop, "SAVE_SHARE", 1e9)
    with pytest.raises(SystemExit):
        run(*more, "--save", "--predictions")
    assert "this command changes rounds" in refused(*more, "--resume", "--rounds", "2")
    run(*more, "--save", "--predictions", "--resume")
    assert len(calls) == 12 + killed and not list(Path("results").glob("*.state"))
    assert same(saved("whole", method), saved("results", method))
    for whole in Path("whole").glob("*.csv"):
        assert whole.read_text() == Path("results", whole.name).read_text()
    for resumed, whole in zip(results(), results("whole"), strict=True):
        assert (resumed["columns"], resumed["curve"]) == (whole["columns"], whole["curve"])


def test_an_unfinished_run_of_format_1_is_left_alone(run, refused):
    Path("results").mkdir()
    spec = json.loads((ROOT / "tests/format1/result.json").read_text())
    torch.save(
        {"format": 1, "spec": spec, "done": 1}, old := Path("results/dalign-0123456789.state")
    )
    assert "release 0.1" in refused("--method", "dalign", "--resume")
    run("--method", "dalign")
    assert old.exists() and [c["images"] for c in results()[1]["columns"]] == [48, 48]


def test_a_sweep_skips_finished_runs_and_never_rewrites_them(run, capsys):
    run("--method", "tent")
    before = {path: path.read_bytes() for path in Path("results").glob("*.json")}
    run("--method", "tent", "--seed", "1", "2", "--order", "0", "1", "--set", "lr=1e-3", "lr=0.1")
    printed = capsys.readouterr()
    assert len(results()) == 2 * (1 + 2 * 2) and printed.err.count("reusing") == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    assert printed.out.count("Tent (lr=0.1), 2 seeds") == 2


def test_two_ranks_and_the_stored_command_give_the_same_results(run, flags):
    more = ["--method", "dalign", "moasepp"]
    Path("model.py").write_text(
        "import torch\ndef build(): return torch.load('m.pt', weights_only=False)"
    )
    torch.save(trained_vit(), "m.pt")
    run(*more, "--out", "it's here")
    first = results("it's here")
    Path("it's here").rename("moved")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    printed, errors = child(
        sys.executable, *torchrun, eval_own.__file__, *flags, *more
    ).communicate()
    assert printed.count("| Source") == 1, errors
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        first[0]["command"], shell=True, check=True, cwd="/", env=os.environ | {"PATH": path}
    )
    for folder in ("results", "it's here"):
        assert list(map(scores, results(folder))) == list(map(scores, first))


@pytest.mark.parametrize("grid", catalogue.GRIDS)
def test_every_ablation_gives_distinct_valid_configs(grid):
    rows, recipe = catalogue.GRIDS[grid], "stable" if "stable" in grid else "paper"
    runs = methods.plan(methods.Sweep(rows, torch.device("cpu"), recipe), "cifar100")
    assert len({(run.kind, run.config) for run in runs}) == 1 + len(set(map(repr, rows)))


def test_the_clock_waits_for_an_accelerator(monkeypatch):
    events = []
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    monkeypatch.setattr(devices.time, "perf_counter", lambda: events.append("read"))
    devices.clock(gpu := torch.device("cuda:1")), devices.clock(torch.device("cpu"))
    monkeypatch.undo()
    assert events == [gpu, "read", "read"]


def test_miou_equals_scikit_learns():
    rng = torch.Generator().manual_seed(0)
    predicted, labels = torch.randint(5, (2, 3, 9, 9), generator=rng)
    labels[labels == 4], predicted[:, 0] = 255, 5  # class 4 is only predicted; class 6 never occurs
    counts = sum(scoring.count(p[None], y[None], 7) for p, y in zip(predicted, labels, strict=True))
    ours = scoring.summarise(counts, "mIoU")
    theirs = 100 * jaccard_score(labels[labels != 255], predicted[labels != 255], average=None)
    assert ours["iou"] == pytest.approx([*theirs, None])
    assert ours["score"] == pytest.approx(theirs.mean())


def test_unlabelled_images_get_predictions(model):
    images, _ = arrays(8)
    for i, image in enumerate(images):
        write_image(f"photos/=night/{i}.png", image)
    eval_own.main(["photos", *model, *SOURCE, "--precision", "fp32"])
    rows = list(csv.DictReader(next(Path("results").glob("*.csv")).read_text().splitlines()))
    expected = trained_vit()(inputs(images)).argmax(1).tolist()
    assert [int(row["prediction"]) for row in rows] == expected
    assert rows[3]["image"] == "'=night/3.png" and scores(results()[0]) == [None]


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--set", "rnak=3"], "--set rnak: no chosen method has this setting"),
        (["--set", "lr=fast"], "lr"),
        (["--set", "rank=big"], "rank"),
        (["--images", "49"], "49 images were asked for, but snow has only 48"),
        (["--only", "rain"], "no domain rain"),
        (["--device", "abacus"], "cannot use the device abacus"),
        (["--stream", "gradual"], "no severities"),
        (["--severity", "5"], "no severities"),
        (["--adapt-on", "2"], "at least one"),
        (["--label-shift", "subset:99"], "subset of 99 classes"),
        (["--reset-alignment"], "applies to dalign"),
        (["--size", "24"], "24"),
    ],
)
def test_bad_flags_fail_before_any_work(refused, more, cause):
    assert cause in refused(*more) and not results()


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--set", "lr"], "KEY=VALUE"),
        (["--label-shift", "subset"], "subset:CLASSES"),
        (["--label-shift", "dirichlet", "--stream", "mixed"], "would undo"),
        (["--severity", "2", "--stream", "gradual"], "every severity"),
        (["--reset-alignment", "--stream", "reset"], "nothing to do"),
    ],
)
def test_flags_that_contradict_are_refused(run, more, cause, capsys):
    with pytest.raises(SystemExit):
        run(*more)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "script, shown, absent",
    [
        ("cifar --preset paper --dataset cifar100", "(default: 40, tent 50,", "--ids"),
        ("imagenet", "(default: up to 300)", "--train"),
        ("acdc --preset paper", "passes of it (default: 3)", "dalign"),
        ("clip --preset paper", "(default: fp32)", "--checkpoint"),
        ("own", "(default: 32)", "--download"),
    ],
)
def test_help_shows_what_applies_and_needs_no_torch(script, shown, absent):
    name, *flags = script.split()
    program = f"import sys; sys.modules['torch'] = None; import eval_{name}; eval_{name}.main()"
    printed, errors = child(sys.executable, "-c", program, *flags, "--help").communicate()
    assert shown in " ".join(printed.split()) and absent not in printed, errors

"""The run loop and sweeps, through eval_cifar.py."""

import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import eval_cifar
from ctta_eval import analysis, catalogue, loop, runs, sweep
from moase_pp import MoASEPP
from tests.conftest import failure, results, tiny_state, write_npz
from tests.helpers import same

LEARN = ["--set", "skew_limit=0"]  # a random model earns no trust


def tiny_model():
    model = timm.create_model("test_vit", img_size=32, num_classes=10).eval()
    model.load_state_dict(tiny_state())
    return model


def batches(name):
    with np.load(f"domains/{name}.npz") as file:
        x = torch.from_numpy(file["images"]).permute(0, 3, 1, 2).contiguous() / 255
        return zip(
            ((x - 0.5) / 0.5).split(8), torch.from_numpy(file["labels"]).split(8), strict=True
        )


def scores(result):
    return [column["score"] for column in result["columns"]]


def test_every_method_runs_and_the_scores_equal_a_plain_loop(run, capsys):
    run("--method", *catalogue.METHODS, *LEARN, "confidence=0")
    table, found = capsys.readouterr().out, {r["method"]: r for r in results()}
    assert all(f"| {name} " in table for name in catalogue.METHODS)
    for name, method in (
        ("source", tiny_model()),
        ("moasepp", MoASEPP(tiny_model(), precision="fp32", skew_limit=0)),
    ):
        wrong = [
            sum((method(x).argmax(1) != y).sum().item() for x, y in batches(d))
            for d in ("snow", "fog")
        ]
        assert scores(found[name]) == pytest.approx([100 * w / 24 for w in wrong])
    assert found["source"]["versions"]["timm"] == timm.__version__
    assert found["moasepp"]["recipe"] == "stable" and not found["moase"]["config"]["opd"]


@pytest.mark.parametrize("stream", ["reset", "episodic", "mixed", "sorted"])
def test_the_stream_changes_the_method_but_not_the_source(run, stream):
    for out, more in (("a", []), ("b", ["--stream", stream, "--order", "3"])):
        run("--method", "tent", "--set", "lr=0.1", "--out", out, "--predictions", *more)
    by_domain = [{c["domain"]: c["score"] for c in results(out)[0]["columns"]} for out in "ab"]
    tent = [sorted(next(Path(out).glob("tent*.csv")).read_text().splitlines()) for out in "ab"]
    assert (
        by_domain[0] == by_domain[1] and tent[0] != tent[1] and len(tent[0]) == len(tent[1]) == 49
    )


def test_the_probe_disturbs_nothing_and_freezing_stops_learning(run, capsys):
    for out, more in (
        ("a", []),
        ("b", ["--probe", "domains/fog.npz"]),
        ("c", ["--adapt-on", "1"]),
        ("d", ["--only", "snow"]),
    ):
        run(*LEARN, "--save", "--out", out, *more)
    a, b, c, d = (torch.load(next(Path(out).glob("moasepp*.pt")))["state"] for out in "abcd")
    assert same(a, b) and same(c, d) and not same(a, c)
    assert "clean |" in capsys.readouterr().out


def test_a_saved_model_loads_with_only_the_method_file(run):
    run(*LEARN, "--save")
    saved = torch.load(next(Path("results").glob("moasepp*.pt")), weights_only=True)
    loaded, direct = (MoASEPP(tiny_model(), **saved["config"]) for _ in range(2))
    loaded.load_state_dict(saved["state"])
    for x, _ in [*batches("snow"), *batches("fog")]:
        direct(x)
    assert torch.equal(loaded.predict(x), direct.predict(x))


@pytest.mark.parametrize("method", ["moasepp", "dalign"])
@pytest.mark.parametrize("killed", [False, True])
def test_resume_is_bit_for_bit(run, flags, monkeypatch, method, killed):
    more = ["--method", method, *LEARN, "--save", "--predictions", "--stream", "mixed"]
    run(*more, "--out", "whole")
    write_rows, calls = loop.write_rows, []

    def interrupt(*arguments):
        write_rows(*arguments)
        calls.append(1)
        if len(calls) == 8:  # the source took six batches
            if killed:
                raise SystemExit  # after the rows were written, before the state was
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(loop, "write_rows", interrupt)
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0 if killed else 30)
    with pytest.raises(SystemExit):
        run(*more)
    assert "this command changes rounds" in failure(
        eval_cifar.main, *flags, *more, "--resume", "--rounds", "2"
    )
    run(*more, "--resume")
    assert len(calls) < 14 and not list(Path("results").glob("*.state"))
    for whole in Path("whole").glob(f"{method}*"):
        resumed = Path("results", whole.name)
        if whole.suffix == ".pt":
            assert same(torch.load(whole), torch.load(resumed))
        assert whole.suffix != ".csv" or whole.read_text() == resumed.read_text()
    assert [(r["columns"], r["curve"]) for r in results()] == [
        (r["columns"], r["curve"]) for r in results("whole")
    ]


def test_a_sweep_skips_finished_runs_and_never_rewrites_them(run, capsys):
    run("--method", "tent")
    before = {path: path.read_bytes() for path in Path("results").iterdir()}
    run("--method", "tent", "--seed", "1", "2", "--order", "0", "1", "--set", "lr=1e-3", "lr=0.1")
    printed = capsys.readouterr()
    assert len(results()) == 2 * (1 + 2 * 2) and printed.err.count("reusing") == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    assert printed.out.count("tent (lr=0.1), 2 seeds") == 2


def test_two_ranks_give_the_results_of_one(run, flags):
    more = ["--method", "dalign", "moasepp", *LEARN]
    run(*more, "--out", "one")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        eval_cifar.__file__,
    ]
    done = subprocess.run([*command, *flags, *more], capture_output=True, text=True, timeout=150)
    assert done.stdout.count("| dalign") == done.stdout.count("| moasepp") == 1, done.stderr
    assert [r["columns"] for r in results()] == [r["columns"] for r in results("one")]


@pytest.mark.parametrize("grid", catalogue.GRIDS)
def test_every_ablation_gives_distinct_valid_configs(flags, grid, monkeypatch):
    monkeypatch.setattr(
        sweep,
        "main",
        lambda args, _: found.extend(runs.plan(args, "cifar100", torch.device("cpu"))),
    )
    found = []
    eval_cifar.main([*flags, "--grid", grid, "--recipe", "stable" if "stable" in grid else "paper"])
    assert len(found) == 1 + len({repr(entry) for entry in catalogue.GRIDS[grid]})


def test_collapse_is_reported(run, capsys):
    run("--method", "tent", "--set", "lr=1.0", "--rounds", "2")
    assert "collapsed" not in capsys.readouterr().err  # too few images to tell
    labels = torch.arange(40) % 10
    assert loop.collapsed(loop.count(0 * labels, labels, 10))
    assert not loop.collapsed(loop.count(0 * labels, 0 * labels, 10))
    write_npz("domains/fog.npz", 60)
    run("--method", "tent", "--set", "lr=1.0")
    assert "warning: tent (lr=1.0) collapsed to one class on fog" in capsys.readouterr().err


def test_miou_equals_scikit_learns():
    rng = torch.Generator().manual_seed(0)
    predicted, labels = torch.randint(5, (2, 3, 9, 9), generator=rng)
    labels[labels == 4], predicted[:, 0] = 255, 5  # class 4 is only predicted; class 6 never occurs
    ours = loop.summarise(
        sum(loop.count(p[None], y[None], 7) for p, y in zip(predicted, labels, strict=True)), "mIoU"
    )
    theirs = 100 * jaccard_score(labels[labels != 255], predicted[labels != 255], average=None)
    assert ours["iou"] == pytest.approx([*theirs, None]) and ours["score"] == pytest.approx(
        theirs.mean()
    )


def test_eq_26_and_27():
    a, b, labels = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([0, 0, 0, 1, 1, 2])
    p, q = a.softmax(1).mean(0), b.softmax(1).mean(0)
    js = sum((d * (2 * d / (p + q)).log()).sum() / 2 for d in (p, q))
    spread = [sum((f - g.mean(0)).norm() ** 2 for f in g) / len(g) for g in (a[:3], a[3:5])]
    assert analysis.js_divergence(a, b) == pytest.approx(js.item(), abs=1e-6)
    assert analysis.intra_class(a, labels) == pytest.approx(sum(spread).item() / 2)


def test_figures_are_drawn(run):
    run("--method", "moasepp", "dalign", "--figures", *LEARN)
    drawn = {path.stem.rpartition("-")[2] for path in Path("results").glob("figures-*/*.png")}
    assert drawn == {"curve", "cost", "shift", "routing", "cam", "bank", "masks"}


def test_unlabelled_images_get_predictions(flags, capsys):
    Path("photos/=night").mkdir(parents=True)
    for i, image in enumerate(np.load("domains/fog.npz")["images"][:8]):
        Image.fromarray(image).save(f"photos/=night/{i}.png")
    eval_cifar.main([*flags, "--domains", "photos", "--method", "source"])
    rows = list(csv.DictReader(next(Path("results").glob("*.csv")).read_text().splitlines()))
    assert [int(row["prediction"]) for row in rows] == tiny_model()(next(batches("fog"))[0]).argmax(
        1
    ).tolist()
    assert rows[3]["image"] == "'=night/3.png" and scores(results()[0]) == [None]


@pytest.mark.parametrize(
    "more, cause",
    [
        (["--set", "rnak=3"], "--set rnak: no chosen method has this setting"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--set", "lr=fast"], "lr must be a non-negative float"),
        (["--set", "rank=big"], "rank"),
        (["--images", "25"], "25 images were asked for, but snow has only 24"),
        (["--only", "rain"], "no domain rain"),
        (["--device", "abacus"], "cannot use the device abacus"),
        (["--stream", "gradual"], "no severities"),
        (["--adapt-on", "2"], "at least one"),
    ],
)
def test_bad_flags_fail_before_any_work(flags, more, cause):
    assert cause in failure(eval_cifar.main, *flags, *more) and not results()


def test_help_and_unknown_methods_need_no_torch():
    script = "import sys; sys.modules['torch'] = None; import eval_cifar; eval_cifar.main()"
    command, root = (
        [sys.executable, "-c", script, "--method", "moose"],
        Path(eval_cifar.__file__).parent,
    )
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "moose" in done.stderr

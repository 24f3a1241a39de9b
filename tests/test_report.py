"""Tables from result files, and that files of every released format still open."""

import copy
import csv
import json
from pathlib import Path

import pytest
import torch

from ctta_eval import report
from d_align import DAlign
from moase_pp import MoASEPP
from tests.conftest import failure
from tests.helpers import images, vit

RELEASED = Path(__file__).parent / "format1"


def result(method, seed, scores, name="fog", **protocol):
    made = copy.deepcopy(report.read(RELEASED / "result.json"))
    made |= {"method": method, "recipe": "published", "settings": {}}
    made["config"]["seed"] = seed
    made["protocol"] |= protocol
    for column, domain, score in zip(made["columns"], (name, "snow"), scores, strict=True):
        column |= {"domain": domain, "score": score}
    return made


def test_means_deviations_and_gains():
    runs = [result("tent", 1, [10, 20]), result("tent", 2, [14, 24]), result("source", 1, [30, 30])]
    assert list(csv.reader(report.render(runs, "csv").splitlines()))[1:] == [
        ["method", "fog", "snow", "mean", "gain"],
        ["source", "30.0", "30.0", "30.0", "+0.0"],
        ["tent, 2 seeds", "12.0", "22.0", "17.0 ± 2.8", "+13.0"],
    ]


def test_protocols_batch_sizes_and_edits_are_never_mixed():
    runs = [result("tent", 1, [1, 2]), result("tent", 2, [3, 4], stream="reset")]
    assert report.render(runs).count("| method") == 2
    for change, shown in (({"batch_size": 1}, "tent, batch size 1 "), ({"code": "ed"}, "code ed ")):
        assert shown in report.render([runs[0], result("tent", 2, [3, 4]) | change])


def test_quoted_rows_fill_the_columns_of_their_protocol():
    for key, adapt_on, metric, count in (
        ("cifar100", None, "error", 15), ("imagenet-c", 5, "error", 10), ("acdc", None, "mIoU", 4),
    ):  # fmt: skip
        protocol = {"published": key, "adapt_on": adapt_on, "metric": metric, "order": 0}
        rows = [(values, centre) for _, values, centre in report.published(protocol) if values]
        assert rows and not report.published(protocol | {"order": 1})
        assert all(len(values) == count for values, _ in rows)
        assert sum(map(float, rows[0][0])) / count == pytest.approx(float(rows[0][1]), abs=0.1)


@pytest.mark.parametrize(
    "style, expected",
    [
        ("markdown", r"=a\|\<b\>\[c\](d) \_e\_ 5% \\x"),
        ("latex", r"=a\textbar{}\textless{}b\textgreater{}{[}c](d) \_e\_ 5\% \textbackslash{}x"),
        ("csv", "'=a|<b>[c](d) _e_ 5% \\x"),
    ],
)
def test_names_stay_plain_text(style, expected):
    assert expected in report.render([result("tent", 1, [1, 2], r"=a|<b>[c](d) _e_ 5% \x")], style)


def test_format_1_results_open(capsys):
    (
        report.main([str(RELEASED), "--curve", "curve.png"]),
        report.main([str(RELEASED), "--view", "cost"]),
    )
    assert (
        capsys.readouterr().out.count("| dalign (stable") == 2 and Path("curve.png").stat().st_size
    )


@pytest.mark.parametrize("name, method", [("moasepp", MoASEPP), ("dalign", DAlign)])
def test_format_1_states_open(name, method):
    saved, model = torch.load(RELEASED / f"{name}.pt", weights_only=True), vit(depth=1)
    model.load_state_dict(torch.load(RELEASED / "source.pt", weights_only=True))
    tta = method(model, **saved["config"])
    tta.load_state_dict(saved["state"])
    torch.testing.assert_close(tta.predict(saved["input"]), saved["logits"], atol=1e-4, rtol=0)
    assert tta(images(4)).isfinite().all() and tta.steps == 4


def test_other_files_are_refused():
    for content, cause in (
        ("{", "not a result"),
        ("[]", "not written by"),
        (json.dumps({"format": 9}), "format 9"),
    ):
        Path("a.json").write_text(content)
        assert cause in failure(report.main, "a.json")

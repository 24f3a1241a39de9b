"""Tables from result files, and that files of every released format still open."""

import csv
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ctta_eval import report, results
from tests.conftest import failure

RELEASED = Path(__file__).parent / "format1"


def result(method, seed, scores, name="fog", **protocol):
    made = results.read(RELEASED / "result.json")
    made |= {"method": method, "recipe": "published", "settings": {}, "seed": seed}
    made["config"]["seed"] = seed
    made["protocol"] |= protocol
    for column, domain, score in zip(made["columns"], (name, "snow"), scores, strict=True):
        column |= {"domain": domain, "score": score}
    return made


def test_means_deviations_and_gains():
    runs = [result("tent", 1, [10, 20]), result("tent", 2, [14, 24]), result("source", 1, [30, 30])]
    assert list(csv.reader(report.render(runs, "csv").splitlines()))[1:] == [
        ["Method", "fog", "snow", "Mean", "Gain"],
        ["Source", "30.0", "30.0", "30.0", "+0.0"],
        ["Tent, 2 seeds", "12.0", "22.0", "17.0 ± 2.8", "+13.0"],
    ]


def test_protocols_batch_sizes_and_edits_are_never_mixed():
    runs = [result("tent", 1, [1, 2]), result("tent", 2, [3, 4], stream="reset")]
    assert report.render(runs).count("| Method") == 2
    for change, shown in (
        ({"batch_size": 1}, "Tent (batch size 1)"),
        ({"code": "ed"}, "Tent (code ed)"),
    ):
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


def test_the_stable_recipe_never_goes_by_the_papers_name():
    runs = [
        result(m, 1, [1, 2]) | {"recipe": r} for m in ("moasepp", "dalign") for r in results.RECIPES
    ]
    for run in runs:
        run["config"]["window"] = run["recipe"]
    assert [row[0] for row in report.domain_table(runs).rows] == [
        "MoASE++ (stable, ours)", "MoASE++ (paper)", "D-Align (stable, ours)", "D-Align (paper)",
    ]  # fmt: skip


@pytest.mark.parametrize(
    "metric, best",
    [("error", ["10.0", "5.0", "15.0", "+15.0"]), ("accuracy", ["30.0"] * 3 + ["+0.0"])],
)
def test_latex_sets_the_best_figure_of_each_column_in_bold(metric, best):
    rows = {"tent": [10, 20], "roid": [29, 5], "source": [30, 30], "oracle": [0, 99]}
    text = report.render([result(m, 1, s, metric=metric) for m, s in rows.items()], "latex")
    assert sorted(re.findall(r"\\textbf{(.*?)}", text)) == sorted(best)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_a_wide_latex_table_compiles_and_fits_the_page():
    runs = [result("tent", seed, [seed, 2], published="cifar10") for seed in (1, 2)]
    for run in runs:
        run["columns"] = [run["columns"][0] | {"domain": f"é_{i} & 5% <a>"} for i in range(15)]
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("a.tex").write_text(
        f"{preamble}\n{report.render(runs, 'latex')}\\end{{document}}", "utf-8"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "a.tex"], capture_output=True)
    assert done.returncode == 0 and b"Overfull" not in done.stdout and Path("a.pdf").exists()


def test_format_1_results_open_whole(capsys):
    old = json.loads((RELEASED / "result.json").read_text())
    new = results.read(RELEASED / "result.json")
    assert new["format"] == results.FORMAT and new["seed"] == 1
    for key in old.keys() - {"format", "protocol", "columns"}:
        assert new[key] == old[key]
    for before, after in zip(
        [old["protocol"], *old["columns"]], [new["protocol"], *new["columns"]], strict=True
    ):
        assert before.items() <= after.items()
    report.main([str(RELEASED), "--curve", "curve.png", "--format", "csv"])
    report.main([str(RELEASED), "--view", "cost", "--format", "csv"])
    printed = capsys.readouterr().out
    assert '"D-Align (stable, ours)",83.3,100.0,91.7,-' in printed
    assert '"D-Align (stable, ours)",91.7,0.3,0.9,0.8,6.9' in printed
    assert Path("curve.png").read_bytes().startswith(b"\x89PNG")


def test_other_files_are_refused():
    for content, cause in (
        ("{", "not a result"),
        ("[]", "not written by"),
        (json.dumps({"format": 9}), "format 9"),
    ):
        Path("a.json").write_text(content)
        assert cause in failure(report.main, "a.json")

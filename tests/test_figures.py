"""What each figure shows, against the results and against the models themselves."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from ctta_eval import analysis, figures, report
from ctta_eval.results import mean_score, read
from d_align import DAlign
from tests.conftest import inputs, trained_vit

NAMES = ["Source", "MoASE++ (stable, ours)", "D-Align (stable, ours, cora=True)"]


def test_eq_26_and_27():
    a, b, labels = torch.randn(6, 4), torch.randn(6, 4), torch.tensor([0, 0, 0, 1, 1, 2])
    p, q = a.softmax(1).mean(0), b.softmax(1).mean(0)
    js = sum((d * (2 * d / (p + q)).log()).sum() / 2 for d in (p, q))
    spread = [sum((f - g.mean(0)).norm() ** 2 for f in g) / len(g) for g in (a[:3], a[3:5])]
    assert analysis.js_divergence(a, b) == pytest.approx(js.item(), abs=1e-6)
    assert analysis.intra_class(a, labels) == pytest.approx(sum(spread).item() / 2)


def pictures(figure):
    """A gallery's images, by the title of their row."""
    rows = {}
    for axis in figure.axes:
        title = axis.get_ylabel() or next(reversed(rows))
        rows.setdefault(title, []).append(np.asarray(axis.images[0].get_array()))
    return {title: np.stack(images) for title, images in rows.items()}


def test_figures_are_drawn(run, monkeypatch):
    drawn = {}
    monkeypatch.setattr(
        figures, "save", lambda f, path: drawn.update({path.stem.split("-")[-1]: f})
    )
    run("--method", "moasepp", "dalign", "--figures", "--rounds", "2", "--set", "cora=True")
    assert drawn.keys() == {"curve", "cost", "shift", "routing", "cam", "bank", "masks"}
    found = [
        read(next(Path("results").glob(f"{m}-*.json"))) for m in ("source", "moasepp", "dalign")
    ]
    sets = [np.load(f"domains/{name}.npz") for name in ("snow", "fog")]
    x, labels = [inputs(s["images"]) for s in sets], [torch.from_numpy(s["labels"]) for s in sets]

    for name in ("curve", "cost", "shift"):
        figure = drawn[name]
        figure.draw_without_rendering()
        (legend,) = figure.legends
        box = legend.get_window_extent()
        assert [text.get_text() for text in legend.get_texts()] == NAMES
        assert box.x0 >= 0 and box.x1 <= figure.bbox.x1
        assert not any(box.overlaps(axis.get_tightbbox()) for axis in figure.axes)

    # The middle point of each domain is the mean of its three batches.
    (axis,) = drawn["curve"].axes
    assert [label.get_text() for label in axis.get_xticklabels()] == ["snow", "fog"] * 2
    for line, result in zip(axis.lines, found, strict=True):
        assert line.get_ydata()[1::3] == pytest.approx([c["score"] for c in result["columns"]])

    flops, _, trained = ([line.get_xydata()[0] for line in a.lines] for a in drawn["cost"].axes)
    assert np.allclose(trained, [[r["trained"] / 1e6, mean_score(r)] for r in found])
    assert 0 < flops[0][0] < flops[1][0] / 2

    with torch.no_grad():
        model = trained_vit()
        read_by_head = [model.forward_head(model.forward_features(i), pre_logits=True) for i in x]
    js, spread = (axis.lines[0].get_ydata() for axis in drawn["shift"].axes)
    assert js == pytest.approx([analysis.js_divergence(*read_by_head)], rel=1e-3)
    assert spread == pytest.approx(
        list(map(analysis.intra_class, read_by_head, labels, strict=True)), rel=1e-3
    )

    weights = np.asarray(drawn["routing"].axes[0].images[0].get_array())
    assert weights.shape == (found[1]["config"]["experts"], 2) and np.allclose(weights.sum(0), 1)

    saved = torch.load(found[2]["path"].with_suffix(".pt"))
    (tta := DAlign(trained_vit(), **saved["config"])).load_state_dict(saved["state"])
    dots = drawn["bank"].axes[0].collections[0]
    assert dots.get_array().tolist() == tta.bank.scores.isfinite().nonzero()[:, 0].tolist()

    examples = np.stack([sets[0]["images"][0], sets[1]["images"][1]]) / 255
    masks, cam = pictures(drawn["masks"]), pictures(drawn["cam"])
    assert np.allclose(masks.pop("image"), examples, atol=1e-6) and masks
    for title, views in masks.items():
        dropped = (views == 0).all(3)
        assert np.allclose(views[~dropped], examples[~dropped], atol=1e-6)
        assert dropped.mean() == pytest.approx(int(title.partition("%")[0]) / 100, abs=1 / 16)
    assert list(cam) == ["image", "source", "high experts", "low experts", "all experts"]
    heat = 2 * cam["source"] - examples  # spans the colour map, from dark blue to dark red
    for colour in ((0, 0, 0.5), (0.5, 0, 0)):
        assert np.isclose(heat, colour, atol=0.02).all(3).any((1, 2)).all()


def test_figures_are_redrawn_from_results_alone_as_png_and_pdf(run):
    run("--method", "tent", "--figures")
    for path in (*Path("results").glob("*.pt"), Path("model.py")):
        path.unlink()
    report.main(["results", "--figures", "again"])
    (first,) = Path("results").glob("figures-*")
    for name in ("curve", "cost", "shift"):
        assert Path(f"again/{name}.png").read_bytes() == (first / f"{name}.png").read_bytes()
        pdf = Path(f"again/{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and not re.search(rb"/Type3\b", pdf)

"""A label always means the model's class of that name, or the command is refused."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from timm.data import ImageNetInfo

import data
import eval_own
from ctta_eval import classes, models, readers
from tests.conftest import (
    BUILD,
    CLASSES,
    SOURCE,
    arrays,
    failure,
    plain_error,
    results,
    scores,
    tiny_flags,
    tiny_state,
    write_folder,
)  # fmt: skip
from tests.test_users_models import hub_vit

WORDS = ["truck", "sea lion", "bird", "apple", "dog", "cat", "ship", "emu", "fox", "ant"][:CLASSES]


def domain(names, labels=None):
    labels = np.arange(len(names)) if labels is None else np.array(labels)
    return readers.from_arrays("set", np.zeros((len(labels), 1, 1, 3), np.uint8), labels, names, "")


def matched(domains, own=(), count=None, vouched=False):
    found, _ = classes.match(domains, own, count or len(own), vouched)
    return [d.labels.tolist() for d in found]


@given(st.permutations(WORDS), st.permutations(WORDS), st.integers(1, CLASSES))
def test_names_decide_in_any_order_and_spelling(own, theirs, count):
    spelled = [name.title().replace(" ", "_") for name in theirs[:count]]
    assert matched([domain(spelled)], own) == [[own.index(name) for name in theirs[:count]]]


@pytest.mark.parametrize(
    "names",
    [
        ["class1", "class10", "class2"],
        ["1", "10", "2"],
        ["Truck", "airplane", "bird"],
        ["cat", "ant", "bee"],  # as an .npz stores them
    ],
)
def test_orders_that_disagree_are_refused_unless_the_model_has_names(names):
    with pytest.raises(ValueError, match="could come first; give --classes"):
        matched([domain(names)], count=3)
    assert matched([domain(names)], names[::-1]) == [[2, 1, 0]]


def test_what_does_not_fit_the_model_is_refused():
    for domains, own, count, cause in (
        ([domain(["ant", "bee"])], (), 3, "has 3 classes, the data 2"),
        ([domain(["ant", "cow"])], ["ant", "bee"], 2, "cow is not one of"),
        ([domain(["crane"])], ["crane", "crane"], 2, "crane is not one of"),
        ([domain((), [1, 2, 3])], (), 3, "has 3 classes, the data 4"),
        ([domain((), [0, 9])], (), 1000, "has 1000 classes, the data 10"),
    ):
        with pytest.raises(ValueError, match=f"{cause}.*--classes"):
            matched(domains, own, count)
    assert matched([domain((), [0, 9])], (), 1000, vouched=True) == [[0, 9]]


def test_domains_with_different_classes_share_one_numbering():
    assert matched([domain(["ant", "cow"]), domain(["bee", "cow"])], count=3) == [[0, 2], [1, 2]]
    assert matched([domain(["1", "0", "2"])], ["cow", "ant", "bee"]) == [[1, 0, 2]]
    for names in data.CIFAR_CLASSES.values():
        assert matched([domain(names)], count=len(names)) == [list(range(len(names)))]


def test_imagenets_classes_go_by_wnid_or_by_word():
    wnids = ImageNetInfo().label_names()
    assert matched([domain(["n15075141", "n01443537"])], count=1000) == [[999, 1]]
    assert matched([domain(["Goldfish", "toilet_paper", "n01440764"])], wnids) == [[1, 999, 0]]


def test_a_model_that_records_names_scores_the_same_on_any_layout(model, capsys):
    named = f"(model := copy.deepcopy(trained_vit())).classes = {WORDS}\n    return model"
    Path("model.py").write_text(BUILD.replace("return copy.deepcopy(trained_vit())", named))
    images, labels = arrays()
    write_folder("all/folder", [word.upper() for word in WORDS])
    np.savez("all/turned.npz", images=images, labels=CLASSES - 1 - labels, classes=WORDS[::-1])
    eval_own.main(["all", *model, *SOURCE, "--predictions"])
    assert scores(results()[0]) == pytest.approx([plain_error(images, labels)] * 2)
    assert plain_error(images, labels) < 30
    assert "matched by name: 0 TRUCK, 0 truck, 1 SEA LION" in capsys.readouterr().err
    rows = [row.split(",") for row in next(Path("results").glob("*.csv")).read_text().splitlines()]
    assert all(row[6] == WORDS[int(row[3])] for row in rows[1:])


def test_names_are_read_from_wherever_a_model_keeps_them():
    tiny_flags(3)
    for more in ({"classes": ["c", "a", "b"]}, {"class_to_idx": {"a": 1, "b": 2, "c": 0}}):
        torch.save({"model": tiny_state(3)} | more, "tiny.pt")
        choice = models.Choice("test_vit", Path("tiny.pt"), normalize="half")
        assert models.load(choice).names == ("c", "a", "b")
    model = hub_vit()
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("hub")
    model.save_pretrained("hub")
    assert models.load(models.Choice("hub")).names == ()  # LABEL_0 and so on say nothing
    model.config.id2label = {i: f"name {9 - i}" for i in range(model.config.num_labels)}
    model.save_pretrained("hub")
    assert models.load(models.Choice("hub")).names[:2] == ("name 9", "name 8")


def test_a_list_of_classes_must_be_as_long_as_the_head(flags):
    Path("names.txt").write_text("cat\ndog")
    assert "but 2 names" in failure(eval_own.main, *flags, "--classes", "names.txt")

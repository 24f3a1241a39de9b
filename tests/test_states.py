"""States that 0.1.1, 0.2.0 and 0.4.1 wrote open whole. Each file also holds what they predicted."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from d_align import DAlign
from moase_pp import MoASEPP
from tests.helpers import images, same, vit

RELEASED = Path(__file__).parent / "format1"


class Dense(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model.head(self.model.forward_features(x)[:, 1:]).mT.unflatten(2, (4, 4))


def opened(name, its_config=True, folder=RELEASED):
    saved, model = torch.load(folder / f"{name}.pt", weights_only=True), vit(depth=1)
    model.load_state_dict(torch.load(RELEASED / "source.pt", weights_only=True))
    method, model = (
        DAlign if "dalign" in name else MoASEPP,
        Dense(model) if "dense" in name else model,
    )
    tta = method(model, **saved["config"] if its_config else {})
    tta.load_state_dict(saved["state"])
    return tta, saved


@pytest.mark.parametrize("name", ["moasepp-paper", "dalign-paper", "moasepp-dense"])
def test_recipes_that_did_not_change_predict_the_same(name):
    tta, saved = opened(name)
    assert_close(tta.predict(saved["input"]), saved["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["moasepp-paper", "dalign-paper"])
def test_paper_recipes_continue_the_same(name):
    tta, saved = opened(name)
    tta(saved["input"])
    assert_close(tta(saved["input"]), saved["later"], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name, its_config",
    [("moasepp", True), ("dalign", True), ("moasepp-default", False), ("dalign-default", False)],
)
def test_stable_recipes_keep_their_weights_moments_bank_and_window(name, its_config):
    tta, saved = opened(name, its_config)
    old, new = saved["state"], tta.state_dict()
    assert same(new["weights"], old["weights"]) and same(new.get("bank"), old.get("bank"))
    assert same(new["optimizer"]["state"], old["optimizer"]["state"])
    window = old["recent"] if "recent" in old else old["target"][1]
    assert_close(new["memory"]["recent"].log_softmax(1), window.log_softmax(1))
    assert tta.predict(saved["input"]).isfinite().all()
    assert tta(images(20)).isfinite().all() and tta.steps == old["steps"] + 1
    assert not same(tta.state_dict()["weights"], old["weights"])


@pytest.mark.parametrize("name", ["moasepp", "dalign", "moasepp-looks", "dalign-looks"])
def test_states_without_looks_history_or_a_spell_predict_the_same_and_go_on(name):
    tta, saved = opened(name, folder=RELEASED.with_name("format2"))
    new, old = tta.state_dict(), saved["state"]
    assert new.pop("age") == 0
    assert same(new.pop("optimizer")["state"], old.pop("optimizer")["state"]) and same(new, old)
    assert_close(tta.predict(saved["input"]), saved["logits"], atol=1e-4, rtol=0)
    assert [*tta.estimates] == ["shift", "skew"]
    assert tta(images(20)).isfinite().all()
    assert [*tta.estimates] == ["shift", "skew", "many", "sight"]
    assert tta(images(20, seed=1)).isfinite().all() and "trust" in tta.state_dict()["memory"]
    assert not same(tta.state_dict()["weights"], old["weights"])


@pytest.mark.parametrize("name", ["moasepp-looks", "dalign-looks"])
@pytest.mark.parametrize("contrast, age", [(1, 60), (0.3, 20)])
def test_looks_without_brightness_and_texture_still_tell_a_change(name, contrast, age):
    tta, saved = opened(name, folder=RELEASED.with_name("format2"))
    tta.stabiliser.age = 40
    tta(contrast * images(20, seed=9))
    state = tta.state_dict()
    assert state["age"] == age
    assert same(state["memory"]["looks"][:40, 2:], saved["state"]["memory"]["looks"])

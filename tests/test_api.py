"""The promises that every method makes, whatever it computes."""

import copy
import io
import math

import pytest
import timm
import torch
import transformers
from timm.models.vision_transformer_sam import VisionTransformerSAM
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import d_align
import moase_pp
from ctta_eval.baselines.base import Source
from ctta_eval.baselines.cotta import CoTTA
from ctta_eval.baselines.rem import REM
from ctta_eval.baselines.roid import ROID
from ctta_eval.baselines.tent import Tent
from ctta_eval.baselines.vida import ViDA
from d_align import CorA, DAlign
from moase_pp import MoASEPP
from tests.helpers import images, same, vit

OURS = {
    "moasepp": lambda m, **k: MoASEPP(m, skew_limit=5, **k),  # a random model earns no trust
    "moasepp-paper": lambda m, **k: MoASEPP(m, moase_pp.Config.paper("cifar10"), **k),
    "moase-paper": lambda m, **k: MoASEPP(
        m, moase_pp.Config.paper("cifar10"), opd=False, proximal=0.5, **k
    ),
    "dalign": lambda m, **k: DAlign(m, skew_limit=5, bank_size=1, **k),
    "dalign-paper": lambda m, **k: DAlign(m, d_align.Config.paper("imagenet"), bank_ready=0.2, **k),
    "cora": lambda m, **k: CorA(m, skew_limit=5, bank_size=1, **k),
}
ALL = OURS | {
    "tent": Tent,
    "cotta": lambda m, **k: CoTTA(m, views=2, **k),
    "vida": lambda m, **k: ViDA(m, views=2, **k),
    "rem": REM,
    "roid": ROID,
}
every = pytest.mark.parametrize("make", ALL.values(), ids=ALL)
ours = pytest.mark.parametrize("make", OURS.values(), ids=OURS)


def play(tta, seeds, size=6):
    return [tta(images(size, seed)) for seed in seeds]


@every
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reset_predict_and_saved_state_are_exact(make, precision):
    tta = make(vit(), precision=precision)
    start, first = tta.state_dict(), play(tta, range(3))
    torch.save(state := tta.state_dict(), file := io.BytesIO())
    moved = not same(tta.predict(images(6)), make(vit(), precision=precision).predict(images(6)))
    assert moved or precision == "bf16"  # three steps of a slow teacher can vanish in rounding
    assert same(tta.state_dict(), state)
    rest = play(tta, range(3, 5))
    other = make(vit(), precision=precision)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same(play(other, range(3, 5)), rest)
    for _ in range(2):  # loading must not tie the state to the method
        tta.load_state_dict(state)
        assert same(play(tta, range(3, 5)), rest)
    tta.reset()
    assert same(tta.state_dict(), start) and same(play(tta, range(3)), first)
    assert all(p.dtype == torch.float32 for p in tta.parameters() if p.requires_grad)


@every
@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_model_input_modes_and_random_state_do_not_matter(make, mode):
    model = vit(drop_path_rate=0.5, proj_drop_rate=0.5)
    expected = play(make(model), range(3))
    torch.manual_seed(99)
    weights, state = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    with mode():
        tta, x = make(model).train(), images(6)
        assert same([tta(x), *play(tta, [1, 2])], expected)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, images(6))
    assert model.training and same(model.state_dict(), weights)
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert not any(logits.requires_grad for logits in expected)


@pytest.mark.parametrize("make", [MoASEPP, DAlign, CorA, Source, Tent, REM, ViDA])
def test_the_first_prediction_is_the_sources(make):
    model = vit()
    assert_close(make(model, precision="fp32")(images(80)), model(images(80)))


@every
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_batch_changes_nothing(make, bad):
    tta, x = make(vit()), images(6)
    x[2, 0, 0, 0] = bad
    for _ in range(2):  # at the start, and under way
        state = tta.state_dict()
        assert tta(x)[[0, 1, 3, 4, 5]].isfinite().all() and same(tta.state_dict(), state)
        play(tta, range(2))
    untouched = make(vit())
    assert same(play(untouched, [0, 1, 0, 1, 2])[-1:], play(tta, [2]))


@every
def test_any_batch_size_at_any_time(make):
    tta = make(vit())
    for size in (0, 1, 1, 7, 0, 150, 1):
        logits = tta(images(size, size))
        assert logits.shape == (size, 5) and logits.isfinite().all()


@ours
def test_state_does_not_grow_and_the_wrapper_can_be_copied(make):
    def size():
        torch.save(tta.state_dict(), file := io.BytesIO())
        return file.tell()

    tta = make(vit())
    play(tta, range(4), 50)
    early = size()
    play(tta, range(36), 50)
    assert size() == pytest.approx(early, abs=100)
    assert same(play(copy.deepcopy(tta), range(2)), play(tta, range(2)))


@ours
def test_at_most_one_value_a_step_leaves_the_device(make):
    class Syncs(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in (
                "item",
                "tolist",
                "__bool__",
                "__float__",
                "__int__",
                "nonzero",
                "cpu",
            ):
                seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    tta, seen = make(vit()), []
    play(tta, range(2))
    with Syncs():
        play(tta, [2])
    assert seen == ["tolist"]


@pytest.mark.parametrize("name", ["moasepp", "moasepp-paper", "dalign", "dalign-paper"])
def test_the_model_compiles_without_graph_breaks(name, monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend="eager", fullgraph=True))
    torch.compiler.reset()
    compiled, plain = (
        OURS[name](vit(depth=1), compile=flag, precision="fp32") for flag in (True, False)
    )
    assert same(play(compiled, range(3)), play(plain, range(3)), atol=1e-4)


def hub_vit():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32,
        image_size=32, patch_size=8, num_labels=5, initializer_range=0.3,
    )  # fmt: skip
    return transformers.ViTForImageClassification(config)


def segformer():
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8,
        sr_ratios=[2, 2, 1, 1], num_labels=5, initializer_range=0.3,
    )  # fmt: skip
    return transformers.SegformerForSemanticSegmentation(config)


class Sam(VisionTransformerSAM):
    """Tokens (B, H, W, D) and windowed attention; its neck serves as a dense head."""

    def __init__(self):
        super().__init__(32, 8, embed_dim=16, depth=2, num_heads=2, window_size=2, neck_chans=5)

    forward = VisionTransformerSAM.forward_features


def swin():
    options = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=32, num_classes=5, **options)


def resnet():
    return timm.create_model("test_resnet", num_classes=5)


def any_size():
    return vit(dynamic_img_size=True)


@pytest.mark.parametrize(
    "method, build, size",
    [
        *((MoASEPP, build, (32, 32)) for build in (hub_vit, swin, Sam)),
        *((method, segformer, (64, 96)) for method in (MoASEPP, Tent)),
        *((method, any_size, (24, 40)) for method in (MoASEPP, DAlign)),
        (DAlign, hub_vit, (32, 32)),
        (lambda m, **k: CorA(m, fr=False, bank_size=1, **k), resnet, (32, 32)),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stock_models_adapt(method, build, size, precision):
    torch.manual_seed(0)
    model, x = build().eval(), images(4, size=size)
    expected = getattr(output := model(x), "logits", output)
    tta = method(model, precision=precision, **({} if method is Tent else {"skew_limit": 0}))
    start = tta.predict(x)
    if precision == "fp32" and method is not Tent:  # Tent switches batch norms to the batch
        assert_close(start, expected)
    for seed in range(3):
        assert tta(images(4, seed, size)).shape == expected.shape
    assert tta.predict(x).isfinite().all() and not torch.equal(tta.predict(x), start)


@pytest.mark.parametrize(
    "attempt, cause",
    [
        (lambda: MoASEPP(resnet()), "no transformer blocks"),
        (lambda: DAlign(resnet()), "class token"),
        (lambda: DAlign(vit(class_token=False, global_pool="avg")), "class token"),
        (lambda: DAlign(vit(), align_prompt=True), "second_pass"),
        (lambda: DAlign(vit(), masks=0.1), "masks must be"),
        (lambda: MoASEPP(vit(), sdd="tokens"), "sdd must be one of"),
        (lambda: MoASEPP(vit(), lr="high"), "lr must be"),
        (lambda: MoASEPP(vit(), rank=(1, 2)), "do not fit 4 experts"),
        (lambda: MoASEPP(vit(), rnak=3), "rnak"),
        (lambda: Tent(vit(), precision="fp16"), "precision must be"),
        (lambda: moase_pp.Config.paper("mnist"), "choose from cifar10"),
        (lambda: MoASEPP(vit())(images(1)[0]), "expected float images"),
        (lambda: DAlign(vit())(images(1).byte()), "expected float images"),
        (
            lambda: MoASEPP(vit()).load_state_dict(MoASEPP(vit(depth=1)).state_dict()),
            "another model",
        ),
    ],
)
def test_misuse_names_the_cause(attempt, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        attempt()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every
def test_cuda_agrees_with_the_cpu(make):
    tta, x = make(vit().cuda(), precision="fp32"), images(6)
    assert_close(tta.predict(x.cuda()).cpu(), vit()(x), atol=0.02, rtol=0)
    assert all(tta(images(6, seed).cuda()).isfinite().all() for seed in range(3))

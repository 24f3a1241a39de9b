"""The promises that every method makes, whatever it computes."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import timm
import torch
from torch import nn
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
from moase_pp import Correction, MoASEPP
from tests.helpers import fogged, images, same, shapes, trained_vit, vit

OURS = {
    "moasepp": MoASEPP,
    "moasepp-paper": lambda m, **k: MoASEPP(m, moase_pp.Config.paper("cifar10"), **k),
    "moase-paper": lambda m, **k: MoASEPP(m, moase_pp.Config.moase("cifar10"), **k),
    "correction": Correction,
    "dalign": DAlign,
    "dalign-whole": lambda m, **k: DAlign(m, cora=True, fr=True, image_prompt=True, **k),
    "dalign-paper": lambda m, **k: DAlign(m, d_align.Config.paper("imagenet"), bank_ready=0.2, **k),
    "cora": CorA,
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


def scenes(count, seed=0):
    return fogged(shapes(count, seed)[0], 0.5)


def play(tta, seeds, size=12):
    return [tta(scenes(size, seed)) for seed in seeds]


@every
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_reset_predict_and_saved_state_are_exact(make, precision):
    tta = make(trained_vit(), precision=precision)
    start, first = tta.state_dict(), play(tta, range(3))
    torch.save(state := tta.state_dict(), file := io.BytesIO())
    tta.predict(scenes(6))
    assert same(tta.state_dict(), state)
    rest = play(tta, range(3, 5))
    other = make(trained_vit(), precision=precision)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert same(play(other, range(3, 5)), rest)
    for _ in range(2):  # loading must not tie the state to the method
        tta.load_state_dict(state)
        assert same(play(tta, range(3, 5)), rest)
    tta.reset()
    assert same(tta.state_dict(), start) and same(play(tta, range(3)), first)
    assert all(p.dtype == torch.float32 for p in tta.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("correction", "cora")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_weights_move(name, precision):
    tta = ALL[name](trained_vit(), precision=precision)
    trained = [p for p in tta.parameters() if p.requires_grad]
    before = copy.deepcopy(trained)
    play(tta, range(3))
    assert not same(trained, before)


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
        tta, x = make(model).train(), scenes(12)
        assert same([tta(x), *play(tta, [1, 2])], expected)
    assert torch.equal(state, torch.get_rng_state()) and torch.equal(x, scenes(12))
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
    tta, x = make(trained_vit()), scenes(6)
    x[2, 0, 0, 0] = bad
    for _ in range(2):  # at the start, and under way
        state = tta.state_dict()
        assert tta(x)[[0, 1, 3, 4, 5]].isfinite().all() and same(tta.state_dict(), state)
        play(tta, range(2))
    untouched = make(trained_vit())
    assert same(play(untouched, [0, 1, 0, 1, 2])[-1:], play(tta, [2]))


@every
def test_any_batch_size_at_any_time(make):
    tta = make(trained_vit())
    for size in (0, 1, 1, 7, 0, 150, 1):
        logits = tta(images(size, size))
        assert logits.shape == (size, 5) and logits.isfinite().all()


@ours
def test_state_does_not_grow_and_the_wrapper_can_be_copied(make):
    def size():
        torch.save(tta.state_dict(), file := io.BytesIO())
        return file.tell()

    tta = make(trained_vit())
    play(tta, range(12), 50)  # which fills the prototypes' sample
    early = size()
    play(tta, range(36), 50)
    assert size() == pytest.approx(early, abs=100)
    twins = copy.deepcopy(tta), pickle.loads(pickle.dumps(tta))
    runs = [play(twin, range(3), 20) for twin in (*twins, tta)]
    assert same(runs[0], runs[2]) and same(runs[1], runs[2])


@ours
def test_the_wrapper_is_a_torch_module(make):
    parent, other = (nn.Sequential(nn.Identity(), make(trained_vit())) for _ in range(2))
    play(parent, range(3))
    other.load_state_dict(parent.state_dict())
    other.to("cpu").float()
    assert same(play(other, range(3, 6)), play(parent, range(3, 6)))


@ours
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_exported_module_is_frozen_and_gives_predicts_logits(make, precision):
    tta, x = make(trained_vit(), precision=precision), scenes(4)
    play(tta, range(3), 20)
    frozen, expected = tta.export(), tta.predict(x)
    play(tta, [3], 20)
    assert not any(p.requires_grad for p in frozen.parameters())
    assert_close(frozen(x), expected)
    assert_close(torch.export.export(frozen, (x,)).module()(x), expected)


@ours
def test_only_a_few_values_a_step_leave_the_device(make):
    reads = "item", "tolist", "__bool__", "__float__", "__int__", "nonzero", "cpu"

    class Syncs(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in reads:
                seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    tta, seen = make(trained_vit()), []
    play(tta, range(2), 20)
    with Syncs():
        play(tta, [2], 20)
    assert 0 < len(seen) <= (4 if tta.stabiliser else 1)  # is it finite; the shift and the skew


@pytest.mark.parametrize("name", ["moasepp", "moasepp-paper", "dalign", "dalign-paper"])
def test_the_compiled_model_gives_the_same_logits(name, monkeypatch):
    whole = name != "moasepp"  # its masked view draws from a generator, which splits the graph
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", partial(compile_, backend="eager", fullgraph=whole))
    torch.compiler.reset()
    compiled, plain = (OURS[name](vit(depth=1), precision="fp32") for _ in range(2))
    for part in ("network.model",) if "dalign" in name else ("student", "teacher"):
        compiled.get_submodule(part).compile(dynamic=False)
    assert same(play(compiled, range(3)), play(plain, range(3)), atol=1e-4)


@every
def test_a_saved_config_loads_with_the_compile_field_of_earlier_releases(make):
    assert make(vit(), compile=False).config == make(vit()).config


def resnet():
    return timm.create_model("test_resnet", num_classes=5)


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
        (lambda: DAlign(vit()).predict(images(1).byte()), "expected float images"),
        (lambda: MoASEPP(vit()).predict(images(1).byte()), "expected float images"),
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
@pytest.mark.parametrize(
    "make",
    [  # these draw no random numbers, which differ between devices
        lambda m: MoASEPP(m, precision="fp32", skew_limit=0, mask=0),
        lambda m: DAlign(m, precision="fp32", skew_limit=0),
        lambda m: OURS["dalign-paper"](m, precision="fp32"),
        lambda m: OURS["moase-paper"](m, precision="fp32", restore=0, tie_break=0.05, ema=0.5),
    ],
)
def test_cuda_adapts_as_the_cpu_does(make, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu, on_gpu = make(trained_vit()), make(trained_vit()).cuda()
    for seed in range(4):
        x = scenes(32, seed)
        assert_close(on_gpu(x.cuda()).cpu(), on_cpu(x), atol=0.02, rtol=0)
    assert (on_cpu.predict(x) - trained_vit()(x)).abs().max() > 0.1

"""Both method files take models as their libraries and their users build them."""

import math
from functools import partial

import pytest
import timm
import torch
import torchvision
import transformers
from timm.models.beit import Beit
from timm.models.eva import Eva
from timm.models.vision_transformer_sam import VisionTransformerSAM
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import d_align
import moase_pp
from ctta_eval.baselines.tent import Tent
from d_align import CorA, DAlign
from moase_pp import MoASEPP
from tests.helpers import fogged, images, same, shapes, trained_vit, vit

SMALL = {"img_size": 32, "patch_size": 8, "num_classes": 5, "embed_dim": 16, "depth": 2}
RECIPES = {
    "moasepp": MoASEPP,
    "dalign": DAlign,
    "dalign-cora": lambda m, **k: DAlign(m, cora=True, **k),
    "moasepp-paper": lambda m, **k: MoASEPP(m, moase_pp.Config.paper("imagenet"), ema=0.5, **k),
    "dalign-paper": lambda m, **k: DAlign(m, d_align.Config.paper("imagenet"), bank_ready=0.2, **k),
}
recipes = pytest.mark.parametrize("make", RECIPES.values(), ids=RECIPES)


def hub_vit():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32,
        image_size=32, patch_size=8, num_labels=5,
    )  # fmt: skip
    return transformers.ViTForImageClassification(config)


def segformer():
    config = transformers.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, decoder_hidden_size=8,
        sr_ratios=[2, 2, 1, 1], num_labels=5,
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


def torchvision_vit():
    return torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5)


def beit():
    return Beit(**SMALL, num_heads=2, use_rel_pos_bias=True, use_abs_pos_emb=False)


def eva():
    return Eva(**SMALL, num_heads=2, use_rot_pos_emb=True, swiglu_mlp=True)


@pytest.mark.parametrize(
    "method, build, size",
    [
        *((MoASEPP, build, (32, 32)) for build in (swin, Sam)),
        *((method, segformer, (64, 96)) for method in (MoASEPP, Tent)),
        *((method, any_size, (24, 40)) for method in (MoASEPP, DAlign)),
        *(
            (method, build, (32, 32))
            for method in RECIPES.values()
            for build in (hub_vit, torchvision_vit, beit, eva)
        ),
        (CorA, resnet, (32, 32)),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stock_models_adapt(method, build, size, precision):
    torch.manual_seed(0)
    model, x = build().eval(), images(4, size=size)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.3)
    expected = getattr(output := model(x), "logits", output)
    tta = method(model, precision=precision)
    start, trained = tta.predict(x), [p for p in tta.parameters() if p.requires_grad]
    before = [p.detach().clone() for p in trained]
    if precision == "fp32":
        assert_close(start, expected, atol=1e-4, rtol=1e-4)
    for seed in range(3):
        assert tta(images(16, seed, size)).shape[1:] == expected.shape[1:]
    assert tta.predict(x).isfinite().all() and not torch.equal(tta.predict(x), start)
    assert method is CorA or not same(trained, before)


@pytest.mark.parametrize("build", [swin, resnet, hub_vit, torchvision_vit, beit, eva])
def test_prototypes_read_the_heads_input(build):
    model, x = build().eval(), images(3, size=(32, 32))
    head = [m for m in model.modules() if isinstance(m, nn.Linear)][-1]
    nn.init.normal_(head.weight)
    logits, features = moase_pp.read(model, x, bf16=False)
    assert_close(head(features), logits)


def test_a_model_without_a_linear_head_is_corrected_without_prototypes():
    model = nn.Sequential(nn.Conv2d(3, 5, 16), nn.Flatten())
    ours, plain = (
        adapted(partial(moase_pp.Correction, prototypes=share), model) for share in (0.8, 0)
    )
    assert torch.equal(ours, plain)
    assert not torch.allclose(ours[:128], model(fogged(shapes(128, 7)[0], 0.5)), atol=0.01)


def post_norm():
    model = vit()
    layer = partial(nn.TransformerEncoderLayer, model.embed_dim, 2, 32, batch_first=True)
    model.blocks = nn.Sequential(layer(), layer())
    return model


@pytest.mark.parametrize(
    "build, saves",
    [
        *((build, True) for build in (vit, hub_vit, torchvision_vit)),
        *((build, False) for build in (swin, beit, eva, post_norm)),
        (partial(vit, global_pool="avg"), False),
        (partial(vit, global_pool="max"), False),
        (partial(vit, distilled=True), False),
    ],
)
def test_the_last_mlp_skips_patches_only_where_nothing_reads_them(build, saves, monkeypatch):
    monkeypatch.setattr(moase_pp.CpuKernels, "MIN_SIZE", 0)
    monkeypatch.setattr(moase_pp.CpuKernels, "AVX512", False)
    torch.manual_seed(0)
    model = MoASEPP(build(), moase_pp.Config.paper("cifar10"), precision="fp32").student
    weights = [nn.init.normal_(weight, std=0.3) for weight in model.parameters()]
    side = 32 if build in (hub_vit, torchvision_vit, swin, beit, eva) else 16
    x = images(4, size=(side, side))
    moase_pp.run(model, x, bf16=False)  # the trial
    results, work = [], []
    for run in (model, partial(moase_pp.run, model, bf16=False)):
        with FlopCounterMode(display=False) as counter:
            logits = getattr(output := run(x), "logits", output)
        gradients = torch.autograd.grad(logits.square().mean(), weights, materialize_grads=True)
        results.append((logits, gradients))
        work.append(counter.get_total_flops())
    assert_close(*results, atol=1e-5, rtol=1e-4)
    assert (work[1] < work[0]) == saves


class Wrapped(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.model, self.after = trained_vit(), after

    def forward(self, x):
        return self.after(self.model(x))


class Keywords(nn.Module):
    """The trained model, calling its blocks and their norms with keywords."""

    def __init__(self):
        super().__init__()
        self.model = trained_vit()

    def forward(self, x):
        tokens = self.model._pos_embed(self.model.patch_embed(x))
        for block in self.model.blocks:
            tokens = block(x=tokens)
        return self.model.forward_head(self.model.norm(tokens))


def adapted(make, model):
    tta, x = make(model, precision="fp32"), fogged(shapes(128, 7)[0], 0.5)
    return torch.cat([*map(tta, x.split(32)), tta.predict(x[:5])])


@recipes
@pytest.mark.parametrize(
    "wrap",
    [
        lambda: Wrapped(lambda logits: (logits, logits[:, :2])),
        lambda: Wrapped(lambda logits: (logits[:, :2], logits)),
        lambda: Wrapped(lambda logits: {"aux": logits[:, :2], "logits": logits}),
        lambda: Wrapped(lambda logits: {"out": logits}),
        lambda: nn.Sequential(torchvision.transforms.Normalize(0.0, 1.0), trained_vit()),
        lambda: nn.DataParallel(trained_vit()),
        Keywords,
    ],
)
def test_wrappers_that_change_nothing_give_the_same_logits(make, wrap):
    assert_close(adapted(make, wrap()), adapted(make, trained_vit()), atol=1e-4, rtol=0)


@recipes
@pytest.mark.parametrize("kept, scale", [([3, 0, 4, 1, 2], 1), (range(5), 2), ([4, 1, 2], 1)])
def test_what_follows_the_head_counts_as_part_of_it(make, kept, scale):
    kept, built_in = [*kept], vit()
    built_in.load_state_dict(trained_vit().state_dict())
    head, built_in.head = built_in.head, nn.Linear(16, len(kept))
    built_in.head.load_state_dict({k: scale * v[kept] for k, v in head.state_dict().items()})
    ours = adapted(make, Wrapped(lambda logits: scale * logits[:, kept]))
    assert_close(ours, adapted(make, built_in), atol=0.02, rtol=0)


@recipes
@pytest.mark.parametrize("off", [-math.inf, -1e9])
def test_masked_classes_stay_out_and_the_rest_adapt(make, off):
    mask = torch.tensor([0, off, 0, off, 0])
    ours = adapted(make, Wrapped(lambda logits: logits + mask))
    subset = adapted(make, Wrapped(lambda logits: logits[:, ::2]))
    assert (ours[:, 1::2] < -1e8).all()
    assert_close(ours[:, ::2], subset, atol=0.02, rtol=0)


@pytest.mark.parametrize("config", [d_align.Config(cora=True), d_align.Config.paper("imagenet")])
def test_alignment_starts_when_most_classes_are_masked(config):
    mask = torch.tensor([0, -math.inf, 0, -math.inf, -math.inf])
    model, x = Wrapped(lambda logits: logits + mask), shapes(128, 7)[0]
    tta, resumed = (DAlign(model, config, bank_size=2, precision="fp32") for _ in range(2))
    for batch in x.split(32):
        tta(batch)
    assert tta.ready()
    resumed.load_state_dict(tta.state_dict())
    assert resumed.ready()
    assert_close(resumed.predict(x), tta.predict(x))

"""Tiny models and inputs, so that the suite needs no download."""

import os

import torch
from hypothesis import settings
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer

os.environ["HF_HUB_OFFLINE"] = "1"
settings.register_profile("quick", max_examples=12, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def vit(distilled=False, depth=2, **options):
    """Five classes from 16 px images. Large weights make its predictions depend on the image."""
    torch.manual_seed(0)
    kind = VisionTransformerDistilled if distilled else VisionTransformer
    model = kind(16, 4, num_classes=5, embed_dim=16, depth=depth, num_heads=2, **options)
    for weight in model.parameters():
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.3)
    return model.eval()


def images(count, seed=0, size=(16, 16)):
    return torch.randn(count, 3, *size, generator=torch.Generator().manual_seed(seed))


def same(a, b, atol=0.0):
    """Equality of nested states."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key], atol) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(same(x, y, atol) for x, y in zip(a, b, strict=True))
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=atol)
    return a == b

"""Tiny models and inputs, so that the suite needs no download."""

import os

import torch

from test_core import fogged, images, shapes, trained_vit, vit

__all__ = ["fogged", "images", "same", "shapes", "trained_vit", "vit"]
os.environ["HF_HUB_OFFLINE"] = "1"


def same(a, b, atol=0.0):
    """Equality of nested states."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key], atol) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(same(x, y, atol) for x, y in zip(a, b, strict=True))
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and torch.allclose(a, b, rtol=0, atol=atol)
    return a == b

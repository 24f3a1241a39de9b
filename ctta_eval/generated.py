"""Domains that we make: corruptions of a clean set, and a demo of drawn shapes."""

import functools
import math
import tempfile
from dataclasses import replace
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F

import data
from ctta_eval.corruptions import corrupt
from data import Domain

CHUNK = 50  # images that share a seed; fixed, so that pixels never depend on the batch size


def corrupted(clean: Domain, name: str, severity: int) -> Domain:
    """Made on first use into an unnamed temporary file, which all runs of a command share."""

    @functools.cache
    def prepare() -> tuple[IO[bytes], tuple[int, ...]]:
        file, shapes = tempfile.TemporaryFile(), set()  # noqa: SIM115
        for start in range(0, len(clean), CHUNK):
            images = torch.from_numpy(clean.read(np.arange(start, min(start + CHUNK, len(clean)))))
            seed = int(data.digest(name, severity, start), 16)
            images = corrupt(images.permute(0, 3, 1, 2), name, severity, seed).permute(0, 2, 3, 1)
            shapes.add(tuple(images.shape[1:]))
            file.write(images.contiguous().numpy().data)
        if len(shapes) > 1:
            raise ValueError(f"the images of {clean.name} must be of one size to be corrupted")
        file.flush()
        return file, (len(clean), *shapes.pop())

    def read(index: np.ndarray) -> np.ndarray:
        file, shape = prepare()
        return np.asarray(np.memmap(file, np.uint8, "r", shape=shape)[index])

    digest = data.digest(clean.digest, name, severity)
    return replace(clean, name=name, read=read, digest=digest, prepare=prepare)


def demo(count: int, seed: int) -> Domain:
    """Ten classes of 32 px shapes, in random colours, places and sizes on cloudy backgrounds."""
    rng = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (count,), generator=rng)
    dx, dy, size, turn = 2 * torch.rand(4, count, 1, 1, generator=rng) - 1
    axis = torch.linspace(-1, 1, 32)
    z = torch.complex(*torch.broadcast_tensors(axis - 0.25 * dx, axis[:, None] - 0.25 * dy))
    z = z * torch.polar(1 / (0.55 + 0.12 * size), 0.25 * turn)
    x, y, radius = z.real, z.imag, z.abs()
    box = torch.maximum(x.abs(), y.abs())
    across, down = (torch.sin(2.5 * math.pi * t) > 0 for t in (x, y))
    shapes = [
        radius < 1,  # disc
        (radius < 1) & (radius > 0.6),  # ring
        box < 0.85,  # square
        (box < 0.9) & (box > 0.55),  # frame
        (y < 0.8) & (2 * x.abs() < y + 1),  # triangle
        (box < 1) & (torch.minimum(x.abs(), y.abs()) < 0.25),  # plus
        (box < 0.9) & ((x.abs() - y.abs()).abs() < 0.35),  # cross
        (box < 1) & across,  # upright stripes
        (box < 1) & down,  # level stripes
        (box < 1) & (across ^ down),  # chequers
    ]
    mask = torch.stack(shapes)[labels, torch.arange(count), None]
    clouds = F.interpolate(torch.rand(count, 3, 4, 4, generator=rng), 32, mode="bicubic")
    tint = 2 * torch.rand(count, 3, 1, 1, generator=rng) - 1
    pixels = 0.35 + 0.3 * clouds + 0.35 * mask * tint / tint.abs().amax(1, keepdim=True)
    pixels += 0.07 * torch.randn(pixels.shape, generator=rng)  # grain, as photographs have
    images = (255 * pixels.clamp(0, 1)).byte().permute(0, 2, 3, 1).contiguous().numpy()
    return data.from_arrays("demo", lambda: images, labels.numpy(), "the demo")

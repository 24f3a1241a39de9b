"""Domains that we make: corruptions of a clean set, and a demo of drawn shapes."""

import functools
import itertools
import math
import tempfile
import threading
import weakref
from dataclasses import replace
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F

from ctta_eval import digests, readers
from ctta_eval.corruptions import corrupt
from ctta_eval.streams import Domain, Fit

CHUNK = 50  # images that share a seed; fixed, so that pixels never depend on the batch size


def corrupted(clean: Domain, name: str, severity: int, fit: Fit) -> Domain:
    """Made on first use into an unnamed temporary file, which all runs of a command share."""
    lock = threading.Lock()

    @functools.cache
    def prepare() -> tuple[IO[bytes], dict[int, tuple[int, tuple[int, ...]]]]:
        """The file, and each row's offset and shape."""
        file, places = tempfile.TemporaryFile(), []  # noqa: SIM115
        weakref.finalize(read, file.close)
        for start in range(0, len(clean), CHUNK):
            seed = int(digests.of(name, severity, start), 16)
            chunk = [fit(clean.read(row)) for row in clean.rows[start : start + CHUNK]]
            for shape, alike in itertools.groupby(chunk, np.shape):
                x = torch.from_numpy(np.stack(list(alike))).permute(0, 3, 1, 2)
                for image in corrupt(x, name, severity, seed).permute(0, 2, 3, 1):
                    places.append((file.tell(), shape))
                    file.write(image.numpy().tobytes())
        file.flush()
        return file, dict(zip(clean.rows, places, strict=True))

    def read(row: int) -> np.ndarray:
        file, places = prepare()
        offset, shape = places[row]
        with lock:
            file.seek(offset)
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)

    def content(rows: np.ndarray) -> str:
        return digests.of(clean.content(rows), name, severity)

    return replace(clean, name=name, read=read, content=content, prepare=prepare)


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
    return readers.from_arrays("drawn shapes", images, labels.numpy(), (), "the demo")

"""Hashes of content. A run is named after all that can change its score."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ctta_eval import files

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "transformers")
SCORING = (  # the modules between the files on disk and a score
    "corruptions", "generated", "loop", "methods", "models", "preprocess", "readers", "scores",
    "streams", "train", "zero_shot",
)  # fmt: skip
CLOCK_TICK = 2  # seconds; the coarsest that file systems stamp


def of_all(parts: Iterable[object]) -> str:
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            sha.update(f"{part.dtype}{part.shape}".encode())
            sha.update(np.ascontiguousarray(part).data)
        else:
            sha.update(repr(part).encode() + b"\0")
    return sha.hexdigest()[:16]


def of(*parts: object) -> str:
    return of_all(parts)


def of_file(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        return hashlib.sha256(file.readall()).hexdigest()


def of_files(paths: Sequence[str]) -> str:
    """Their bytes, which are read again only if the system has recorded a change to one of them.

    Unlike the time of modification, the time of change cannot be set back by `cp -p` or `rsync`.
    """
    stamps = [(s.st_ino, s.st_size, s.st_mtime, s.st_ctime) for s in map(os.stat, paths)]
    record = files.home() / "digests" / of(list(paths), stamps)
    if record.exists():
        return record.read_text()
    settled = max(stamp[-1] for stamp in stamps) < time.time() - CLOCK_TICK
    digest = of_all(map(of_file, paths))
    if settled:
        with contextlib.suppress(OSError), files.atomic(record) as part:  # it only saves time
            part.write_text(digest)
    return digest


def of_code(paths: Iterable[str | Path]) -> str:
    return of(sorted({of_file(path) for path in paths}))


@functools.cache
def versions() -> dict[str, str]:
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in LIBRARIES)
    return {name: d.version for name, d in zip(LIBRARIES, found, strict=True) if d}


def of_harness() -> str:
    return of(of_code(Path(__file__).with_name(f"{name}.py") for name in SCORING), versions())

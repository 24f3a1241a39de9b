"""Weights from a file, read without running its code and loaded strictly."""

import argparse
import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError)
WEIGHTS_UNDER = ("model", "state_dict", "model_state_dict")
# Training scripts keep their flags and NumPy scores beside the weights. These run no code.
SCALAR = np.float64().__reduce__()[0]
HARMLESS: list[Any] = [
    argparse.Namespace, SCALAR, (SCALAR, "numpy.core.multiarray.scalar"), np.dtype,
    np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType,
]  # fmt: skip


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's weights, and what it records of its model: all if we trained it, else `names`."""
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                return load_file(path), json.loads((file.metadata() or {}).get("ctta", "{}"))
        with torch.serialization.safe_globals(HARMLESS):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, *UNREADABLE) as error:
        with path.open("rb") as raw:
            page = raw.read(64).lstrip().startswith(b"<")
        cause = "a web page" if page else "truncated, or holds more than tensors"
        raise ValueError(f"{path.name} is not a checkpoint: it is {cause}") from error
    saved = saved if isinstance(saved, dict) else {}
    state = next((saved[k] for k in WEIGHTS_UNDER if isinstance(saved.get(k), dict)), saved)
    if not state or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} holds no weights, at its top or under {', '.join(WEIGHTS_UNDER)}")
    index = saved.get("class_to_idx", {})
    names = saved.get("classes", saved.get("class_names", sorted(index, key=index.get)))
    state = {k.removeprefix("_orig_mod.").removeprefix("module."): v for k, v in state.items()}
    return state, {"names": names if isinstance(names, list | tuple) else ()}


def load_strictly(model: nn.Module, state: dict[str, Tensor], path: Path, name: str) -> None:
    ours, theirs = ({k: tuple(v.shape) for k, v in s.items()} for s in (model.state_dict(), state))
    if wrong := sorted(k for k in ours.keys() | theirs.keys() if ours.get(k) != theirs.get(k)):
        raise ValueError(
            f"{path} does not fit {name}: {len(wrong)} tensors differ, such as {wrong[0]} "
            f"({theirs.get(wrong[0], 'absent')} in the file, "
            f"{ours.get(wrong[0], 'absent')} in the model)"
        )
    model.load_state_dict(state)

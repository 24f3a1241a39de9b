"""From a sweep to runs: each a method with its whole Config."""

import copy
import inspect
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import d_align
import moase_pp
from ctta_eval import digests, user_code
from ctta_eval.baselines import base, cotta, rem, roid, tent, vida
from ctta_eval.catalogue import Grid
from ctta_eval.models import Source
from ctta_eval.oracle import Oracle

CLASSES: dict[str, type] = {
    "source": base.Source, "tent": tent.Tent, "cotta": cotta.CoTTA, "vida": vida.ViDA,
    "rem": rem.REM, "roid": roid.ROID, "correction": moase_pp.Correction, "cora": d_align.CorA,
    "dalign": d_align.DAlign, "moase": moase_pp.MoASEPP, "moasepp": moase_pp.MoASEPP,
    "oracle": Oracle,
}  # fmt: skip
SAVING = ("state_dict", "get_extra_state", "_save_to_state_dict")


@dataclass(frozen=True)
class Sweep:
    """The source, then rows x settings x seeds. A setting goes to the methods that have it."""

    rows: Grid
    device: torch.device
    recipe: str = "stable"
    settings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    seeds: Sequence[int] = (1,)
    batch_size: int = 32
    batch_sizes: Mapping[str, int] = field(default_factory=dict)  # of methods that have their own
    precision: str = "auto"
    reset_alignment: bool = False


@dataclass(frozen=True)
class NoConfig:
    """Of a class that is built from the model alone."""


@dataclass(frozen=True)
class Run:
    method: str  # a name in CLASSES, or file.py:Class
    recipe: str  # stable or paper; a baseline's is "published", and a user's class's "own"
    settings: dict[str, Any]  # what was changed from the recipe
    config: Any
    seed: int
    batch_size: int
    reset_alignment: bool  # at each domain's start, as in D-Align's published rows
    kind: type
    code: str  # a digest of all code behind its score, so that an edit never meets an old result

    def build(self, source: Source) -> Any:
        self.seed_globally(0)
        model, config = copy.deepcopy(source.model), self.config
        if self.method not in CLASSES:  # a user's class need not know Hugging Face's outputs
            model.register_forward_hook(plain_logits)
        if getattr(config, "mean", ()) is None and hasattr(config, "std"):
            config = replace(config, mean=source.input.mean, std=source.input.std)
        return self.kind(model) if config == NoConfig() else self.kind(model, config)

    def seed_globally(self, step: int) -> None:
        """For classes that draw from the global generators. Each step has a seed, for resuming."""
        seed = hash((self.seed, step)) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    @property
    def saves(self) -> bool:
        """A module's inherited `state_dict` leaves out its optimiser, so that does not count."""
        inherited = (None, *(getattr(nn.Module, name) for name in SAVING))
        own = any(getattr(self.kind, name, None) not in inherited for name in SAVING)
        return self.method in CLASSES or (own and hasattr(self.kind, "load_state_dict"))

    def describe(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "kind"}
        return fields | {"config": asdict(self.config)}


def plain_logits(model: nn.Module, inputs: Any, output: Any) -> Any:
    return getattr(output, "logits", output)


def nearest_benchmark(classes: int) -> str:
    """Whose published settings suit a model with this many classes."""
    return "cifar10" if classes <= 10 else "cifar100" if classes <= 100 else "imagenet"


def config_class(kind: Any) -> Any:
    """The class's own `Config` or `Settings`, or else the `Config` in its or a base's file."""
    second = [*inspect.signature(kind).parameters.values()][1:2]
    if not second or isinstance(second[0].default, int | float | str):
        return NoConfig
    functions = (f for c in kind.__mro__ for f in vars(c).values() if inspect.isfunction(f))
    beside = (inspect.unwrap(f).__globals__.get("Config") for f in functions)
    found = getattr(kind, "Config", None) or getattr(kind, "Settings", None)
    found = found or next(filter(None, beside), NoConfig)
    if not is_dataclass(found):
        raise ValueError(f"the Config of {kind.__name__} must be a dataclass")
    return found


def recipe_config(method: str, kind: Any, recipe: str, benchmark: str) -> tuple[str, Any]:
    config = config_class(kind)
    if method == "moase":
        return recipe, config.moase(benchmark if recipe == "paper" else None)
    if method == "correction":  # it is in no paper
        return "stable", config()
    if issubclass(config, base.Config):
        return "published" if method in CLASSES else "own", config.paper(benchmark)
    try:
        if hasattr(config, "paper"):
            return recipe, config.paper(benchmark) if recipe == "paper" else config()
        inspect.signature(kind).bind(*["model", "config"][: 1 if config is NoConfig else 2])
        return "own", config()
    except TypeError as error:
        raise ValueError(f"cannot build {method} from a model and its defaults: {error}") from error


def find(method: str) -> tuple[type, set[str]]:
    """The class, and the files of its code."""
    kind, paths = (CLASSES[method], set()) if method in CLASSES else user_code.load(method)
    if not isinstance(kind, type) or not any("__call__" in vars(c) for c in kind.__mro__):
        raise ValueError(f"{method} must be a class whose instances are called on a batch")
    if issubclass(kind, base.Source):  # baselines borrow from each other, and from both methods
        paths |= {*map(str, Path(base.__file__).parent.glob("*.py"))}
        paths |= {moase_pp.__file__, d_align.__file__}
    return kind, paths | user_code.files_of([kind])


def running(sweep: Sweep, method: str, config: Any) -> dict[str, Any]:
    """The Config's field for precision. Without one a class runs as written."""
    if hasattr(config, "precision"):
        return {"precision": "bf16" if moase_pp.use_bf16(sweep.precision, sweep.device) else "fp32"}
    if sweep.precision == "bf16":
        raise ValueError(f"--precision does not apply to {method}, whose Config has no precision")
    return {}


def variants(sweep: Sweep, config: Any, fixed: dict[str, Any]) -> Iterator[dict[str, Any]]:
    own = {key: values for key, values in sweep.settings.items() if key in asdict(config)}
    for values in itertools.product(*own.values()):
        yield dict(zip(own, values, strict=True)) | fixed


def plan(
    sweep: Sweep, benchmark: str, published: Mapping[str, dict[str, Any]] | None = None
) -> list[Run]:
    """`published` holds the fields in which a script's protocol departs from a paper recipe."""
    runs: list[Run] = []
    harness, found = digests.of_harness(), {m: find(m) for m in {"source": 0} | dict(sweep.rows)}
    for method, fixed in [("source", {}), *sweep.rows]:
        (kind, paths), adapts = found[method], method != "source"
        recipe, start = recipe_config(method, kind, sweep.recipe, benchmark)
        tuned = (published or {}).get(method, {}) if recipe != "stable" else {}
        start = replace(start, **running(sweep, method, start) | tuned)
        code = digests.of(digests.of_code(paths), harness, sweep.device.type)
        size = sweep.batch_sizes.get(method, sweep.batch_size)
        resets = sweep.reset_alignment and hasattr(kind, "reset_alignment")
        for changes in variants(sweep, start, fixed) if adapts else [{}]:
            changed = {k: v for k, v in changes.items() if v != getattr(start, k) and k != "seed"}
            seeds = sweep.seeds if adapts else [1]
            for seed in [changes["seed"]] if "seed" in changes else seeds:
                config = replace(start, **changes)
                config = replace(config, seed=seed) if hasattr(config, "seed") else config
                runs.append(Run(method, recipe, changed, config, seed, size, resets, kind, code))
    keys = {key for run in runs if run.method != "source" for key in asdict(run.config)}
    if unused := sweep.settings.keys() - keys:
        raise ValueError(
            f"--set {min(unused)}: no chosen method has this setting; "
            f"{runs[-1].method} has {', '.join(asdict(runs[-1].config)) or 'no Config'}"
        )
    if sweep.reset_alignment and not any(run.reset_alignment for run in runs):
        raise ValueError("--reset-alignment applies to dalign and cora, and neither was chosen")
    return list({repr(run): run for run in runs}.values())

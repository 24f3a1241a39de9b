"""From flags to runs: each a method with its whole Config."""

import ast
import importlib
import itertools
from argparse import Namespace
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

import data
from ctta_eval.catalogue import GRIDS, METHODS, Grid
from ctta_eval.models import Source
from moase_pp import use_bf16


@dataclass(frozen=True)
class Run:
    method: str
    recipe: str  # stable or paper; a baseline's is "published"
    settings: dict[str, Any]  # what was changed from the recipe
    config: Any

    def build(self, source: Source) -> Any:
        config = self.config
        if getattr(config, "mean", ()) is None:
            config = replace(config, mean=source.mean, std=source.std)
        return method_class(self.method)(source.model, config)

    def describe(self) -> dict[str, Any]:
        """`code` changes when the method's file does, so that an edit never meets an old result."""
        modules = {c.__module__ for c in method_class(self.method).__mro__} - {"builtins"}
        if self.recipe == "published" and self.method != "source":  # baselines borrow from both
            modules |= {"moase_pp", "d_align"}
        paths = [importlib.import_module(m).__file__ for m in modules if not m.startswith("torch")]
        code = data.digest(sorted(Path(str(path)).read_text("utf-8") for path in paths))
        return asdict(self) | {"code": code}


def method_class(name: str) -> Any:
    module, _, attribute = METHODS[name].partition(":")
    return getattr(importlib.import_module(module), attribute)


def recipe_config(method: str, recipe: str, benchmark: str) -> tuple[str, Any]:
    kind = method_class(method)
    if hasattr(kind, "Settings"):
        return "published", kind.Settings.paper(benchmark)
    settings = importlib.import_module(kind.__module__).Config
    config = settings.paper(benchmark) if recipe == "paper" else settings()
    if method == "moase":
        config = replace(config, opd=False, proximal=0.5 if recipe == "paper" else 0.0)
    return recipe, config


def parse_settings(items: list[str]) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for item in items:
        key, equals, text = item.partition("=")
        if not equals:
            raise ValueError(f"--set takes KEY=VALUE, not {item!r}")
        try:
            value = ast.literal_eval(
                text.capitalize() if text in ("true", "false", "none") else text
            )
        except ValueError, SyntaxError:
            value = text
        values.setdefault(key, []).append(value)
    return values


def pick_device(name: str | None, local_rank: int = 0) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{local_rank % max(torch.cuda.device_count(), 1)}"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"cannot use the device {name}: {str(error).splitlines()[0]}") from error


def plan(args: Namespace, benchmark: str, device: torch.device) -> list[Run]:
    """The source, then methods x settings x seeds. A setting goes to the methods that have it."""
    grid = GRIDS[args.grid] if args.grid else []
    asked: Grid = [(name, {}) for name in args.method] if "method" in args.given or not grid else []
    settings, runs = parse_settings(args.set), []
    unused = set(settings)
    precision = "bf16" if use_bf16(args.precision, device) else "fp32"
    for method, fixed in [("source", {}), *asked, *grid]:
        recipe, base = recipe_config(method, args.recipe, benchmark)
        base = replace(base, precision=precision, compile=args.compile)
        own = {k: v for k, v in settings.items() if k in vars(base) and method != "source"}
        unused -= set(own)
        for values in itertools.product(*own.values()):
            changes = dict(zip(own, values, strict=True)) | fixed
            for seed in [1] if method == "source" else args.seed:
                config = replace(base, **{"seed": seed} | changes)
                changed = {
                    k: v for k, v in changes.items() if v != getattr(base, k) and k != "seed"
                }
                if (run := Run(method, recipe, changed, config)) not in runs:
                    runs.append(run)
    if unused:
        raise ValueError(
            f"--set {min(unused)}: no chosen method has this setting; "
            f"{runs[-1].method} has {', '.join(vars(runs[-1].config))}"
        )
    return runs

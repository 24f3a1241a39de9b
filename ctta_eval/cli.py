"""The flags that the eval scripts share, as frozen values. `--help` imports no torch."""

from __future__ import annotations  # or defining Options would resolve the lazy imports

import argparse
import ast
import contextlib
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from ctta_eval import terminal
from ctta_eval.catalogue import DENSE, GRIDS, METHODS, Grid, rows
from ctta_eval.terminal import existing, positive, whole
lazy from ctta_eval import devices, methods, models, readers, runner, streams

STREAMS = ("continual", "reset", "episodic", "mixed", "gradual", "sorted")
TRAIN = "clean labelled images, on which a timm ViT is fine-tuned as the source model"
LABEL_SHIFTS = {"long-tail": 10.0, "dirichlet": 0.1, "subset": 0}  # and their usual numbers


@dataclass(frozen=True)
class Preset:
    """What a command does where its flags are silent."""

    model: str
    batch_size: int
    batch_sizes: Mapping[str, int] = field(default_factory=dict)  # of methods that have their own
    images: int | None = None  # the most of each domain; None: all
    size: int | None = None  # None: as the model records
    normalize: str | None = None
    method: str = "moasepp"
    recipe: str = "stable"
    precision: str = "auto"
    stream: str = "continual"
    rounds: int = 1


class Options(NamedTuple):
    sweep: methods.Sweep
    model: models.Choice  # as asked for
    default: models.Choice  # the preset's
    selection: streams.Selection
    streams: list[streams.Stream]
    output: runner.Output
    figures: bool


def peek(argv: list[str] | None, flag: str, choices: Mapping[str, Any]) -> str:
    """The value of a flag that decides other flags' defaults. The first choice is its own."""
    flags = terminal.Parser(add_help=False)
    flags.add_argument(flag, dest="value", choices=choices, default=next(iter(choices)))
    return flags.parse_known_args(argv)[0].value


def setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"takes KEY=VALUE, not {text!r}")
    with contextlib.suppress(ValueError, SyntaxError):  # what is not a literal is a word
        words = {"true": "True", "false": "False", "none": "None"}
        return key, ast.literal_eval(words.get(value, value))
    return key, value


def settings(pairs: list[tuple[str, Any]]) -> dict[str, list[Any]]:
    return {key: [value for other, value in pairs if other == key] for key, _ in pairs}


def label_shift(text: str) -> tuple[str, float]:
    kind, _, given = text.partition(":")
    number = (int if kind == "subset" else float)(given or LABEL_SHIFTS.get(kind, 0))
    if kind not in LABEL_SHIFTS or not 0 < number < 1e9 or (kind == "long-tail" and number < 1):
        raise argparse.ArgumentTypeError(
            "takes long-tail[:RATIO] from 1, dirichlet[:ALPHA] above 0, or subset:CLASSES"
        )
    return kind, number


# fmt: off
def add_method_flags(group: Any, names: tuple[str, ...], preset: Preset) -> None:
    def method(text: str) -> str:
        if text not in names and ".py:" not in text:
            raise argparse.ArgumentTypeError(f"{text} is not {', '.join(names)} or file.py:Class")
        return text

    add = group.add_argument
    add("--method", nargs="+", type=method, metavar="NAME",
        help=f"{', '.join(names)}, or your own file.py:Class (default: {preset.method})")
    add("--recipe", choices=["stable", "paper"], default=preset.recipe,
        help="of MoASE++ and D-Align: ours, or as printed")
    add("--set", nargs="+", action="extend", type=setting, default=[], metavar="KEY=VALUE",
        help="Config fields; repeat a key to sweep it")
    add("--precision", choices=["auto", "bf16", "fp32"], default=preset.precision,
        help="auto is bf16 where the hardware has it")
    add("--device", help="a torch device (default: cuda if there is one)")
# fmt: on


class Flags(terminal.Parser):
    """A script adds its own flags to the groups `model` and `data`."""

    def __init__(
        self,
        script: dict[str, Any],  # its globals()
        argv: list[str] | None,
        presets: Mapping[str, Preset],
        tables: Mapping[str, Grid],
        dense: bool = False,  # it segments
        weights: bool = True,  # it takes other weights and preprocessing than the model's
    ) -> None:
        path, self.argv = Path(script["__file__"]), sys.argv[1:] if argv is None else argv
        installed = ["ctta", path.stem.removeprefix("eval_")]
        self.program = installed if "." in script["__name__"] else ["python", str(path.absolute())]
        self.preset = presets[peek(argv, "--preset", presets)]
        super().__init__(usage="%(prog)s [flags]", description=script["__doc__"])
        if len(presets) > 1:
            self.add_argument("--preset", choices=presets, default="quick", help="the protocol")
        self.set_defaults(checkpoint=None, size=None, normalize=None, label_shift=None)
        self.set_defaults(predictions=False, reset_alignment=False)
        names = DENSE if dense else tuple(METHODS)
        grids = {**tables, **GRIDS}.items()
        self.grids = {key: grid for key, grid in grids if all(m in names for m, _ in grid)}
        self.add_sweep_flags(names)
        self.add_model_flags(weights)
        self.add_stream_flags(dense)
        self.add_output_flags(dense)

    # fmt: off
    def add_sweep_flags(self, names: tuple[str, ...]) -> None:
        add_method_flags(group := self.add_argument_group("method"), names, self.preset)
        add = group.add_argument
        add("--grid", choices=self.grids, metavar="NAME",
            help=f"the rows of a table or an ablation: {', '.join(self.grids)}")
        add("--seed", nargs="+", type=whole, default=[1], help="the methods'")
        own = "".join(f", {name} {size}" for name, size in self.preset.batch_sizes.items())
        add("--batch-size", type=positive, metavar="N",
            help=f"for every method (default: {self.preset.batch_size}{own})")
        if "dalign" in names:
            add("--reset-alignment", action="store_true",
                help="rebuild D-Align's bank and W at each domain, as its published rows do")

    def add_model_flags(self, weights: bool) -> None:
        self.model, preset = self.add_argument_group("model"), self.preset
        add = self.model.add_argument
        kinds = "a timm name, a Hugging Face id or folder, a checkpoint, or file.py:function"
        add("--model", help=f"{kinds if weights else 'a Hugging Face id or folder'} "
            f"(default: {preset.model})")
        add("--classes", type=existing, metavar="FILE", help="the model's class names, in order")
        if weights:
            add("--checkpoint", type=existing, metavar="FILE", help="weights, loaded strictly")
            add("--normalize", choices=["none", "half", "imagenet"],
                help=f"of the input (default: {preset.normalize or 'as the model records'})")
            add("--size", type=positive, metavar="PX",
                help=f"the input's height (default: {preset.size or 'as the model records'})")

    def add_stream_flags(self, dense: bool) -> None:
        self.data, preset = self.add_argument_group("data"), self.preset
        add = self.data.add_argument
        add("--only", nargs="+", default=[], metavar="DOMAIN", help="these domains, in this order")
        add("--severity", type=int, choices=range(1, 6), help="of corruptions (default: 5)")
        most = f"up to {preset.images}" if preset.images else "all"
        add("--images", type=whole, metavar="N", help=f"of each domain; 0: all (default: {most})")
        add("--probe", type=existing, metavar="SET", help="clean images to score after each domain")
        add = self.add_argument_group("stream").add_argument
        add("--stream", choices=STREAMS[:-1] if dense else STREAMS, default=preset.stream,
            help="how the images arrive")
        if not dense:
            add("--label-shift", type=label_shift, metavar="KIND",
                help="long-tail[:10] (the imbalance ratio), dirichlet[:0.1] or subset:CLASSES")
        add("--order", nargs="+", type=whole, default=[0], metavar="SEED",
            help="seeds of the domain order and of any shuffle; 0 keeps the domain order")
        add("--rounds", type=positive, default=preset.rounds, metavar="N", help="passes of it")
        add("--adapt-on", type=positive, metavar="N", help="freeze after N domains; score the rest")

    def add_output_flags(self, dense: bool) -> None:
        add = self.add_argument_group("output").add_argument
        add("--out", type=terminal.path, default="results", help="finished runs in it are reused")
        add("--resume", action="store_true", help="fail unless an unfinished run is this one")
        add("--save", action="store_true", help="keep each adapted model")
        if not dense:
            add("--predictions", action="store_true", help="as CSV; on for unlabelled images")
        add("--figures", action="store_true", help="draw the papers' figures (needs matplotlib)")

    def add_sources(self, download: bool = True) -> Any:
        """Where a benchmark lies, or a user's images in its place. Returns that exclusive group."""
        self.data.add_argument("--data-dir", type=terminal.path, metavar="FOLDER",
            help="the data set or its parent (default: ~/.cache/ctta/data)")
        if download:
            self.data.add_argument("--download", action="store_true", help="what the run needs")
        own = self.data.add_mutually_exclusive_group()
        own.add_argument("--clean", type=existing, metavar="SET",
            help="your labelled images, to put through our 15 corruptions")
        own.add_argument("--domains", type=existing, metavar="FOLDER",
            help="your domains: a folder or an .npz for each")
        return own

    # fmt: on
    def parse(self) -> tuple[argparse.Namespace, Options]:
        """The namespace is for the flags that the script added."""
        args, preset = self.parse_args(self.argv), self.preset
        model, checkpoint = args.model, args.checkpoint
        drifts = args.label_shift and args.label_shift[0] == "dirichlet"
        if args.severity and args.stream == "gradual":
            self.error("a gradual stream goes through every severity; leave out --severity")
        if drifts and args.stream in ("mixed", "sorted"):
            self.error(f"a {args.stream} stream would undo the order of --label-shift dirichlet")
        if args.reset_alignment and args.stream in ("mixed", "reset", "episodic"):
            self.error(f"--reset-alignment has nothing to do in --stream {args.stream}")
        if model and Path(model).is_file():
            if model.endswith(".py"):
                self.error(f"name the function that builds the model: {model}:function")
            if checkpoint:
                self.error("--model and --checkpoint both name a file of weights")
            checkpoint, model = Path(model), None
        if args.figures:
            terminal.require("matplotlib", "Figures")
        grid = self.grids.get(args.grid, [])
        sweep = methods.Sweep(
            rows=rows(*args.method or ([] if grid else [preset.method])) + grid,
            device=devices.pick(args.device),
            recipe=args.recipe,
            settings=settings(args.set),
            seeds=args.seed,
            batch_size=args.batch_size or preset.batch_size,
            batch_sizes={} if args.batch_size else preset.batch_sizes,
            precision=args.precision,
            reset_alignment=args.reset_alignment,
        )
        names = tuple(readers.lines(args.classes)) if args.classes else ()
        asked = (args.severity,) if args.severity else ()
        severities = streams.GRADUAL if args.stream == "gradual" else asked
        stream = streams.Stream(args.stream, 0, args.rounds, args.adapt_on, args.label_shift)
        command = f"cd {shlex.quote(str(Path.cwd()))} && {shlex.join(self.program + self.argv)}"
        return args, Options(
            sweep,
            models.Choice(model, checkpoint, args.size, args.normalize, names),
            models.Choice(preset.model, None, preset.size, preset.normalize),
            streams.Selection(args.only, severities, args.images, preset.images),
            [replace(stream, order=order) for order in args.order],
            runner.Output(args.out, command, args.resume, args.save, args.predictions),
            args.figures,
        )

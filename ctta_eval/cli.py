"""The flags that all eval scripts share. It imports no torch, so `--help` is instant."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctta_eval.catalogue import GRIDS, METHODS

STREAMS = ("continual", "reset", "episodic", "mixed", "sorted", "gradual")
Presets = dict[str, dict[str, Any]]


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def existing(text: str) -> Path:
    if not (path := Path(text).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path.absolute()


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        self.exit(2, f"error: {message}\n")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Report bad input in one line. `python -X dev` keeps the traceback."""
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(130)
    except (ValueError, OSError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"error: {' '.join(str(error).split())}")


def method_flags(group: Any) -> None:
    add = group.add_argument
    add("--method", nargs="+", choices=METHODS, metavar="NAME", help=", ".join(METHODS))
    add("--recipe", choices=["stable", "paper"], help="of MoASE++ and D-Align; the preset chooses")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="Config fields; repeat a key to sweep it")  # fmt: skip
    add("--precision", choices=["auto", "bf16", "fp32"], default="auto")
    add("--compile", action="store_true", help="torch.compile the model")
    add("--device", help="default: cuda if there is one")


def parser(description: str | None, presets: Presets) -> Parser:
    flags = Parser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.set_defaults(presets=presets)
    flags.add_argument("--preset", choices=presets, default="quick", help="default: quick")

    group = flags.add_argument_group("method")
    method_flags(group)
    group.add_argument(
        "--grid", choices=GRIDS, metavar="NAME", help=f"an ablation: {', '.join(GRIDS)}"
    )
    group.add_argument("--seed", nargs="+", type=int, default=[1], help="the method's; default: 1")

    add = flags.add_argument_group("model").add_argument
    add(
        "--model",
        help="a timm name, a Hugging Face id or folder, a checkpoint, or file.py:function",
    )
    add("--checkpoint", type=existing, help="weights for the model, loaded strictly")
    add("--normalize", choices=["none", "half", "imagenet"], help="default: as the model records")
    add("--size", type=positive, help="input height in pixels")
    add("--classes", type=existing, help="text file of class folder names, in the model's order")

    group = flags.add_argument_group("data")
    add = group.add_argument
    add("--data-dir", type=Path, help="the data set or its parent; default: ~/.cache/ctta/data")
    add("--download", action="store_true", help="fetch and verify what the run needs")
    own = group.add_mutually_exclusive_group().add_argument
    own("--clean", type=existing, help="clean labelled images, to put through our 15 corruptions")
    own("--domains", type=existing, help="your own domains: a folder or an .npz for each")
    add("--only", nargs="+", metavar="DOMAIN", help="these domains, in this order")
    add("--severity", type=int, choices=range(1, 6), default=5, help="default: 5")
    add("--images", type=int, help="for each domain; 0: all")

    add = flags.add_argument_group("stream").add_argument
    add("--stream", choices=STREAMS, help="default: continual")
    add("--batch-size", type=positive)
    add("--order", nargs="+", type=int, default=[0], help="seeds that shuffle the domains; 0: none")
    add("--rounds", type=positive)
    add("--adapt-on", type=positive, metavar="N", help="freeze after N domains and score the rest")
    add("--probe", type=existing, help="clean labelled images to predict after each domain")

    add = flags.add_argument_group("output").add_argument
    add("--out", type=Path, default=Path("results"), help="folder; finished runs in it are reused")
    add("--resume", action="store_true", help="fail unless the unfinished run has this protocol")
    add("--save", action="store_true", help="keep each adapted model")
    add("--predictions", action="store_true", help="write them to CSV; on for unlabelled images")
    add("--figures", action="store_true", help="draw the papers' figures (needs matplotlib)")
    return flags


def main(flags: Parser, task: str, argv: list[str] | None = None) -> None:
    """Fill in the preset, build the task with `ctta_eval.tasks.<task>`, and run it."""
    args = flags.parse_args(argv)
    args.given = {key for key, value in vars(args).items() if value != flags.get_default(key)}
    defaults = {"stream": "continual", "rounds": 1, "images": 0} | args.presets[args.preset]
    for key, value in defaults.items():
        if getattr(args, key, None) is None:
            setattr(args, key, value)
    if args.images < 0:
        flags.error("argument --images: must be 0 or more")
    with plain_errors():
        from ctta_eval import sweep

        sweep.main(args, task)

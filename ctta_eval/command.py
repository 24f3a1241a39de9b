"""The installed `ctta` command. Installing puts the eval scripts in `ctta_scripts`."""

import argparse
import sys

from ctta_scripts import eval_acdc, eval_cifar, eval_clip, eval_imagenet, eval_own

from ctta_eval import benchmark, report, terminal

COMMANDS = {
    "cifar": eval_cifar, "imagenet": eval_imagenet, "acdc": eval_acdc, "clip": eval_clip,
    "own": eval_own, "report": report, "benchmark": benchmark,
}  # fmt: skip


def main() -> None:
    summaries = (f"{name:10} {str(m.__doc__).splitlines()[0]}" for name, m in COMMANDS.items())
    flags = terminal.Parser(prog="ctta", description="\n".join(summaries))
    flags.add_argument("command", choices=COMMANDS, help="what to run")
    flags.add_argument("flags", nargs=argparse.REMAINDER, help="its own; see its --help")
    args = flags.parse_args()
    sys.argv[0] = f"ctta {args.command}"  # for its usage line
    COMMANDS[args.command].main(args.flags)

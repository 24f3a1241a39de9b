"""The installed `ctta` command. The wheel keeps the scripts in one package; this runs them."""

import runpy
import sys
from pathlib import Path

COMMANDS = {name: f"eval_{name}" for name in ("cifar", "imagenet", "acdc", "clip")}
COMMANDS |= {name: f"ctta_eval.{name}" for name in ("report", "benchmark")}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in COMMANDS:
        print(f"usage: ctta {{{','.join(COMMANDS)}}} [--help] [flags]")
        sys.exit(0 if name in ("-h", "--help") else 2)
    sys.path.insert(0, str(Path(__file__).parent))
    sys.argv[:2] = [f"ctta {name}"]
    runpy.run_module(COMMANDS[name], run_name="__main__")

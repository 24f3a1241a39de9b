"""What every command does alike: flags that show their defaults, and errors in one line."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return value


def whole(text: str) -> int:
    if (value := int(text)) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return value


def path(text: str) -> Path:
    return Path(text).expanduser()


def existing(text: str) -> Path:
    if not path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(os.path.abspath(path(text)))  # so that "." and ".." have names


class Help(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str:
        if not action.default or action.default is argparse.SUPPRESS:
            return str(action.help)
        values = action.default if isinstance(action.default, list) else [action.default]
        return f"{action.help} (default: {' '.join(map(str, values))})"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=Help, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def require(package: str, users: str) -> None:
    if not importlib.util.find_spec(package):
        raise ValueError(f"{users} need one more package: pip install {package}")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Report bad input in one line. `python -X dev` keeps the traceback."""
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. The same command continues from what was saved.", file=sys.stderr)
        sys.exit(130)
    except (ValueError, OSError) as error:
        if sys.flags.dev_mode:
            raise
        sys.exit(f"error: {' '.join(str(error).split())}")

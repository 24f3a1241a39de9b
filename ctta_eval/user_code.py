"""`file.py:name`: a user's model or method, imported as if the file were run with Python."""

import importlib.util
import inspect
import modulefinder
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ctta_eval import digests


def load(reference: str) -> tuple[Any, set[str]]:
    """The named object, and the files of its code: this one, and the neighbours that it imports."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{digests.of(path)}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"there is no Python file {file}")
    sys.path.insert(0, str(path.parent))
    importlib.invalidate_caches()
    hidden = hide(path.parent)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (ImportError, SyntaxError) as error:
        raise ValueError(f"cannot import {file}: {error}") from error
    finally:
        hidden.pop("data", None)  # the scripts hold theirs already; from now on it is the user's
        sys.modules.update(hidden)
    if not callable(found := vars(module).get(name)):
        raise ValueError(f"{file} has no function or class {name}")
    # Imports are followed wherever the user keeps code: versions stand for what is installed.
    ours, standard = Path(__file__).parents[1], Path(inspect.__file__).parent
    added = (Path(p).absolute() for p in sys.path if not p.endswith("-packages"))
    own = [str(p) for p in added if p != ours and not p.is_relative_to(standard)]
    finder = modulefinder.ModuleFinder([str(path.parent), *own])
    finder.run_script(str(path))
    paths = (vars(imported)["__file__"] for imported in finder.modules.values())
    return found, {path for path in paths if path and Path(path).is_file()}


def hide(folder: Path) -> dict[str, Any]:
    """Take out of `sys.modules` whatever has the name of a module in `folder`, but is another."""
    names = {info.name for info in pkgutil.iter_modules([str(folder)])} - {"__main__"}
    paths = {name: Path(getattr(sys.modules.get(name), "__file__", None) or "") for name in names}
    names = {name for name, path in paths.items() if folder not in path.resolve().parents[:2]}
    return {key: sys.modules.pop(key) for key in [*sys.modules] if key.split(".")[0] in names}


def files_of(kinds: Iterable[type]) -> set[str]:
    """The files that define these classes' and their bases' methods, less known libraries'."""
    bases = {base for kind in kinds for base in kind.__mro__}
    own = (base for base in bases if base.__module__.split(".")[0] not in digests.LIBRARIES)
    functions = (inspect.unwrap(f) for b in own for f in vars(b).values() if inspect.isfunction(f))
    return {path for f in functions if Path(path := f.__code__.co_filename).is_file()}

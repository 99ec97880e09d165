"""Running the user's code: finding `FILE.py:FUNCTION`, and keeping its output out of ours."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxckpt._errors import ConfigError, FunctionError, JaxckptError, did_you_mean
from jaxckpt._graph.source import is_user_file


def find_function(address: str) -> Callable[..., Any]:
    source, _, name = address.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(
            f"plan: {address!r} names no function. Give FILE.py:FUNCTION or MODULE:FUNCTION, such "
            "as model.py:build, where build() returns (loss, params, batch)."
        )
    is_module = not source.endswith(".py") and all(map(str.isidentifier, source.split(".")))
    module = _import_module(source) if is_module else _import_file(Path(source).expanduser())
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        hint = did_you_mean(name, [key for key, value in vars(module).items() if callable(value)])
        raise ConfigError(f"plan: {source!r} has no function {name!r}.{hint}") from None
    if not callable(found):
        raise ConfigError(
            f"plan: {name!r} is a {type(found).__name__}. Name a function that returns "
            "(loss, params, batch)."
        )
    return found


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # As `python -m` does.
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # The module exists, but its import fails.
            raise
        raise ConfigError(
            f"plan: there is no module {name!r}. Run this where it can be imported, or give the "
            "path of its file."
        ) from None


def _import_file(path: Path) -> ModuleType:
    """Import a file so that it can import its siblings, in a package by relative imports too."""
    if not os.path.isfile(path):
        raise ConfigError(f"plan: there is no file {str(path)!r}. Give the path of a Python file.")
    path, packages = path.resolve(), list[str]()
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, packages = root.parent, [root.name, *packages]
    sys.path[:0] = dict.fromkeys([str(root), str(path.parent), os.getcwd()])
    name = ".".join([*packages, path.stem.replace(".", "_")])
    while name in sys.modules:  # A `random.py` must not take the place of Python's own.
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_loader(name, loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


@contextlib.contextmanager
def user_code(address: str) -> Iterator[None]:
    """A context for the user's code. Output goes to stderr, the command's arguments are hidden, and
    any failure becomes one error that names the user's line."""
    argv, path, stdout = sys.argv, list(sys.path), sys.stdout
    stdout.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)  # This also redirects C libraries and child processes.
    sys.argv, sys.stdout = [address.rpartition(":")[0]], sys.stderr
    try:
        yield
    except JaxckptError:
        raise
    except SystemExit as error:  # Status 0 too, which a CI job would read as "it fits".
        raise FunctionError(
            f"plan: {address} exited{_location(error)}, before anything was planned. Put a "
            'script\'s own work under `if __name__ == "__main__":`.'
        ) from error
    except Exception as error:
        what = f"{type(error).__name__}{_location(error)}"
        raise FunctionError(f"plan: {address} raised {what}: {error}") from error
    finally:
        stdout.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)
        sys.argv, sys.path[:], sys.stdout = argv, path, stdout


def _location(error: BaseException) -> str:
    """The text " at file:line" for the user's innermost frame, preferring their own files."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if is_user_file(frame.filename) and Path(frame.filename).parent != Path(__file__).parent
    ]
    frames = [frame for frame in frames if "-packages" not in frame.filename] or frames
    return f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""

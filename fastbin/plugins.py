"""Importing the modules in which users register their surrogates, quantizers, schemes and blocks."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path

from fastbin.errors import FastbinError

ENTRY_POINTS = "fastbin.plugins"


def load_plugins(names: Iterable[str | PathLike[str]] = ()) -> None:
    """Import the installed packages' `fastbin.plugins` entry points, and then each of `names`.

    A name is a module's, or the path of a .py file. This runs their code, so the names must come from the
    user, and never from a model file or a run folder.
    """
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            import_module(entry.module)
        except ImportError as error:
            raise FastbinError(
                f"The installed plugin {entry.name} ({entry.module}) does not import: {error}."
            ) from error
    for name in [names] if isinstance(names, str | PathLike) else names:
        if isinstance(name, PathLike) or name.endswith(".py"):
            _import_file(Path(name).expanduser().resolve())
        else:
            _import_from(Path.cwd(), name)


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise FastbinError(f"There is no plugin at {path}.")
    if "." in path.stem:
        raise FastbinError(f"Python cannot import a file with a dot in its name. Rename {path}.")
    found = getattr(_import_from(path.parent, path.stem), "__file__", None)
    if found is None or not path.samefile(found):
        raise FastbinError(f"The plugin {path} has the name of another module ({found or path.stem}). Rename it.")


def _import_from(folder: Path, name: str) -> object:
    """The folder stays on the import path, last, for the plugin's neighbours and for a loader's workers."""
    if not name or name.startswith("."):
        raise FastbinError(f"A plugin is a module's name or a .py file, not {name!r}.")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    sys.path_importer_cache.pop(str(folder), None)  # the file may be newer than the folder's listing
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise FastbinError(f"The plugin {name} does not import: {error}.") from error
        raise FastbinError(f"There is no plugin {name!r}. Give a module's name, or the path of a .py file.") from None

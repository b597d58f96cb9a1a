"""`fastbin list`."""

import ast
import pkgutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

import timm
from tyro.conf import Positional

from fastbin.errors import unknown_choice
from fastbin.schemes import get_scheme, scheme_names


def _models() -> dict[str, str]:
    names = timm.list_models()
    own = [name for name in names if timm.model_entrypoint(name).__module__.startswith("fastbin")]
    return dict.fromkeys(own, "from fastbin") | {name: "" for name in names if name not in own}


def _scheme(name: str) -> str:
    scheme = get_scheme(name.replace("wNaM", "w4a4"))
    if scheme.weight is None or scheme.activation is None:
        return "nothing is quantized"
    bits = "binary" if scheme.is_binary else "N and M are 1 to 8, or 32 for float"
    return f"{scheme.weight.kind} weights, {scheme.activation.kind} activations; {bits}"


def _recipes() -> dict[str, str]:
    """The first line of each docstring, read without importing the training code."""
    from fastbin import recipes

    files = {
        module.name: Path(module.module_finder.path, f"{module.name}.py")  # type: ignore[union-attr]
        for module in pkgutil.iter_modules(recipes.__path__)
    }
    return {
        name: (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0] for name, file in files.items()
    }


def list_names(kind: Positional[Literal["models", "schemes", "recipes"]], pattern: Positional[str] = "*") -> None:
    """List models, schemes or recipes.

    A recipe runs as: accelerate launch -m fastbin.recipes.NAME

    Args:
        kind: What to list.
        pattern: A part of the name, or a pattern such as 'resnet*_cifar'.
    """
    if kind == "schemes":
        entries = {name: _scheme(name) for name in scheme_names()}
    else:
        entries = _models() if kind == "models" else _recipes()
    glob = (pattern if "*" in pattern else f"*{pattern}*").lower()
    chosen = {name: note for name, note in entries.items() if fnmatchcase(name.lower(), glob)}
    if not chosen:
        raise unknown_choice(kind.removesuffix("s"), pattern, entries)
    width = max(map(len, chosen))
    print("\n".join(f"{name.ljust(width)}  {note}".rstrip() for name, note in chosen.items()))

"""Errors that a user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class FastbinError(ValueError):
    """Bad input. Recipes and the command-line tool print it without a traceback."""


def unknown_choice(kind: str, name: str, choices: Iterable[str]) -> FastbinError:
    """The error for a name that is not among `choices`, naming the nearest ones."""
    nearest = get_close_matches(name, list(choices), n=3, cutoff=0)
    return FastbinError(f"Unknown {kind} {name!r}. Nearest: {', '.join(nearest)}.")

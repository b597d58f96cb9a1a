"""A recipe's --help: its flags in groups, with what most users need first."""

import ast
import inspect
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import field, fields, is_dataclass, make_dataclass
from itertools import pairwise
from typing import Annotated, Any, get_type_hints

import tyro

from fastbin.training.config import TrainConfig

MAIN, OWN = "main", "recipe"
_GROUPS = {
    MAIN: "data model scheme output epochs batch_size lr image_size resume",
    OWN: "",  # every flag that no other group lists
    "optimizer": "optimizer momentum weight_decay decay_vectors schedule milestones drop_every warmup_epochs clip_grad",
    "loss": "teacher distill_weight label_weight label_smoothing mixup ema",
    "images": "crop flip limit label_fraction val_limit held_out cache_size workers",
    "run": "seed max_steps eval_every log_every checkpoint_minutes trackers plugin",
    "hardware": "precision backend accumulate grad_checkpointing cuda_graph sync_batchnorm find_unused_parameters",
}


def show_help(defaults: TrainConfig, aloud: bool = True) -> None:
    """Print the help and exit. tyro groups by nested dataclass, so it is shown a nested twin of the flat config."""
    config = type(defaults)
    hints, notes = get_type_hints(config), _field_notes(config)
    settings = {each.name: getattr(defaults, each.name) for each in fields(config)}
    nested = [name for name, value in settings.items() if is_dataclass(value)]
    groups = {title: [name for name in names.split() if name in settings] for title, names in _GROUPS.items()}
    if "teacher" in settings:  # elsewhere the temperature is not the distillation's
        groups["loss"].insert(1, "temperature")
    placed = {name for names in groups.values() for name in names}
    groups[OWN] = [name for name in settings if name not in placed and name not in nested]
    parts: list[tuple[str, Any, Any]] = []
    for title, names in groups.items():
        flags = [
            (name, Annotated[hints[name], tyro.conf.arg(help=notes.get(name, ""))], settings[name]) for name in names
        ]
        kind = _dataclass(title, "", flags)
        parts += [(title, tyro.conf.OmitArgPrefixes[kind], kind())] if names else []  # type: ignore[valid-type, misc]
        parts += [(name, hints[name], settings[name]) for name in nested if title == OWN]
    tyro.cli(_dataclass("Help", inspect.getdoc(config) or "", parts), args=["--help"], console_outputs=aloud)


def _dataclass(name: str, description: str, members: list[tuple[str, Any, Any]]) -> type:
    typed = [(member, kind, field(default=default)) for member, kind, default in members]
    return make_dataclass(name, typed, frozen=True, namespace={"__doc__": description or " "})


def _field_notes(config: type) -> Mapping[str, str]:
    """The string under each field in the source. A subclass's replaces its parent's."""
    notes = {}
    for owner in reversed(config.__mro__):
        with suppress(OSError, TypeError):  # a class without source
            body = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body  # type: ignore[attr-defined]
            for line, below in pairwise(body):
                match line, below:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(note))):
                        notes[name] = " ".join(note.split())
    return notes

"""A recipe's first and last lines: its command line, and the start of its processes."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import tyro

from fastbin.errors import FastbinError
from fastbin.ops.backend import use_backend, uses_kernels
from fastbin.plugins import load_plugins
from fastbin.training.config import TrainConfig
from fastbin.training.folder import CHECKPOINT, check_output, saved_config
from fastbin.training.help import show_help
from fastbin.training.log import check_trackers
from fastbin.training.processes import create_accelerator, on_main, reseed

Config = TypeVar("Config", bound=TrainConfig)


@dataclass(frozen=True)
class Process:
    """This process's place in the run."""

    device: torch.device
    rank: int
    world_size: int


def start(config: TrainConfig) -> Process:
    """Join the other processes, refuse what is sure to fail, and seed all ranks alike.

    Call it before building the data and the model.
    """
    load_plugins(config.plugin)
    accelerator = create_accelerator()
    process = Process(accelerator.device, accelerator.process_index, accelerator.num_processes)
    if config.batch_size % process.world_size:
        raise FastbinError(
            f"--batch-size {config.batch_size} cannot be shared evenly by {process.world_size} processes."
        )
    with use_backend(config.backend):
        uses_kernels(torch.empty(0, device=process.device))
    check_trackers(config)
    on_main(lambda: check_output(config))
    reseed(process.device, config.seed)
    return process


def run_recipe(
    main: Callable[[Config], object],
    defaults: Config,
    demo: Mapping[str, Any] | None = None,
    args: Sequence[str] | None = None,
    defaults_for: Callable[[Config], Config] | None = None,
    fit_defaults: Callable[[Config, Config], Config] | None = None,
) -> None:
    """Call `main` with the command line's config, and end on a FastbinError with its message alone.

    Flags have the last word over `defaults`, which the next three change in this order.

    Args:
        defaults_for: Maps a first reading of the flags to new defaults.
        demo: Fields that take the place of the defaults when there is no --data.
        fit_defaults: Maps the defaults so far, and the config that they give, to defaults that suit the data.
        args: The command line, if not the process's own.
    """
    is_first = os.environ.get("RANK", "0") == "0"
    if {"-h", "--help"} & set(sys.argv[1:] if args is None else args):
        show_help(defaults, is_first)

    def parse(default: Config) -> Config:
        try:
            with redirect_stderr(StringIO()):
                return tyro.cli(type(default), default=default, args=args, console_outputs=False)
        except SystemExit as stop:  # tyro catches the config's own refusals too, and draws a box around them
            cause = stop.__context__
            while cause and not isinstance(cause, FastbinError):
                cause = cause.__context__
        if cause:
            raise cause
        # Aloud this time: it is a flag that tyro cannot read.
        return tyro.cli(type(default), default=default, args=args, console_outputs=is_first)

    try:
        config = parse(defaults)
        load_plugins(config.plugin)
        if defaults_for is not None:
            defaults = defaults_for(config)
            config = parse(defaults)
        if config.data is None and demo is not None:
            defaults = replace(defaults, **demo)
            config = parse(defaults)
            if is_first:
                print("No --data given: running a short demonstration on scikit-learn's digits.", flush=True)
        if fit_defaults is not None:
            defaults = fit_defaults(defaults, config)
            config = parse(defaults)
        if config.resume and config.output and (config.output / CHECKPOINT).exists():
            config = parse(defaults.continuing(saved_config(config.output)))
        with use_backend(config.backend):
            main(config)
    except FastbinError as error:
        sys.exit(f"error: {error}")
    except torch.OutOfMemoryError as error:
        sys.exit(f"error: {error}\nRaise --accumulate, or lower --batch-size or --image-size.")
    except KeyboardInterrupt:
        sys.exit(130)
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()

"""`fastbin COMMAND`, or `python -m fastbin.cli COMMAND`."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

import tyro

from fastbin.cli.check import check
from fastbin.cli.classify import evaluate, predict
from fastbin.cli.latency import bench
from fastbin.cli.listing import list_names
from fastbin.cli.model_files import export, summary
from fastbin.cli.plot import PLOTS
from fastbin.cli.quantize import quantize
from fastbin.errors import FastbinError
from fastbin.plugins import load_plugins

DESCRIPTION = """Inspect, evaluate and export binary and 2-8 bit networks.

With any command, --plugin MODULE imports your own quantizers, schemes and blocks first.
To train one, launch a recipe: accelerate launch -m fastbin.recipes.qat --help"""


def plot() -> None:
    """Draw features, weights, training curves or predictions."""


COMMANDS: dict[str, Callable[..., None]] = {
    "summary": summary,
    "quantize": quantize,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "bench": bench,
    "check": check,
    "list": list_names,
    "plot": plot,  # its line in --help: the figures have a parser of their own
}


def _without_plugins(arguments: list[str]) -> list[str]:
    """Load the plugins, which any command takes, and return the other arguments."""
    parser = argparse.ArgumentParser("fastbin", add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", action="append", default=[])
    own, others = parser.parse_known_args(arguments)
    load_plugins(own.plugin)
    return others


def _run(arguments: list[str]) -> None:
    arguments = _without_plugins(arguments)
    if arguments == ["--version"]:
        print(f"fastbin {version('fastbin')}")
    elif arguments[:1] == ["plot"]:
        tyro.extras.subcommand_cli_from_dict(
            PLOTS, prog="fastbin plot", description=plot.__doc__, args=arguments[1:] or ["--help"]
        )
    else:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="fastbin", description=DESCRIPTION, args=arguments or ["--help"]
        )


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
    except BrokenPipeError:  # as in `fastbin list models | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FastbinError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

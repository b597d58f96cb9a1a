"""Model files on the Hugging Face Hub."""

import re
from pathlib import Path

from fastbin.errors import FastbinError
from fastbin.models.files.model_file import RUN_MODEL

PREFIX = "hf-hub:"
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"(?P<repo>{_PART}/{_PART})(/(?P<file>{_PART}(/{_PART})*))?(@(?P<revision>[\w./-]+))?")
_FILE_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth")
_DEFAULT_RUNS = "runs"


def is_hub_name(source: str) -> bool:
    """Whether `source` has the prefix, or is an owner/name that cannot be meant as a path.

    A mistyped path must not load a stranger's model, so the owner may be no folder here, nor `runs`.
    """
    if source.startswith(PREFIX):
        return True
    match, owner = _NAME.fullmatch(source), source.partition("/")[0]
    if match is None or match["file"] or source.endswith(_FILE_SUFFIXES):
        return False
    return owner != _DEFAULT_RUNS and not Path(owner).exists()


def download(name: str) -> Path:
    """The file that [hf-hub:]owner/name[/file][@revision] names, through the Hub's cache."""
    from huggingface_hub import errors, hf_hub_download

    match = _NAME.fullmatch(name.removeprefix(PREFIX))
    if match is None:
        raise FastbinError(f"{name!r} is not of the form {PREFIX}owner/name[/file][@revision].")
    file = match["file"] or RUN_MODEL
    try:
        return Path(hf_hub_download(match["repo"], file, revision=match["revision"]))
    except (OSError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        here = "" if name.startswith(PREFIX) else f"There is no folder {name} here. "
        raise FastbinError(f"{here}Cannot get {file} of {match['repo']} from the Hugging Face Hub: {error}") from error

"""Installs into folders outside the checkout, with the dependencies of this environment and no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINKED = ("kernels", "recipes")
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--quiet"]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def call(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("fastbin", *LINKED):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICEN[CS]E*")):
        shutil.copy(file, folder)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy the sources"]):
        call(*git, *command, cwd=folder)
    return folder


def assert_complete(target, repository):
    linked = {f"{name}/{file}" for name in LINKED for file in files_in(repository / name)}
    assert files_in(target / "fastbin") == files_in(repository / "fastbin") | linked
    assert {entry.name for entry in target.iterdir() if entry.suffix != ".dist-info"} == {"fastbin", "bin"}


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    """Built from a clone made without links, as git makes them on Windows."""
    folder = tmp_path_factory.mktemp("wheel")
    call("git", "clone", "-c", "core.symlinks=false", repository, "clone", cwd=folder)
    assert (folder / "clone" / "fastbin" / "kernels").is_file()
    call(*PIP, "wheel", *OFFLINE, "./clone", cwd=folder)
    call(*PIP, "install", *OFFLINE, "--no-compile", "--target", "target", *folder.glob("*.whl"), cwd=folder)
    assert_complete(folder / "target", repository)
    return folder / "target"


def test_a_git_url_installs_every_module_and_nothing_else(repository, tmp_path):
    call(
        *PIP,
        "install",
        *OFFLINE,
        "--no-compile",
        "--target",
        "target",
        f"git+{repository.as_uri()}",
        cwd=tmp_path,
    )
    assert_complete(tmp_path / "target", repository)


def test_the_main_job_runs_from_the_wheel(from_wheel, tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes", "1"]
    flags = ["--max-steps", "1", "--batch-size", "8", "--val-limit", "10", "--output", "run"]
    # The bytecode that is left behind shows which copy ran.
    environment = {"PYTHONPATH": str(from_wheel), "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""}
    call(*launch, "-m", "fastbin.recipes.cmim_imagenet", *flags, cwd=tmp_path, **environment)
    assert json.loads((tmp_path / "run" / "result.json").read_text())["samples"] == 10
    assert list((from_wheel / "fastbin" / "recipes" / "__pycache__").glob("cmim_imagenet*"))


IMPORT = """
import json, sys, timm, torch
torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = None
before = set(sys.modules)
import fastbin
added = {name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
import kernels
from fastbin.kernels import launch
print(json.dumps([sorted(added), launch.__file__, kernels.OWNER, callable(fastbin.export)]))
"""


def test_import_is_light_leaves_cuda_alone_and_lives_beside_another_kernels_package(from_wheel, tmp_path):
    (tmp_path / "others" / "kernels").mkdir(parents=True)
    (tmp_path / "others" / "kernels" / "__init__.py").write_text("OWNER = 'another'")
    # The checkout's own kernels/ comes first on the path, and still must not hide the other.
    path = os.pathsep.join(map(str, (from_wheel, ROOT, tmp_path / "others")))
    added, file, owner, is_function = json.loads(call(sys.executable, "-c", IMPORT, cwd=tmp_path, PYTHONPATH=path))
    assert set(added) <= {"fastbin", "torch", "timm", "safetensors", "einops", "greenlet"}
    assert Path(file).is_relative_to(from_wheel)
    assert (owner, is_function) == ("another", True)

"""The manual names what exists, and its links lead somewhere."""

import inspect
import pkgutil
import re
from pathlib import Path

import fastbin
from fastbin.cli.__main__ import COMMANDS

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")


def test_the_reference_has_every_public_name_and_command():
    listed = set(re.findall(r"`(?:with )?(\w+)", API))
    assert {*fastbin.__all__, *COMMANDS} - listed == set()


def test_the_reference_gives_real_arguments_and_paths():
    for name, arguments in re.findall(r"^\| `(?:with )?(\w+)\((.*?)\)", API, re.MULTILINE):
        documented, real = re.findall(r"\w+", arguments), list(inspect.signature(getattr(fastbin, name)).parameters)
        assert [each for each in real if each in documented or "..." not in arguments] == documented
    for path in re.findall(r"`([a-z]+\.[\w.]+)`", API.partition("## In subpackages")[2]):
        assert pkgutil.resolve_name(f"fastbin.{path}").__doc__, path


def test_the_architecture_names_real_files():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "fastbin" / path).exists()] == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("bench/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []

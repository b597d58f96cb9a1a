"""Markdown from stored text, and the places in a page that are generated."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from bench.rows import Row

Key = TypeVar("Key", bound=Hashable)

_GENERATED = re.compile(r"^(<!-- generated: ([\w-]+) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)


def fill(page: str, parts: Mapping[str, str]) -> str:
    """Replace what stands between `<!-- generated: NAME -->` and `<!-- end -->`, for each of the parts."""
    found = [match[2] for match in _GENERATED.finditer(page)]
    if sorted(found) != sorted(parts):
        raise ValueError(f"The page must mark each of {sorted(parts)} once, and marks {sorted(found)}.")
    return _GENERATED.sub(lambda match: f"{match[1]}\n{parts[match[2]]}\n\n{match[3]}", page)


def text(value: object) -> str:
    """Stored text stays text: on one line, and with no markup."""
    return re.sub(r"([\\`*|<>\[\]&~$]|(?<!\w)_|_(?!\w)|^#)", r"\\\1", " ".join(str(value).split()))


def code_block(lines: Iterable[str]) -> str:
    body = "\n".join(" ".join(line.splitlines()) for line in lines).replace("<!--", "< !--")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}sh\n{body}\n{fence}"


def table(lines: Sequence[Mapping[str, object]]) -> str:
    """A column for each key that has a value in any line."""
    columns = [
        name
        for name in dict.fromkeys(name for line in lines for name in line)
        if any(line.get(name) is not None for line in lines)
    ]
    cells = [[text(name) for name in columns], ["---"] * len(columns)]
    cells += [["" if line.get(name) is None else text(line[name]) for name in columns] for line in lines]
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def paragraphs(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def number(value: float) -> str:
    """Three significant digits, and all those of a larger whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def provenance(rows: Sequence[Row]) -> str:
    """For example "torch 2.14.1, triton 3.8.0, timm 1.0.32; commit 1a945e6"."""

    def each(values: Iterable[object]) -> str:
        return " and ".join(dict.fromkeys(str(value) for value in values if value))

    packages = {name: each(row["versions"].get(name) for row in rows) for name in ("torch", "triton", "timm")}
    versions = ", ".join(f"{name} {found}" for name, found in packages.items() if found)
    return f"{versions}; commit {each(row['commit'] or 'unknown' for row in rows)}"

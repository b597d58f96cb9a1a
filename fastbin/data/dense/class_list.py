"""classes.txt: the names of a segmentation set's mask values."""

import re
from collections.abc import Set
from itertools import pairwise
from pathlib import Path

from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError

LEAST_GREY_STEP = 16
_COMMENT = re.compile(r"(^|\s)(#|//)(\s.*|$)|^\s*(#|//|;|%|--).*")
_HEADING = re.compile(
    r"(?i).*:|__ignore__|((id|index|value)\W+)?(class(es)?|labels?|categor(y|ies)|names?)([ _]names?)?"
)
_NUMBERED = re.compile(r"(\d+)(?:\s*[:,;=]\s*|\s+)(\S.*)")
_TITLE = re.compile(r"(?i)\b(classes|labels|categories|(class|label) (list|names))\b")
_NUMBER_LAST = re.compile(r"(.*?[^\s:,;=])[\s:,;=]+(\d+)")


def read_class_list(file: Path, values: Set[int]) -> dict[int, str]:
    """The name of each mask value. `values` are those that the masks hold, without the void label.

    Line i names value i, comments and a heading aside, unless every line starts or ends with its value.
    """
    with naming_file(file, "it must be UTF-8"):
        text = file.read_text(encoding="utf-8-sig")
    lines = [_COMMENT.sub("", line).strip() for line in text.rstrip().splitlines() if not _COMMENT.fullmatch(line)]
    first = next((place for place, line in enumerate(lines) if line), None)
    highest = max(values, default=0)
    has_spare_line = sum(map(bool, lines)) > highest + 1
    if first is not None and (_HEADING.fullmatch(lines[first]) or (has_spare_line and _TITLE.search(lines[first]))):
        lines = lines[first + 1 :]
    written = [line for line in lines if line]
    numbered = [found for line in written if (found := _NUMBERED.fullmatch(line))]
    if len(numbered) == len(written) == len({int(found[1]) for found in numbered}):
        return dict(sorted((int(found[1]), found[2]) for found in numbered))
    trailing = {int(found[2]): found[1] for line in written if (found := _NUMBER_LAST.fullmatch(line))}
    if len(set(trailing.values())) == len(written) and trailing.keys() >= values:  # not "zone 1", "zone 2"
        return dict(sorted(trailing.items()))
    if highest >= len(lines) and are_grey_levels(values):
        if len(values) != len(written):
            raise FastbinError(
                f"{file} has {len(written)} names for the grey levels {sorted(values)}. "
                "Start each line with its level: `128 road`."
            )
        return dict(zip(sorted(values), written, strict=True))
    # An empty line holds a value's place, unless the masks use that value and none past the names.
    if highest < len(written) and any(not lines[value] for value in values):
        lines = written
    return {value: line or str(value) for value, line in enumerate(lines)}


def are_grey_levels(values: Set[int]) -> bool:
    """Whether these were chosen to be told apart by eye, as 0, 128 and 255 are, and not counted from 0."""
    levels = sorted(values)
    gaps = [above - below for below, above in pairwise(levels)]
    return bool(gaps) and min(gaps) >= LEAST_GREY_STEP and (len(levels) == 2 or levels[-2] >= 2 * LEAST_GREY_STEP)

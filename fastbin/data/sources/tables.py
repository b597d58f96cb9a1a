"""Reading a table of image names and labels, as spreadsheets and competitions write them."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.errors import FastbinError

DELIMITERS = "\t;,|"
SAMPLED_ROWS = 100
FEW_CLASSES = 20
LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "species", "breed", "diagnosis", "dx")
BOXES_HEADER = "predictionstring"  # ImageNet on Kaggle: "n01440764 1 2 3 4 n01440764 5 6 7 8"
SPLIT_HEADERS = ("split", "set", "subset", "partition", "isvalid")
FILE_HEADER = re.compile("file|image|img|path|photo|picture")
ID_HEADERS = ("id", "name")
NO_LABEL = re.compile(r"(?i)[?-]?|#?n/?a|nan|null|-?inf|#[a-z/0]+[!?]")  # with a spreadsheet's #REF! and the like
NUMBER = re.compile(r"(?i)-?\d{1,30}([.,]\d+)?(e[+-]\d\d)?")


class NoLabelColumnError(FastbinError):
    """A table that names the images, and may be about something else than their classes."""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Entry(NamedTuple):
    """What a table says of one image."""

    line: int
    label: str
    """Empty if the cell is."""
    split: str
    """The cell of the split column in lower case, if there is such a column."""


class _Fit(NamedTuple):
    """The signs that a column names the images, the surest first."""

    has_suffix: bool
    has_file_header: bool
    has_id_header: bool
    is_shuffled: bool
    """It names most images, and not in rising order as row numbers would."""
    images: int


class NameIndex:
    """Finds images by what a cell calls them: with or without folders, suffix, capitals and leading zeros."""

    def __init__(self, names: Iterable[tuple[int, str]]) -> None:
        self.names = dict(names)
        self.by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for image, name in self.names.items():
            self.by_stem[_stem(name)].append(image)

    def find(self, cell: str) -> list[int]:
        """The images that fit best. More than one if the cell does not tell them apart."""
        found = self.by_stem.get(_stem(cell), []) if cell else []
        if len(found) < 2:
            return found
        scores = [_likeness(cell, self.names[image]) for image in found]
        return [image for image, score in zip(found, scores, strict=True) if score == max(scores)]


def _stem(name: str) -> str:
    name = unicodedata.normalize("NFC", name.replace("\\", "/").rpartition("/")[2]).lower()
    stem = name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name
    number = stem.removesuffix(".0")
    return number.lstrip("0") or "0" if number.isdecimal() else stem


def _likeness(cell: str, name: str) -> tuple[int, bool, bool, bool]:
    """How many folders agree; whether the name does, with and without its suffix; and whether it is no test image."""
    (*folders, file), (*own_folders, own_file) = cell.replace("\\", "/").split("/"), name.split("/")
    shared = sum(takewhile(bool, map(str.__eq__, reversed(folders), reversed(own_folders))))
    return shared, file == own_file, file == own_file.rpartition(".")[0], not name.lower().startswith("test")


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[Row]

    @classmethod
    def read(cls, path: Path) -> "Table":
        # Names are decoded as the file system's are. A label that is not UTF-8 is refused where it is used.
        with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            lines = file.readlines()
        if "\0" in "".join(lines[:2]):
            raise NoLabelColumnError(f"{path} is UTF-16, or no text. Save it as CSV UTF-8.")
        reader = csv.reader(lines, delimiter=_delimiter(lines[:SAMPLED_ROWS]), skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise FastbinError(f"Cannot read line {reader.line_num} of {path}: {error}.") from None
        return cls(path, [row for row in rows if any(row.cells)])

    def entries(self, images: NameIndex) -> dict[int, Entry]:
        """What the table says of each of the images that it names."""
        if (files := self._file_column(images)) is None:
            return {}
        named = [(row, found) for row in self.rows if (found := images.find(row.cell(files)))]
        header = self._header(named[0][0])
        split = next((header.index(word) for word in SPLIT_HEADERS if word in header), None)
        labels = self._labels([row for row, _ in named], header, taken={files, split})
        entries: dict[int, Entry] = {}
        for (row, (image, *others)), label in zip(named, labels, strict=True):
            if others:
                first, second = images.names[image], images.names[others[0]]
                raise self._error(row, f"{row.cell(files)!r} could be {first} or {second}. Write its whole path")
            entry = Entry(row.line, self._checked(row, label), "" if split is None else row.cell(split).lower())
            if (before := entries.setdefault(image, entry)).label.casefold() != entry.label.casefold():
                raise self._error(
                    row,
                    f"{row.cell(files)} is labelled {entry.label!r}, and in line {before.line} {before.label!r}. "
                    "An image has one class",
                )
        self._refuse_odd_ones_out(entries.values())
        return entries

    def _file_column(self, images: NameIndex) -> int | None:
        """Row numbers and numeric labels can pass for the names of files such as 7.png, so the best fit wins."""
        sample = self.rows[:SAMPLED_ROWS] + self.rows[SAMPLED_ROWS :: len(self.rows) // SAMPLED_ROWS + 1]
        columns = range(max((len(row.cells) for row in sample), default=0))
        counts = [len({image for row in self.rows for image in images.find(row.cell(at))}) for at in columns]
        if not any(counts):
            return None

        def fit(column: int) -> _Fit:
            cells = [row.cell(column).lower() for row in sample]
            numbers, top = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 20], set(cells[:5])
            names_most = counts[column] >= 0.9 * max(counts) and top.isdisjoint(LABEL_HEADERS)
            return _Fit(
                has_suffix=any(cell.endswith(IMAGE_SUFFIXES) for cell in cells),
                has_file_header=any(map(FILE_HEADER.search, top)),
                has_id_header=not top.isdisjoint(ID_HEADERS),
                is_shuffled=names_most and numbers != sorted(numbers),
                images=counts[column],
            )

        fits = {column: fit(column) for column in columns if 2 * counts[column] > max(counts)}
        chosen = max(fits, key=fits.__getitem__)
        best = fits.pop(chosen)
        if not (best.has_suffix or best.has_file_header) and any(other.is_shuffled for other in fits.values()):
            raise NoLabelColumnError(f"Two columns of {self.path} could name the images. Head the right one `file`.")
        return chosen

    def _header(self, first: Row) -> list[str]:
        """The column names in lower-case letters. Titles and notes may stand above them."""
        above = [row for row in self.rows[:SAMPLED_ROWS] if row.line < first.line and sum(map(bool, row.cells)) > 1]
        words = [[re.sub(r"[\W_]", "", cell).lower() for cell in row.cells] for row in above]
        labelled = [row for row in words if {*LABEL_HEADERS, BOXES_HEADER}.intersection(row)]
        return labelled[-1] if labelled else max(words, key=lambda row: sum(map(bool, row)), default=[])

    def _labels(self, rows: list[Row], header: list[str], taken: set[int | None]) -> list[str]:
        width = max(len(row.cells) for row in rows)
        free = [column for column in range(max(width, len(header))) if column not in taken]
        if BOXES_HEADER in header:
            return [row.cell(header.index(BOXES_HEADER)).partition(" ")[0] for row in rows]
        for word in LABEL_HEADERS:
            if word in header and header.index(word) in free:
                return [self._whole_cell(row, header.index(word), header) for row in rows]
        free = [column for column in free if any(row.cell(column) for row in rows)]
        free = [column for column in free if not _counts_rows(rows, column)] or free
        kinds = len({row.cell(column) for row in rows for column in free})
        is_free_text = header and (kinds > max(len(rows) / 2, FEW_CLASSES) or 3 < kinds == len(rows))
        if len(free) < 2 and not is_free_text:
            return [self._whole_cell(row, free[0], header) if free else "" for row in rows]
        if not header and self.path.name == "val_annotations.txt":  # Tiny ImageNet: name, class, box
            return [row.cell(1) for row in rows]
        if header and all(row.cell(column) in ("0", "1", "0.0", "1.0") for row in rows for column in free):
            return self._one_hot(rows, free)
        raise NoLabelColumnError(f"It is unclear which column of {self.path} holds the classes. Head it `label`.")

    def _whole_cell(self, row: Row, column: int, header: list[str]) -> str:
        if header and any(row.cells[len(header) :]):
            raise self._error(row, "it has more cells than the header. Put labels that hold a separator in quotes")
        return row.cell(column)

    def _one_hot(self, rows: list[Row], columns: list[int]) -> list[str]:
        names = next(row for row in self.rows if all(map(row.cell, columns)))
        labels = []
        for row in rows:
            marked = [names.cell(column) for column in columns if float(row.cell(column))]
            if len(marked) > 1:
                raise self._error(row, f"it marks both {marked[0]!r} and {marked[1]!r}. An image has one class")
            labels.append("".join(marked))
        return labels

    def _checked(self, row: Row, label: str) -> str:
        if re.search("[\udc80-\udcff]", label):
            raise self._error(row, f"{label!r} is not UTF-8. Save the table as CSV UTF-8")
        if re.search(r"[\x00-\x08\x0e-\x1f]", label):
            raise self._error(row, f"{label!r} holds a control character")
        if NUMBER.fullmatch(label):
            if (number := float(label.replace(",", "."))) % 1:
                raise self._error(row, f"{label} is a measurement, not a class")
            label = str(int(label) if label.isdecimal() else int(number))
        return "" if NO_LABEL.fullmatch(label) else label

    def _refuse_odd_ones_out(self, entries: Collection[Entry]) -> None:
        """Among numbered classes, a word is a note and -1 stands for no label, unless the classes are -1 and 1."""
        labels = {entry.label for entry in entries} - {""}
        odd = [entry for entry in entries if entry.label and not entry.label.isdecimal()]
        if odd and 4 * len(odd) <= len(entries) and labels != {"-1", "1"}:
            fault = f"{odd[0].label!r} is no class number, as the other labels are. If it is a class, number it too"
            raise self._error(Row(odd[0].line, []), fault)

    def _error(self, row: Row, fault: str) -> FastbinError:
        return FastbinError(f"Line {row.line} of {self.path}: {fault}.")


def _delimiter(lines: list[str]) -> str:
    """The one that splits most lines. csv.Sniffer is misled by a title."""
    plain = [re.sub('"[^"]*"', "", line) for line in lines if line.strip()]
    best = max(DELIMITERS, key=lambda delimiter: sum(delimiter in line for line in plain))
    return best if 2 * sum(best in line for line in plain) >= sum(" " in line.strip() for line in plain) else " "


def _counts_rows(rows: list[Row], column: int) -> bool:
    """Whether the column is an index, as pandas writes one."""
    cells = [row.cell(column) for row in rows]
    return all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)

"""CSV as spreadsheets save it, to a header and rows.

The header is found by its column names, which also settles the delimiter and skips any title.
"""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from data import InputError
from support.readers.listing import Listing, fold, number, read_text
from support.readers.scans import SUFFIXES

# Column names, in lower case and without spaces or punctuation.
IMAGE = re.compile(r"(image|img|file|photo|picture|scan)s?(file)?(name|path|id|index)?|path")
ID = re.compile(r"id|idcode|name")
LABEL = re.compile(
    r"(class|label|category|finding)(s|es|name|labels?)?|diagnosis|dx|target|level|diseaserisk"
    r"|(retinopathy|dr|adjudicateddr)?grade"
)
_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1.234: about one, or over a thousand?
_FOUR_NAMES = re.compile(r"[^\[(]*[\[(]\s*" + r"[,;\s]+".join([r"([a-zA-Z]\w*)"] * 4) + r"\s*[\])]")


@dataclass
class Sheet:
    path: Path
    delimiter: str
    columns: list[str]
    rows: dict[int, list[str]]  # by line number; each as long as `columns`

    def named(self, pattern: re.Pattern[str] | str) -> list[int]:
        return [i for i, name in enumerate(self.columns) if re.fullmatch(pattern, key(name))]

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values() if row[column]]

    def problem(self, what: str) -> InputError:
        columns = ", ".join(filter(None, self.columns))
        return InputError(f"{self.path}: {what}; its columns are {columns}")

    def index(self, name: str) -> int:
        found = [i for i, column in enumerate(self.columns) if column == name]
        found = found or self.named(key(name))
        if len(found) != 1:
            raise self.problem(f"{'more than one' if found else 'no'} column {name!r}")
        return found[0]

    def decimal_mark(self, columns: tuple[int, ...]) -> str:
        """'.' or ',' if these columns show which, as 1,5 does and 1,500 does not; else ''."""
        cells = (cell for column in columns for cell in self.values(column))
        telling = (re.search(r"([.,])\d+$", cell) for cell in cells if not _GROUPED.fullmatch(cell))
        marks = {match[1] for match in telling if match}
        return marks.pop() if len(marks) == 1 else "." if self.delimiter == "," else ""


def parse(path: Path, listing: Listing) -> Sheet:
    text = read_text(path)
    _, delimiter, start = max(_header(text, d, listing.hints.image_column) for d in ",;\t|")
    reader = _reader(text, delimiter, strict=True)
    rows, line = {}, 1
    try:
        for index, row in enumerate(reader):
            # An apostrophe is how spreadsheets, and our own tables, keep =1+1 as text.
            cells = [
                re.sub(r"^'(?=\s*[-=+@])", "", cell.strip("\0").strip()).strip() for cell in row
            ]
            if index >= start and any(cells):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: check the quotation marks ({error})") from None
    if len(rows) < 2:
        raise InputError(f"{path}: the table has no rows under a header")
    first = min(rows)
    columns = rows.pop(first)
    if any(is_file_name(name) or listing.has(name) for name in columns):
        raise InputError(f"{path}, line {first}: expected a header, such as image,label")
    rows = {line: row for line, row in rows.items() if row != columns}
    _spread(columns, rows, path)
    width = max(i for i, name in enumerate(columns, 1) if name)
    for line, row in rows.items():
        if any(row[width:]):
            raise InputError(
                f"{path}, line {line}: more cells than the header has names; "
                f"put quotation marks around text that holds {delimiter!r}"
            )
        rows[line] = (row + [""] * width)[:width]
    return Sheet(path, delimiter, columns[:width], rows)


def _spread(columns: list[str], rows: dict[int, list[str]], path: Path) -> None:
    """`Bbox [x,y,w,h]` becomes four columns, whether it stands over four cells or over one."""
    for i, name in enumerate(columns):
        if match := _FOUR_NAMES.fullmatch(name):
            cells = {
                n: re.findall(r"[^\s,;()\[\]]+", "".join(r[i : i + 1])) for n, r in rows.items()
            }
            in_one = any(len(found) > 2 for found in cells.values())
            if not in_one and any(columns[i + 1 : i + 4]):
                continue
            columns[i : i + (1 if in_one else 4)] = match.groups()
            for line, found in cells.items() if in_one else ():
                if len(found) not in (0, 4):
                    raise InputError(f"{path}, line {line}: {name!r} must hold four numbers")
                rows[line][i : i + 1] = found or [""] * 4
            return


def _reader(text: str, delimiter: str, strict: bool) -> Any:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _header(text: str, delimiter: str, image_column: str | None) -> tuple[tuple, str, int]:
    """How well the delimiter fits the first rows, and which of them is then the header."""
    reader = _reader(text[:100_000], delimiter, strict=False)
    rows = [[cell.strip() for cell in row if cell.strip()] for row in islice(reader, 100)]
    wide = [i for i, row in enumerate(rows) if len(row) > 1]
    usual = sorted(len(rows[i]) for i in wide)[len(wide) // 2] if wide else 0
    known = {key(image_column or "image"), "xmin"}

    def fit(i: int) -> tuple[int, bool]:
        """Known names count first. Without any, a title is narrower than the rows under it."""
        keys = map(key, rows[i])
        count = sum(k in known or any(p.fullmatch(k) for p in (IMAGE, ID, LABEL)) for k in keys)
        return count, len(rows[i]) >= usual

    if not wide:
        return (0, 0, delimiter == ","), delimiter, 0
    start = max(wide, key=fit)
    return (fit(start)[0], len(wide), delimiter == ","), delimiter, start


def cell_number(cell: str, point: str, where: str) -> float:
    if _GROUPED.fullmatch(cell) and not point:
        raise InputError(f"{where}: {cell} is ambiguous; save numbers without thousands separators")
    marks = re.findall("[.,]", cell)
    decimal = point if _GROUPED.fullmatch(cell) else "".join(marks[-1:])
    thousands = "," if decimal == "." else "."
    text = re.sub(rf"(?<=\d)[{thousands}\s'](?=\d{{3}}\b)", "", cell)
    return number(text.replace(",", "."), where)


def is_file_name(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def key(name: str) -> str:
    return re.sub(r"[\W_]", "", fold(name))

"""CSV tables as spreadsheets save them: one box a row, or one image and its labels a row.

The header is found by its column names, which also settles the delimiter and skips any title.
A column is chosen when only one fits. Otherwise the error lists them all, and the user chooses.
"""

import csv
import io
import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from data import InputError
from support.readers.listing import Box, Entry, Listing, fold, number, read_text, split_named, words
from support.readers.scans import is_image

# Column names, in lower case and without spaces or punctuation.
_IMAGE = re.compile(r"(image|img|file|photo|picture|scan)s?(file)?(name|path|id|index)?|path")
_ID = re.compile(r"id|idcode|name")
_LABEL = re.compile(
    r"(class|label|category|finding)(s|es|name|labels?)?|diagnosis|dx|target|level|diseaserisk"
    r"|(retinopathy|dr|adjudicateddr)?grade"
)
_SPLIT = re.compile(r"split|set|subset|partition")
_CORNERS = ("xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom")
_SIZES = (
    "x y w h",
    "x y width height",
    "xmin ymin w h",
    "xmin ymin width height",
    "left top width height",
    "bboxx bboxy bboxwidth bboxheight",
)
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_FLAGS |= {"1.0": True, "0.0": False, "1,0": True, "0,0": False}
_GROUPED = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # 1.234: about one, or over a thousand?
_NO_LABEL = ("", "nan", "na", "n/a", "#n/a", "null")


class UnrelatedTable(InputError):
    """No column of it names images, so it may have nothing to do with the labels."""


@dataclass
class Table:
    """One file, and how it was understood."""

    path: Path
    delimiter: str
    columns: list[str]
    rows: dict[int, list[str]]  # by line number; each as long as `columns`
    image: int = 0  # this and the rest are indices into `columns`
    labels: tuple[int, ...] = ()  # several are 0/1 flags, one per class
    box: tuple[int, ...] = ()
    corners: bool = False  # the box ends with its far corner, not with its width and height

    def named(self, pattern: re.Pattern[str]) -> list[int]:
        return [i for i, name in enumerate(self.columns) if pattern.fullmatch(_key(name))]

    def values(self, column: int) -> list[str]:
        return [row[column] for row in self.rows.values() if row[column]]

    def label_keys(self) -> set[str]:
        return {_key(self.columns[i]) for i in self.labels + self.box}

    def problem(self, what: str) -> str:
        return f"{self.path}: {what}; its columns are {', '.join(filter(None, self.columns))}"

    def index(self, name: str) -> int:
        found = [i for i, column in enumerate(self.columns) if column == name]
        found = found or [i for i, column in enumerate(self.columns) if _key(column) == _key(name)]
        if len(found) != 1:
            raise InputError(self.problem(f"{'more than one' if found else 'no'} column {name!r}"))
        return found[0]


def read_tables(
    paths: list[Path], listing: Listing, image_column: str | None, label_column: str | None
) -> tuple[list[Table], list[UnrelatedTable]]:
    """The tables that hold labels, and what is wrong with those that name no images."""
    paths = [path for path in paths if "submission" not in words(path.stem)] or paths
    if any(listing.split(path) == "train" for path in paths):
        listing.warn("tables of no split, not used", [p for p in paths if not listing.split(p)])
        paths = list(filter(listing.split, paths))
    tables: list[Table] = []
    unrelated = []
    for path in sorted(paths, key=lambda path: listing.split(path) == "test"):
        try:
            table = _open(path, listing, image_column, label_column)
        except UnrelatedTable as error:
            if listing.split(path):
                raise
            unrelated.append(error)
            continue
        if tables and listing.split(path) == "test":
            alike = tables[0].label_keys() & set(map(_key, table.columns))
            if not (alike or table.box or table.named(_LABEL)):
                listing.warnings.append(f"{listing.name(path)} has no labels and is left out")
                continue
        chosen = label_column
        table.labels = _chosen_labels(table, chosen) if chosen else _label_columns(table, listing)
        tables.append(table)
        if table.label_keys() != tables[0].label_keys():
            raise InputError(
                f"{path}: its label columns are not those of {tables[0].path}; "
                "rename them, or give the path of one table in place of the folder"
            )
    return tables, unrelated


def _open(
    path: Path, listing: Listing, image_column: str | None, label_column: str | None
) -> Table:
    table = _parse(path, listing, image_column)
    table.image = table.index(image_column) if image_column else _image_column(table, listing)
    keys = [_key(name) for name in table.columns]
    for layout in _CORNERS + _SIZES:
        if set(layout.split()) <= set(keys):
            table.box, table.corners = tuple(map(table.index, layout.split())), layout in _CORNERS
            break
    else:
        if {"xmin", "xmax", "x1", "bbox", "xcenter", "cx"} & set(keys) and not label_column:
            raise InputError(table.problem("boxes need the columns xmin, ymin, xmax and ymax"))
    return table


def table_entries(table: Table, listing: Listing, names: dict[str, str]) -> list[Entry]:
    path, splits, point = table.path, _splits(table, listing), _decimal_mark(table)
    entries: dict[tuple[Path | str, str | None], Entry] = {}
    keys = [_key(name) for name in table.columns]
    for line, row in table.rows.items():
        where, name, split = f"{path}, line {line}", row[table.image], splits[line]
        if not name:
            raise InputError(f"{where}: {table.columns[table.image]!r} is empty")
        image = listing.find(name, path, split) or name
        labels = _labels(table, row, where)
        entry = entries.setdefault((image, split), Entry(image, path, split))
        if not table.box:
            if entry.labels and entry.labels != labels:
                raise InputError(
                    f"{where}: {name!r} has another label above; "
                    "if both hold, write them in one cell with ; between"
                )
            entry.labels = labels
        elif any(row[i].lower() not in _NO_LABEL for i in table.box):  # else: it has no boxes
            entry.boxes.append(_box(table, row, point, where))
            entry.labels.append(
                row[table.labels[0]] if table.labels else listing.default_class(names)
            )
            if table.corners and "width" in keys and "height" in keys:
                entry.size = _image_size(table, row, entry.boxes[-1], point, where) or entry.size
    if len(table.labels) > 1:
        gaps = [
            f"line {n}" for n, row in table.rows.items() if not all(row[i] for i in table.labels)
        ]
        listing.warn(f"rows of {listing.name(path)} with an empty 0/1 cell, read as 0", gaps)
    return list(entries.values())


def _parse(path: Path, listing: Listing, image_column: str | None) -> Table:
    text = read_text(path)
    _, delimiter, start = max(_header(text, d, image_column) for d in ",;\t|")
    reader = _reader(text, delimiter, strict=True)
    rows, line = {}, 1
    try:
        for index, row in enumerate(reader):
            cells = [cell.strip() for cell in row]
            if index >= start and any(cells):
                rows[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: check the quotation marks ({error})") from None
    if len(rows) < 2:
        raise UnrelatedTable(f"{path}: the table has no rows under a header")
    first = min(rows)
    columns = rows.pop(first)
    if any(_is_file_name(name) or listing.has(name) for name in columns):
        raise InputError(f"{path}, line {first}: expected a header, such as image,label")
    width = max(i for i, name in enumerate(columns, 1) if name)
    for line, row in rows.items():
        if any(row[width:]):
            raise InputError(
                f"{path}, line {line}: more cells than the header has names; "
                f"put quotation marks around text that holds {delimiter!r}"
            )
        rows[line] = (row + [""] * width)[:width]
    columns = columns[:width]
    return Table(
        path, delimiter, columns, {line: row for line, row in rows.items() if row != columns}
    )


def _reader(text: str, delimiter: str, strict: bool) -> Any:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _header(text: str, delimiter: str, image_column: str | None) -> tuple[tuple, str, int]:
    """How well the delimiter fits the first rows, and which of them is then the header."""
    reader = _reader(text[:100_000], delimiter, strict=False)
    rows = [[cell.strip() for cell in row if cell.strip()] for row in islice(reader, 100)]
    wide = [i for i, row in enumerate(rows) if len(row) > 1]
    usual = sorted(len(rows[i]) for i in wide)[len(wide) // 2] if wide else 0
    known = {_key(image_column or "image"), "xmin"}

    def fit(i: int) -> tuple[int, bool]:
        """Known names count first. Without any, a title is narrower than the rows under it."""
        keys = map(_key, rows[i])
        count = sum(k in known or any(p.fullmatch(k) for p in (_IMAGE, _ID, _LABEL)) for k in keys)
        return count, len(rows[i]) >= usual

    if not wide:
        return (0, 0, delimiter == ","), delimiter, 0
    start = max(wide, key=fit)
    return (fit(start)[0], len(wide), delimiter == ","), delimiter, start


def _image_column(table: Table, listing: Listing) -> int:
    first = {i: table.values(i)[:20] for i, name in enumerate(table.columns) if name}
    files = [i for i, values in first.items() if any(map(_is_file_name, values))]
    stems = [i for i, v in first.items() if 2 * sum(map(listing.has, set(v))) > len(v)]
    named = table.named(_IMAGE)
    found = [i for i in named if i in files] or files or named or table.named(_ID) or stems
    if len(found) == 1:
        return found[0]
    error = InputError if found else UnrelatedTable
    raise error(table.problem("say which column names the images with --image-column"))


def _label_columns(table: Table, listing: Listing) -> tuple[int, ...]:
    used = {table.image, *table.box, *table.named(_SPLIT)}
    if table.box:
        used.update(table.named(re.compile("width|height|id")))
    rest = [i for i, name in enumerate(table.columns) if name and i not in used]
    known = [i for i in table.named(_LABEL) if i in rest]
    if len(known) == 1:
        unused = [table.columns[i] for i in rest if i not in known]
        what = f"labels are read from {table.columns[known[0]]!r} (--label-column chooses)"
        listing.warn(f"{what}; other columns", unused)
        return tuple(known)
    if table.box:
        if not rest:
            return ()
    elif len(rest) == 1:
        listing.warnings.append(f"labels are read from {table.columns[rest[0]]!r}")
        return tuple(rest)
    elif rest and all(_is_flag(table, i) for i in rest):
        return tuple(rest)
    raise InputError(table.problem("say which column holds the labels with --label-column"))


def _chosen_labels(table: Table, choice: str) -> tuple[int, ...]:
    """One column, or several flags: 'DR,ARMD', or 'DR:CL' for those two and all between."""
    if table.box or choice.strip().lower() in map(str.lower, table.columns):
        return (table.index(choice),)
    chosen: list[int] = []
    for item in choice.split(","):
        ends = [table.index(name) for name in item.split(":")]
        chosen += range(min(ends), max(ends) + 1)
    return tuple(dict.fromkeys(chosen))


def _is_flag(table: Table, column: int) -> bool:
    """Nearly all 0 or 1, and no other number. A stray word is then reported with its line."""
    values = table.values(column)
    stray = [value for value in values if value.lower() not in _FLAGS]
    return len(stray) <= len(values) / 4 and not any(value.isdigit() for value in stray)


def _labels(table: Table, row: list[str], where: str) -> list[str]:
    if len(table.labels) == 1:
        if re.fullmatch(r"#[A-Z/0]+[!?]", row[table.labels[0]]):
            raise InputError(f"{where}: the label is a formula's error, {row[table.labels[0]]}")
        parts = map(str.strip, re.split(r"[;|]", row[table.labels[0]]))
        return sorted({part for part in parts if part.lower() not in _NO_LABEL})
    for i in table.labels:
        if row[i] and row[i].lower() not in _FLAGS:
            raise InputError(f"{where}: {table.columns[i]!r} must be 0 or 1, not {row[i]!r:.40}")
    return [table.columns[i] for i in table.labels if _FLAGS.get(row[i].lower())]


def _splits(table: Table, listing: Listing) -> dict[int, str | None]:
    """Each row's split: from a split column, else from the table's own name or folder."""
    for column in table.named(_SPLIT):
        if any(map(split_named, table.values(column))):
            for line, row in table.rows.items():
                if row[column] and not split_named(row[column]):
                    where = f"{table.path}, line {line}"
                    raise InputError(f"{where}: {row[column]!r:.40} is not train, val or test")
            return {line: split_named(row[column]) for line, row in table.rows.items()}
    return dict.fromkeys(table.rows, listing.split(table.path))


def _box(table: Table, row: list[str], point: str, where: str) -> Box:
    x, y, a, b = (_cell_number(row[i], point, f"{where}, {table.columns[i]}") for i in table.box)
    return (x, y, a, b) if table.corners else (x, y, x + a, y + b)


def _image_size(
    table: Table, row: list[str], box: Box, point: str, where: str
) -> tuple[float, float] | None:
    """Beside corners, `width` and `height` are the image's, unless they repeat the box's."""
    cells = (row[table.index(name)] or "0" for name in ("width", "height"))
    width, height = (_cell_number(cell, point, where) for cell in cells)
    of_box = abs(box[2] - box[0] - width) <= 1 and abs(box[3] - box[1] - height) <= 1
    return (width, height) if width and height and not of_box else None


def _decimal_mark(table: Table) -> str:
    """'.' or ',' if the coordinates show which, as 1,5 does and 1,500 does not; else ''."""
    cells = (cell for column in table.box for cell in table.values(column))
    telling = (re.search(r"([.,])\d+$", cell) for cell in cells if not _GROUPED.fullmatch(cell))
    marks = {match[1] for match in telling if match}
    return marks.pop() if len(marks) == 1 else "." if table.delimiter == "," else ""


def _cell_number(cell: str, point: str, where: str) -> float:
    if _GROUPED.fullmatch(cell) and not point:
        raise InputError(f"{where}: {cell} is ambiguous; save numbers without thousands separators")
    marks = re.findall("[.,]", cell)
    decimal = point if _GROUPED.fullmatch(cell) else "".join(marks[-1:])
    thousands = "," if decimal == "." else "."
    text = re.sub(rf"(?<=\d)[{thousands}\s'](?=\d{{3}}\b)", "", cell)
    return number(text.replace(",", "."), where)


def _is_file_name(cell: str) -> bool:
    suffix = cell.rpartition(".")[2]
    return "." in cell and suffix.isalpha() and is_image(Path(f"a.{suffix}"))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", fold(name))

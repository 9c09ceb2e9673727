"""Files that hold users' text: predictions as JSON or CSV, and the names of drawings."""

import csv
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from support.files import staged


def as_text(cell: str) -> str:
    """Spreadsheets would run a cell that starts like a formula."""
    return "'" + cell if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def free_name(folder: Path, image: str | Path) -> Path:
    """Named after the image, and never a file that exists."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (f"{Path(image).stem}{f'-{n}' * (n > 1)}.png" for n in count(1))
    return next(folder / name for name in names if not (folder / name).exists())


@contextmanager
def row_writer(
    json_path: Path | None, csv_path: Path | None
) -> Iterator[Callable[[list[dict[str, Any]]], None]]:
    """Rows are written as they come, and each file takes its name only when it is complete."""
    with ExitStack() as stack:

        def opened(path: Path) -> TextIO:
            partial = stack.enter_context(staged(path))
            file = partial.open("w", encoding="utf-8", newline="", errors="backslashreplace")
            return stack.enter_context(file)

        as_json, as_csv = (opened(path) if path else None for path in (json_path, csv_path))
        table = csv.writer(as_csv) if as_csv else None
        written = count()

        def write(rows: list[dict[str, Any]]) -> None:
            for row in rows:
                if as_json:
                    as_json.write(("," if next(written) else "") + "\n" + json.dumps(row))
                if table:
                    words = [as_text(row[name]) for name in ("file", "task", "label")]
                    table.writerow([*words, row["score"], *row.get("box", [""] * 4)])

        if as_json:
            as_json.write("[")
        if table:
            table.writerow(["file", "task", "label", "score", "x0", "y0", "x1", "y1"])
        yield write
        if as_json:
            as_json.write("\n]\n")

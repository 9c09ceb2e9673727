"""Writing a file such that no failure leaves half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from data import InputError


def partial_of(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write such that, whatever happens, `path` holds its old content or all the new."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file, so it cannot be written")
    path.parent.mkdir(parents=True, exist_ok=True)
    target = path.resolve()  # a link stays a link
    partial = partial_of(target)
    try:
        yield partial
        with open(partial, "ab") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise InputError(f"{path}: not written, and left as it was ({error})") from error
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, data: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(data)

"""Writing a file such that no failure leaves half of it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from data import InputError


def partial_of(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: not written, and left as it was ({error})") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    with blamed(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a plain file, so it cannot be written")
        path.parent.mkdir(parents=True, exist_ok=True)
        target = Path(os.path.realpath(path))  # a link stays a link
        partial = partial_of(target)
        partial.unlink(missing_ok=True)
    try:
        yield partial
        with blamed(path):
            with open(partial, "ab") as file:
                os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write such that, whatever happens, `path` holds its old content or all the new."""
    with _replacing(path) as partial, blamed(path):
        yield partial


def write(path: Path, data: bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(data)


@contextmanager
def streamed(path: Path) -> Iterator[Callable[[str], None]]:
    """The same for text that comes bit by bit. Other failures meanwhile are not this file's."""
    with _replacing(path) as partial:
        with blamed(path):
            file = partial.open("w", encoding="utf-8", newline="", errors="backslashreplace")

        def add(text: str) -> None:
            with blamed(path):
                file.write(text)

        try:
            yield add
            with blamed(path):
                file.flush()
        finally:
            with suppress(OSError):  # the failure has been reported
                file.close()

"""How every command ends when something goes wrong: one line, and a non-zero exit."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from support.samples import InputError


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@contextmanager
def one_line_errors() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (InputError, OSError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt as stop:
        print(f"\nStopped. {stop}".rstrip(), file=sys.stderr)
        sys.exit(130)

"""JSON, XML and YAML files, each parsed once.

A folder holds logs and settings too, so a file that cannot be parsed stops a reader only if it
bears the marks of that reader's form.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from data import InputError
from support.readers.listing import Listing, glance, number, read_bytes, read_text

MAX_NESTING = 100
_MAX_YAML_BYTES = 1_000_000


def documents(listing: Listing, *suffixes: str, marks: str = "") -> dict[Path, Any]:
    """The parsed files. `marks` is sought in a damaged one's name, and the text after that."""
    found = {}
    for path in listing.with_suffix(*suffixes):
        if path not in listing.parsed:
            try:
                listing.parsed[path] = _parse(path)
            except InputError as error:
                listing.parsed[path] = error
        if not isinstance(document := listing.parsed[path], InputError):
            found[path] = document
        elif marks and re.search(marks, f"{path.name}\n{glance(path)}", re.IGNORECASE):
            raise document
    return found


@contextmanager
def expecting(form: str, where: object) -> Iterator[None]:
    """Inside the block, a field that is missing or of the wrong type is the file's fault."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{where}: {form} needs the field {error} here") from None
    except (TypeError, ValueError, AttributeError, IndexError, OverflowError) as error:
        raise InputError(f"{where}: not as {form} writes it ({error})") from None


def stated_size(width: object, height: object, where: object) -> tuple[float, float] | None:
    size = number(width or 0, f"{where}, width"), number(height or 0, f"{where}, height")
    return size if all(size) else None  # tools write 0 for "not known"


def _parse(path: Path) -> Any:
    parse = {".json": _json, ".xml": _xml}.get(path.suffix.lower(), _yaml)
    try:
        document = parse(path)
    except RecursionError:
        raise _too_deep(path) from None
    level: Iterable[Any] = [document]
    for _ in range(MAX_NESTING + 1):
        nested = {id(x): x for x in level if isinstance(x, dict | list | ElementTree.Element)}
        if not nested:
            return document
        level = (y for x in nested.values() for y in (x.values() if isinstance(x, dict) else x))
    raise _too_deep(path)


def _json(path: Path) -> Any:
    try:
        document = json.loads(read_bytes(path))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None
    if isinstance(document, dict):
        document.pop("imageData", None)  # LabelMe's copy of the whole image
    return document


def _xml(path: Path) -> ElementTree.Element:
    class Builder(ElementTree.TreeBuilder):
        def doctype(self, *_: object) -> None:  # its entities can expand without bound
            raise InputError(f"{path}: XML with a DOCTYPE is not read; remove that declaration")

    try:
        root = ElementTree.fromstring(read_bytes(path), ElementTree.XMLParser(target=Builder()))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path}: not valid XML ({error})") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()  # without a namespace
    return root


def _yaml(path: Path) -> Any:
    try:  # BaseLoader keeps class names such as `no` and `010` as text
        return yaml.load(read_text(path, _MAX_YAML_BYTES), yaml.BaseLoader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{path}: not valid YAML ({cause})") from None


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: nested more than {MAX_NESTING} levels deep")

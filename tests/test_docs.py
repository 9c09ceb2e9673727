"""The docs name only functions, tests and files that exist."""

import pkgutil
import re
from pathlib import Path
from urllib.parse import unquote

import pytest

from support.options import DEFAULTS

ROOT = Path(__file__).parents[1]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
)


def text(page):
    return (ROOT / page).read_text("utf-8")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", text(page))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = unquote(link).partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        if anchor and target.suffix == ".md":
            assert anchor in anchors(target), link


@pytest.mark.parametrize("page", ["docs/equations.md", "docs/walkthrough.md", "docs/lab.md"])
def test_named_functions_exist(page):
    names = re.findall(r"`([a-z_]+(?:\.\w+)+)`", prose(page))
    assert names
    for name in names:
        assert (
            name.endswith(".png")
            or name.startswith("self.")
            or callable(pkgutil.resolve_name(name))
        ), name


def test_named_tests_exist():
    sources = "".join(text(path) for path in ROOT.glob("tests/test_*.py"))
    named = re.findall(r"`(test_\w+)`", text("docs/equations.md"))
    assert named and not [name for name in named if f"\ndef {name}(" not in sources]


def test_every_equation_has_a_function_and_a_test_of_its_own_number():
    rows = re.findall(
        r"(?m)^\| (\d+|R\d) \|.*\| `[\w.]+` \| `test_(\w+?)_", text("docs/equations.md")
    )
    expected = {(str(n), f"eq{n:02}") for n in range(1, 18)} | {("R1", "r1"), ("R2", "r2")}
    assert set(rows) == expected


@pytest.mark.parametrize("option", ["size", "layers"])
def test_the_walkthrough_has_the_default_sizes(option):
    detection, classification = (DEFAULTS[kind][option] for kind in ("detection", "classification"))
    assert f"`--{option}` | {detection} | {classification} |" in text("docs/walkthrough.md")

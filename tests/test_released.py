"""Programs written against the last release keep working, and the layout keeps its shape."""

import ast
import json
import pkgutil
import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from public_names import parameters

from support import MOVED

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/fixtures/public_names.json").read_bytes())
LESSON = sorted(path.stem for path in ROOT.glob("*.py"))
BASE = ["support.command", "support.files", "support.options", "support.startup"]
RUN = ["baselines", "plus", *BASE, "support.readers", "support.phantoms", "support.backbones"]
MAY_IMPORT = {  # besides the lesson and itself
    "baselines": [],
    "plus": [*BASE, "support.backbones"],
    "support/readers": BASE,
    "support/phantoms": [],
    "support/backbones": [*BASE, "support.phantoms"],
    "support/run": RUN,
    "support/clinic": [*RUN, "support.run"],
    "support/bench": [*RUN, "support.run", "support.clinic"],
    "support/claims": [*RUN, "support.run", "support.clinic", "support.bench"],
}


def test_every_released_name_takes_the_arguments_that_it_took():
    assert len(RELEASED) > 500
    for name, then in RELEASED.items():
        now = parameters(pkgutil.resolve_name(name))
        if then is None:
            continue
        positional = [p for p in then if not p.startswith("*")]
        assert [p.rstrip("=") for p in now[: len(positional)]] == [
            p.rstrip("=") for p in positional
        ], name
        assert all(p in now or f"{p}=" in now for p in then), name
        assert all(p.endswith("=") for p in now if p not in then), name


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_gives_the_same_module(old):
    assert pkgutil.resolve_name(old) is pkgutil.resolve_name(MOVED[old])


@pytest.mark.parametrize("module", ["support.tiny", "support.bench"])
def test_released_commands_still_run(module, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [module, "--help"])
    monkeypatch.delitem(sys.modules, "support.tiny", raising=False)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(module, run_name="__main__")
    assert "usage:" in capsys.readouterr().out


def outside_imports(path):
    """What a file imports from the three packages, anywhere but in a __main__ block."""
    body = ast.parse(path.read_bytes()).body
    body = [n for n in body if not (isinstance(n, ast.If) and "__main__" in ast.dump(n.test))]
    for node in (node for top in body for node in ast.walk(top)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (n for n in names if n.split(".")[0] in ("support", "baselines", "plus"))


def test_the_lesson_stands_alone():
    found = {name: list(outside_imports(ROOT / f"{name}.py")) for name in LESSON}
    assert {name for name in found if found[name]} == {"train", "predict"}
    assert len(LESSON) <= 15


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    allowed = (folder.replace("/", "."), *MAY_IMPORT[folder])
    for path in (ROOT / folder).rglob("*.py"):
        assert all(name.startswith(allowed) for name in outside_imports(path)), path


def test_a_wheel_holds_every_module():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    assert sorted(setup["py-modules"]) == LESSON
    for top in setup["packages"]["find"]["include"]:
        for path in (ROOT / top.rstrip("*")).rglob("*.py"):
            assert path.with_name("__init__.py").exists()

"""Lists the public names and their parameters: python tests/public_names.py > FILE

Run at a release, it writes what every later one must still accept (tests/test_released.py).
"""

import ast
import importlib
import inspect
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
IN_SUPPORT = {
    "cache": ["Trunk"],
    "options": ["Options", "completed"],
    "samples": ["Sample", "InputError"],
    "catalogue": ["METHODS"],
    "weights": ["load_backbone"],
    "benchmarks": ["load_task", "locate"],
    "folders": ["read_folder"],
    "scoring": ["score"],
}


def parameters(thing):
    """Each as "name", "name=" if it has a default, and after "*" if by keyword only."""
    if not callable(thing) or not (inspect.isroutine(thing) or inspect.isclass(thing)):
        return None
    try:
        found = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception class
        return None
    return [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in found
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def defined_in(path):
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            yield from (n.id for n in names if isinstance(n.ctx, ast.Store))


def public_names():
    paths = sorted([*ROOT.glob("*.py"), *ROOT.glob("baselines/*.py"), *ROOT.glob("plus/*.py")])
    modules = {".".join(p.relative_to(ROOT).with_suffix("").parts): defined_in(p) for p in paths}
    modules |= {f"support.{module}": names for module, names in IN_SUPPORT.items()}
    for module, names in modules.items():
        for name in (name for name in names if not name.startswith("_")):
            thing = getattr(importlib.import_module(module), name)
            yield f"{module}:{name}", parameters(thing)
            for member in vars(thing) if inspect.isclass(thing) else ():
                if not member.startswith("_") or member == "__call__":
                    yield f"{module}:{name}.{member}", parameters(getattr(thing, member))


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    lines = (f"{json.dumps(name)}: {json.dumps(found)}" for name, found in public_names())
    print("{\n" + ",\n".join(lines) + "\n}")

"""What a student can skip. Each package imports only those above it:

    command, files, options   errors, safe writing, the command line
    readers, phantoms         real and drawn data
    backbones                 the frozen models
    run                       the run folder, resuming, comparing, reports
    clinic                    from scores to answers that a person can act on
    bench, claims             speed, and the papers' claims

The rest of this file keeps released import paths working.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any

MOVED = {
    "support.benchmarks": "support.run.benchmarks",
    "support.cache": "support.backbones.cache",
    "support.catalogue": "support.run.catalogue",
    "support.folders": "support.readers.folders",
    "support.samples": "data",
    "support.scoring": "support.run.scoring",
    "support.tiny": "support.backbones.tiny",
    "support.weights": "support.backbones.weights",
}


class _Moved:
    """An import hook: an old path gives the very module that the new one gives."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, origin=MOVED[name]) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])

    def get_code(self, name: str) -> CodeType:  # for python -m
        spec: Any = importlib.util.find_spec(MOVED[name])
        return spec.loader.get_code(spec.name)


sys.meta_path.append(_Moved())

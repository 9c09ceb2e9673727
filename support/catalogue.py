"""Every method by its name. To add one, write its class and add a line here."""

from baselines.references import Gates, Linear, LoRAOnly, Naive, ZeroShot
from continual import Method
from methods import IDPA, ToRe
from plus import IDPAPlus
from support.samples import InputError

METHODS: dict[str, type[Method]] = {
    "idpa": IDPA,
    "idpa+": IDPAPlus,
    "tore": ToRe,
    "zero-shot": ZeroShot,
    "naive": Naive,
    "gates": Gates,
    "linear": Linear,
    "lora": LoRAOnly,
}


def find_method(name: str, kind: str | None = None) -> type[Method]:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    if kind and kind not in METHODS[name].lr:
        fitting = ", ".join(other for other, method in METHODS.items() if kind in method.lr)
        raise InputError(f"{name} is no method for {kind} tasks; choose from {fitting}")
    return METHODS[name]

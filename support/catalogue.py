"""Every method by its name. To add one, write its class and add a line here."""

from baselines.coda import CODA
from baselines.diki import DIKI
from baselines.dualprompt import DualPrompt
from baselines.er import ER
from baselines.ewc import EWC
from baselines.joint import Joint
from baselines.l2p import L2P
from baselines.lwf import LwF
from baselines.norga import NoRGa
from baselines.references import Gates, Linear, LoRAOnly, Naive, ZeroShot
from baselines.s_prompts import SPrompts
from baselines.single import Single
from baselines.tuning import Sequential
from baselines.wise_ft import WiseFT
from baselines.zira import ZiRa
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
    "single": Single,
    "joint": Joint,
    "sequential": Sequential,
    "wise-ft": WiseFT,
    "er": ER,
    "ewc": EWC,
    "lwf": LwF,
    "zira": ZiRa,
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "s-prompts": SPrompts,
    "coda": CODA,
    "diki": DIKI,
    "norga": NoRGa,
}


def find_method(name: str, kind: str | None = None) -> type[Method]:
    if name not in METHODS:
        raise InputError(f"unknown method {name!r}; choose from {', '.join(METHODS)}")
    if kind and kind not in METHODS[name].lr:
        fitting = ", ".join(other for other, method in METHODS.items() if kind in method.lr)
        raise InputError(f"{name} is no method for {kind} tasks; choose from {fitting}")
    return METHODS[name]

"""Faster frozen linear layers on an x86 CPU.

A matrix product first rearranges its weights into the blocks that its kernel reads. With only a
few hundred tokens that is a large share of the work, and a frozen weight needs it just once. The
two oneDNN operators used here are those that torch.compile emits for frozen weights.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

TOKENS = 256  # a hint for the layout; any number of tokens is computed correctly
_LAYOUTS = WeakIdKeyDictionary()  # frozen weight -> {transposed: its packed copy}


def is_available() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    layouts = _LAYOUTS[weight]
    if transposed not in layouts:
        plain = weight.T.contiguous() if transposed else weight
        layouts[transposed] = torch.ops.mkldnn._reorder_linear_weight(plain, TOKENS)
    return torch.ops.mkldnn._linear_pointwise(x, layouts[transposed], bias, "none", [], "")


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient.contiguous(), ctx.weight, None, True), None, None


class PackedLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight not in _LAYOUTS:  # a method that tunes weights has put its own in
            return super().forward(x)
        return _FrozenProduct.apply(x.to(self.weight.dtype).contiguous(), self.weight, self.bias)


def pack(layer: nn.Linear) -> None:
    """Switch a layer over, in place. Its weights must never change again."""
    layer.__class__ = PackedLinear
    _LAYOUTS[layer.weight] = {}

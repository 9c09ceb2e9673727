"""Faster frozen linear layers on an x86 CPU.

A matrix product first rearranges its weights into the blocks that its kernel reads. With only a
few hundred tokens that is a large share of the work, and a frozen weight needs it just once. The
oneDNN operators used here and in int8.py are those that torch.compile emits for frozen weights.
They are private, so where one is missing or refuses, PyTorch's plain product takes over.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from support.backbones.int8 import GROUP, Product

TOKENS = 256  # a hint for the layout; any number of tokens is computed correctly
Kernel = Callable[[Tensor], Product]  # prepares a weight
_REFUSALS = AttributeError, RuntimeError, TypeError
_LAYOUTS = WeakIdKeyDictionary()  # frozen weight -> its kernel, and {transposed: its product}


def product_with(weight: Tensor) -> Product:
    layout = torch.ops.mkldnn._reorder_linear_weight(weight, TOKENS)
    return lambda x, bias: torch.ops.mkldnn._linear_pointwise(x, layout, bias, "none", [], "")


def is_available(kernel: Kernel = product_with, dtype: torch.dtype = torch.float32) -> bool:
    """Does this kernel run here, and give the right answer?"""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    x = torch.linspace(-1, 1, 4 * GROUP, dtype=dtype).view(4, -1)
    try:
        return torch.allclose(kernel(x)(x, None).float(), x.float() @ x.float().T, 0.05)
    except _REFUSALS:
        return False


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    kernel, products = _LAYOUTS[weight]
    plain = weight.T if transposed else weight
    try:
        if transposed not in products:
            products[transposed] = kernel(plain.contiguous())
        if products[transposed]:
            return products[transposed](x, bias)
    except _REFUSALS:
        products[transposed] = None
    return F.linear(x, plain, bias)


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
        x = x.to(self.weight.dtype).contiguous()
        if not x.requires_grad:
            return _product(x, self.weight, self.bias, False)
        return _FrozenProduct.apply(x, self.weight, self.bias)


def pack(layer: nn.Linear, kernel: Kernel = product_with) -> None:
    """Switch a layer over, in place. Its weights must never change again."""
    layer.__class__ = PackedLinear
    _LAYOUTS[layer.weight] = kernel, {}

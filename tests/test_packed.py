"""The packed linear layer against PyTorch's plain one."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

from support.backbones import packed, weights

pytestmark = pytest.mark.skipif(not packed.is_available(), reason="needs an x86 CPU")


def pair(bias=True, dtype=torch.float32):
    torch.manual_seed(0)
    plain = nn.Linear(48, 80, bias, dtype=dtype).requires_grad_(False)
    fast = copy.deepcopy(plain)
    packed.pack(fast)
    return plain, fast


@pytest.mark.parametrize("shape", [(1,), (7,), (2, 300), (2, 3, 5)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_and_gradients_equal_the_plain_layers(shape, bias, dtype):
    if dtype == torch.bfloat16 and not weights.native_bf16(torch.device("cpu")):
        pytest.skip("needs native bf16")
    plain, fast = pair(bias, dtype)
    x = torch.randn(*shape, 96, dtype=dtype)[..., ::2].requires_grad_()  # not contiguous
    upstream = torch.randn(80, dtype=dtype).expand(*shape, -1)
    (gradient,) = torch.autograd.grad(y := fast(x), x, upstream)
    plain.double()  # the exact answer, rounded once
    torch.testing.assert_close(y, plain(x.double()).to(dtype))
    torch.testing.assert_close(gradient, (upstream.double() @ plain.weight).to(dtype))


def test_substituted_weights_are_used_and_trained():
    _, fast = pair(bias=False)
    x, weight = torch.randn(5, 48), torch.randn(80, 48, requires_grad=True)
    fast(x)
    y = functional_call(fast, {"weight": weight}, x)
    y.sum().backward()
    torch.testing.assert_close(y, x @ weight.T)
    torch.testing.assert_close(weight.grad, x.sum(0).expand(80, -1))

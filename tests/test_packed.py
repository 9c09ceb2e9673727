"""The packed, int8 and fused layers against PyTorch's plain ones."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call

from classifier import Classifier
from data import InputError
from recursion import with_lora
from support.backbones import int8, packed, precision
from transformer import Hooks, Shape, ViT

CPU = torch.device("cpu")
x86 = pytest.mark.skipif(not packed.is_available(), reason="needs an x86 CPU")


def pair(bias=True, dtype=torch.float32, kernel=packed.product_with):
    torch.manual_seed(0)
    plain = nn.Linear(64, 96, bias, dtype=dtype).requires_grad_(False)
    fast = copy.deepcopy(plain)
    packed.pack(fast, kernel)
    return plain, fast


def error(found, exact):
    """Of the worst token, relative to its length."""
    return ((found - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


@x86
@pytest.mark.parametrize("shape", [(1,), (7,), (2, 300), (2, 3, 5)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_and_gradients_equal_the_plain_layers(shape, bias, dtype):
    if dtype == torch.bfloat16 and not precision.native_bf16(CPU):
        pytest.skip("needs native bf16")
    plain, fast = pair(bias, dtype)
    x = torch.randn(*shape, 128, dtype=dtype)[..., ::2].requires_grad_()  # not contiguous
    upstream = torch.randn(96, dtype=dtype).expand(*shape, -1)
    (gradient,) = torch.autograd.grad(y := fast(x), x, upstream)
    plain.double()  # the exact answer, rounded once
    torch.testing.assert_close(y, plain(x.double()).to(dtype))
    torch.testing.assert_close(gradient, (upstream.double() @ plain.weight).to(dtype))


def test_substituted_weights_are_used_and_trained():
    _, fast = pair(bias=False)
    x, weight = torch.randn(5, 64), torch.randn(96, 64, requires_grad=True)
    fast(x)
    y = functional_call(fast, {"weight": weight}, x)
    y.sum().backward()
    torch.testing.assert_close(y, x @ weight.T)
    torch.testing.assert_close(weight.grad, x.sum(0).expand(96, -1))


@x86
def test_int8_is_close_for_tokens_of_any_size_and_none_affects_another():
    plain, fast = pair(kernel=int8.product_with)
    sizes = torch.logspace(-4, 4, 50)[:, None]
    x, upstream = (sizes * torch.randn(2, 50, 64)).requires_grad_(), sizes * torch.randn(2, 50, 96)
    (gradient,) = torch.autograd.grad(y := fast(x), x, upstream)
    assert 1e-3 < error(y, plain(x)) < 0.02 and error(gradient, upstream @ plain.weight) < 0.02
    torch.testing.assert_close(fast(x[1, 7:9]), y[1, 7:9])
    assert torch.equal(fast(torch.zeros(1, 64))[0], plain.bias)
    assert fast(torch.full((1, 64), torch.nan)).isnan().all()  # divergence must stay visible


@x86
def test_int8_keeps_the_small_channels_beside_an_outlier():
    weight, x = torch.randn(96, 768), torch.randn(20, 768)
    weight[:, 5], x[:, 5] = 0, 100  # rounded as they are, the others would be 23% off
    assert error(int8.product_with(weight)(x, None), x @ weight.T) < 0.07


@x86
def test_the_largest_bytes_and_weights_do_not_saturate():
    flat = torch.ones(1, 768).view(-1, int8.GROUP).matmul(int8._hadamard().T).view(1, 768)
    both = torch.cat([flat, -flat])  # once rotated, every value is the largest
    assert error(int8.product_with(both)(both, None), both @ both.T) < 0.01


def refuse(*_):
    raise RuntimeError("could not create a primitive descriptor")


@pytest.mark.parametrize("kernel", [refuse, lambda _: refuse, lambda _: torch.ops.mkldnn._missing])
def test_a_kernel_that_is_missing_or_refuses_gives_way_to_the_plain_product(kernel):
    (plain, fast), x = pair(kernel=kernel), torch.randn(5, 64, requires_grad=True)
    for _ in range(2):
        assert torch.equal(fast(x), plain(x))
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (fast, plain)))
    assert not packed.is_available(kernel)


@pytest.fixture(scope="module")
def wide():
    torch.manual_seed(0)
    return Classifier(ViT(Shape(384, 2, 6, 64), 8, 2, False), 1).requires_grad_(False)


@pytest.mark.parametrize(
    ("asked", "tolerance"), [("fp32", 1e-5), pytest.param("int8", 0.04, marks=x86)]
)
def test_a_frozen_model_equals_the_plain_one_under_lora_and_tuning_too(wide, asked, tolerance):
    fast, images = precision.freeze(copy.deepcopy(wide), CPU, asked), torch.rand(2, 3, 16, 16) * 255
    assert fast.precision == asked and fast.state_dict().keys() == wide.state_dict().keys()
    tuned, rows = {"vit.blocks.1.attn.v.weight": torch.randn(384, 384) / 9}, torch.randn(9, 769)
    results, apart = [], []
    fast.vit.blocks[0].attn.q.register_forward_hook(lambda *_: apart.append(1))
    for model in (fast, wide):
        torch.manual_seed(1)
        x, twin = model.trunk(images)[0], with_lora(model.top[0], 2)
        twin.attn.v.B.data.normal_()
        results.append([x, twin(x), functional_call(model, tuned, (x, rows, Hooks())).logits])
    assert all(error(*both) < tolerance for both in zip(*results)) and not apart


def test_what_auto_and_int8_become(wide, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    for works, expected in (True, ["bf16", "bf16", "int8"]), (False, ["fp32"] * 3):
        monkeypatch.setattr(packed, "is_available", lambda *_, works=works, **__: works)
        asked = [("auto", CPU), ("auto", CPU, True), ("int8", CPU)]
        assert [precision.choose_precision(*each) for each in asked] == expected
    assert precision.freeze(copy.deepcopy(wide), CPU, "int8").precision == "fp32"
    monkeypatch.setattr(packed, "is_available", lambda *_, **__: True)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert [precision.choose_precision("auto", CPU, on) for on in (False, True)] == ["fp32", "int8"]
    assert precision.choose_precision("auto", torch.device("mps"), True) == "fp32"
    with pytest.raises(InputError, match="int8 does not run on cuda"):
        precision.choose_precision("int8", torch.device("cuda"))


def test_mps_is_taken_only_when_asked_for_and_present(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [precision.choose_device(name).type for name in ("mps", "auto")] == ["mps", "cpu"]
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(InputError, match="--device mps"):
        precision.choose_device("mps")

"""Attention, the block and the ViT against loops."""

import pytest
import torch
import torch.nn.functional as F
from by_hand import PATCH, SHAPE, SIDE, D, attention, block_row, close, shaken, small_classifier

from support.backbones.attention import FastAttention
from transformer import Attention, Block, ViT, as_map


@pytest.mark.equation
@pytest.mark.parametrize("training", [False, True], ids=["fused", "plain"])
def test_attention_equals_a_loop(training):
    attn = shaken((FastAttention if training else Attention)(SHAPE)).requires_grad_(training)
    x, context = torch.randn(2, 5, D), torch.randn(2, 7, D)
    for b in range(2):
        close(attn(x, context)[b], attention(attn, x[b], context[b]))
        close(attn(x, x)[b], attention(attn, x[b], x[b]))


@pytest.mark.equation
@pytest.mark.parametrize("shared", [False, True], ids=["own context", "shared context"])
@pytest.mark.parametrize("queries, keys", [(20, 3), (3, 20)], ids=["few keys", "few queries"])
def test_folded_attention_equals_the_plain_form(queries, keys, shared, monkeypatch):
    attn = shaken(FastAttention(SHAPE))
    x = torch.randn(2, queries, D, requires_grad=True)
    context = torch.randn(1 if shared else 2, keys, D, requires_grad=True)
    plain = attn.mix(*attn.project(x, context))
    monkeypatch.setattr(attn, "mix", None)  # so only a folded path can answer
    folded = attn(x, context)
    close(folded, plain)
    inputs, direction = [x, context, attn.q.weight, attn.v.weight], torch.randn_like(plain)
    close(*(torch.autograd.grad(out, inputs, direction) for out in (folded, plain)))


@pytest.mark.parametrize("queries, keys", [(20, 3), (3, 20), (4, 4)])
def test_a_masked_key_is_as_good_as_absent(queries, keys):
    attn = shaken(FastAttention(SHAPE))
    x, context = torch.randn(1, queries, D), torch.randn(1, keys, D)
    mask = (torch.arange(keys) > 0).expand(queries, -1)
    close(attn(x, context, mask)[0], attention(attn, x[0], context[0, 1:]))


def test_block_equals_a_loop():
    block, x = shaken(Block(SHAPE)), torch.randn(1, 5, D)
    close(block(x)[0], torch.stack([block_row(block, token, x[0]) for token in x[0]]))


def test_tokens_are_the_patches_in_reading_order():
    vit, pixels = ViT(SHAPE, PATCH, 4, False), torch.randn(1, 3, SIDE, SIDE)
    kernel = vit.embed.weight.view(D, 3, PATCH, PATCH)
    expected = F.conv2d(pixels, kernel, vit.embed.bias, stride=PATCH)  # [1, D, 4, 4]
    tokens = vit.tokens(pixels) - vit.position
    close(tokens[:, :1], vit.cls)
    close(as_map(tokens[:, 1:]), expected)


def test_the_routing_query_does_not_depend_on_the_cut():
    model, images = small_classifier(), torch.randint(256, (2, 3, SIDE, SIDE))
    queries = []
    for model.cut in range(SHAPE.depth + 1):
        queries.append(model.trunk(images)[1])
    assert all(torch.equal(query, queries[0]) for query in queries)
    close(queries[0].norm(dim=-1), torch.ones(2))

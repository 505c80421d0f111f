"""What a card would be asked to do, as the stand-in counts it."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime import _cache
from reduce_runtime._ops.nn.attention import blocks
from reduce_runtime.functional import scaled_dot_product_attention as attention
from stand_ins import on_stand_in

MIB = 2**20


def counted(function, compute=False):
    """The counts of a second call, since the first also tests and rehearses."""
    import stand_in

    with rr.override():
        for _ in range(2):
            with stand_in.counting(compute=compute) as counts:
                result = function()
    return counts, result


def left_padded(batch, length, queries, seed=0):
    pads = torch.randint(1, length // 2, (batch, 1, 1, 1), generator=torch.manual_seed(seed))
    keys = torch.arange(length)
    return (keys >= pads) & (keys <= torch.arange(length - queries, length)[:, None])


def decoding_step(device, batch, floats=False):
    query = torch.empty(batch, 32, 1, 128, device=device)
    key, value = torch.empty(2, batch, 8, 700, 128, device=device)
    mask = left_padded(batch, 700, 1)
    mask = (torch.where(mask, 0, -torch.inf) if floats else mask).to(device)
    return counted(
        lambda: F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    )[0]


@on_stand_in("cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_causal_attention_takes_few_launches_and_no_wait(device, dtype):
    *inputs, seed = (torch.empty(8, 32, 2048, 128, dtype=dtype, device=device) for _ in range(4))
    inputs = [x.requires_grad_() for x in inputs]
    forward, y = counted(lambda: F.scaled_dot_product_attention(*inputs, is_causal=True))
    backward, _ = counted(lambda: torch.autograd.grad(y, inputs, seed, retain_graph=True))
    assert 3 <= forward.launches <= 64
    assert 6 <= backward.launches <= 192
    assert forward.waits == backward.waits == 0
    assert 0 < max(forward.scratch_bytes, backward.scratch_bytes) <= 1024 * MIB


@on_stand_in()
@pytest.mark.parametrize("floats", [False, True])
def test_left_padded_decoding_does_not_wait_or_grow_with_the_batch(device, floats):
    counts = [decoding_step(device, batch, floats) for batch in (4, 32, 96)]
    assert [c.waits for c in counts] == [0, 0, 0]
    assert 3 <= counts[2].launches <= counts[1].launches <= counts[0].launches
    assert device != "cuda" or counts[0].launches <= 16


@on_stand_in()
def test_a_left_padded_prompt_waits_once_and_does_not_grow_with_the_batch(device):
    def prompt(batch):
        x, mask = (
            torch.empty(batch, 8, 200, 64, device=device),
            left_padded(batch, 200, 200).to(device),
        )
        return counted(lambda: F.scaled_dot_product_attention(x, x, x, mask))[0]

    few, many = prompt(4), prompt(32)
    assert (few.waits, many.waits) == (1, 1)
    assert many.launches <= few.launches


@on_stand_in("cuda")
def test_an_embeddings_gradient_takes_the_same_few_kernels_for_any_tokens(device):
    import stand_in

    weight = torch.empty(50257, 768, device=device, requires_grad=True)
    seed, found = torch.empty(16384, 768, device=device), []
    for skew in (1, 1, 8, 1000):
        tokens = (
            (torch.rand(16384, generator=torch.manual_seed(0)) ** skew * 50257).long().to(device)
        )
        with rr.override(), stand_in.counting(compute=False):
            y = F.embedding(tokens, weight)
            with stand_in.counting(compute=False) as counts:
                gradient = torch.autograd.grad(y, weight, seed)
        found.append((counts.launches, counts.waits, counts.kernels))
        del gradient
    assert found[1] == found[2] == found[3]
    assert 2 <= found[1][0] <= 48
    assert found[1][1] <= 2
    assert found[1][2] == 0


@on_stand_in("cuda")
@pytest.mark.parametrize("sizes", [(8192, 4096, 128256), (4096, 8192, 4096), (4096, 4096, 8192)])
def test_a_matmul_takes_at_most_256_mib_of_scratch(device, sizes):
    rows, terms, columns = sizes
    x, weight = (torch.empty(n, terms, device=device) for n in (rows, columns))
    for bias in (None, torch.empty(columns, device=device)):
        counts, _ = counted(lambda bias=bias: F.linear(x, weight, bias))
        assert counts.launches
        assert counts.scratch_bytes <= 256 * MIB


@on_stand_in("cuda")
@pytest.mark.parametrize("padded", [False, True])
def test_other_data_compiles_nothing_and_another_length_little(device, padded):
    import stand_in
    from stand_in import cuda_backend

    _cache.clear()
    cuda_backend._launcher.cache_clear()  # forget what other tests have compiled
    embed, norm = nn.Embedding(1000, 256, device=device), nn.RMSNorm(256, device=device)
    project, head = (nn.Linear(256, n, device=device) for n in (768, 1000))

    def new_kernels(length, seed, least=0):
        tokens = (
            torch.rand(4, length, generator=torch.manual_seed(seed)) ** (1 + seed) * 1000
        ).long()
        tokens, mask = tokens.to(device), left_padded(4, length, length, seed)
        mask = (mask & (torch.arange(length) >= least)).to(device)
        with rr.override(), stand_in.counting(compute=False) as counts:
            x = embed(tokens)
            heads = project(norm(x)).view(4, length, 3, 4, 64).permute(2, 0, 3, 1, 4)
            y = F.scaled_dot_product_attention(
                *heads, mask if padded else None, is_causal=not padded
            )
            logits = head(x + F.silu(y.transpose(1, 2).flatten(2)))
            F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        return counts.kernels

    assert new_kernels(600, 0) > 4
    assert new_kernels(600, 0, least=450) == 0
    new_kernels(96, 0)
    assert [new_kernels(96, seed) for seed in (1, 2, 9)] == [0, 0, 0]
    assert max(new_kernels(length, 0) for length in (101, 100, 102, 128, 65, 127)) <= 4


@on_stand_in("cuda", "npu")
@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (70, 37), (37, 70)])
def test_every_cut_of_a_devices_attention_has_the_cpus_bits(device, queries, keys):
    rows, columns = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    padded, late = columns >= torch.tensor([9, 0]).view(2, 1, 1, 1), columns > rows
    masks = [None, padded.flip(-1), padded & ~late, padded & ~late & (rows - columns < 6)]
    masks += [torch.where(padded & (columns % 5 != 2), columns / 9, -torch.inf)]
    inputs = [values((2, 2, n, 8), seed=n).tanh() for n in (queries, keys, keys)]

    def attend(where, mask):
        moved = [x.detach().to(where).requires_grad_() for x in inputs]
        y = attention(*moved, mask if mask is None else mask.to(where), is_causal=mask is None)
        return [x.detach().cpu() for x in (y, *torch.autograd.grad(y, moved, y))]

    with mock.patch.multiple(blocks, _DEVICE_BLOCK=(16, 40_000), _DEVICE_GRAIN=8):
        for mask in masks:
            assert_same_bits(attend(device, mask), attend("cpu", mask))
    _cache.clear()


@on_stand_in("cuda")
@pytest.mark.parametrize("kind", ["plain", "causal", "decoding"])
def test_attention_is_captured_in_a_graph_and_replays_on_other_data(device, kind):
    queries = 1 if kind == "decoding" else 600

    def data(seed):
        floats = [
            values((2, 2, n, 8), seed=seed + k).tanh() for k, n in enumerate([queries, 600, 600])
        ]
        return [*floats, *[left_padded(2, 600, 1, seed)] * (kind == "decoding")]

    def step(*tensors):
        inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        y = F.scaled_dot_product_attention(*inputs, *tensors[3:], is_causal=kind == "causal")
        return [y.detach(), *torch.autograd.grad(y, inputs, y)]

    with rr.override():
        static, graph = [x.to(device) for x in data(0)], torch.cuda.CUDAGraph()
        step(*static)
        with torch.cuda.graph(graph):
            results = step(*static)
        _cache.clear()  # a graph must hold nothing that only the cache keeps alive
        for x, new in zip(static, data(5), strict=True):
            x.copy_(new)
        graph.replay()
        assert_same_bits([y.cpu() for y in results], step(*data(5)))


@on_stand_in("cuda")
def test_gathers_and_tables_are_captured_with_their_gradients(device):
    def step(weight, tokens):
        weight = weight.detach().requires_grad_()
        x = (
            F.embedding(tokens, weight)
            + weight[tokens]
            + torch.linspace(0, 1, 8, device=tokens.device)
        )
        x = F.interpolate(F.pad(x[None, None], (1, 1, 1, 1), "reflect"), size=(9, 7))
        y = F.max_pool2d(x, 2) * torch.arange(0.5, 3, device=tokens.device)
        return [y.detach(), *torch.autograd.grad(y, weight, y)]

    weight, tokens = values((30, 8)).tanh(), torch.arange(12) % 5
    with rr.override():
        static = weight.to(device), tokens.to(device)
        step(*static)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = step(*static)
        _cache.clear()
        static[1].copy_(tokens * 7)
        graph.replay()
        assert_same_bits([y.cpu() for y in results], step(weight, tokens * 7))


@on_stand_in("cuda")
def test_a_call_that_must_wait_raises_in_a_graph_and_is_not_passed_on(device):
    x, mask = torch.ones(2, 2, 9, 4, device=device), left_padded(2, 9, 9).to(device)
    with rr.override(strict=False) as handle:
        F.scaled_dot_product_attention(x, x, x, mask)
        with (
            pytest.raises(RuntimeError, match="capturing"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            F.scaled_dot_product_attention(x, x, x, mask)
    assert not handle.passed_on


@on_stand_in("cuda")
def test_grouped_heads_of_a_large_batch_keep_to_the_scratch_and_the_bits(device):
    def gradients(where, batch, heads, length, features):
        shapes = [(batch, n, length, features) for n in (4 * heads, heads, heads)]
        make = torch.empty if length > 99 else lambda shape, **to: values(shape).tanh().to(**to)
        inputs = [
            make(shape, dtype=torch.bfloat16, device=where).requires_grad_() for shape in shapes
        ]
        mask = None if length > 99 else left_padded(batch, length, length).to(where)
        y = attention(*inputs, mask, is_causal=True, enable_gqa=True)
        return lambda: torch.autograd.grad(y, inputs, y, retain_graph=True)

    import stand_in

    with stand_in.counting(compute=False):
        backward = gradients(device, 32, 8, 2048, 128)
    assert 0 < counted(backward)[0].scratch_bytes <= 1024 * MIB
    for most in (100_000, 20_000):  # two samples at a time, and one head
        with mock.patch("reduce_runtime._ops.nn.attention._MOST_UNROUNDED", most):
            found = [x.cpu() for x in gradients(device, 5, 3, 20, 16)()]
        assert_same_bits(found, gradients("cpu", 5, 3, 20, 16)())


@on_stand_in("cuda")
def test_dropout_is_one_launch(device):
    x = torch.empty(64, 1024, device=device, requires_grad=True)
    counts, _ = counted(lambda: F.dropout(x, 0.1))
    assert (counts.launches, counts.waits) == (1, 0)
    assert counts.scratch_bytes <= 8  # one element stands for the indices, which are computed


@on_stand_in("cuda")
def test_attentions_dropout_stores_nothing_for_each_pair(device):
    x = torch.empty(4, 8, 4096, 64, device=device, requires_grad=True)

    def step(p):
        y = F.scaled_dot_product_attention(x, x, x, dropout_p=p, is_causal=True)
        return torch.autograd.grad(y, x, y)

    without, dropping = (counted(lambda p=p: step(p))[0] for p in (0.0, 0.1))
    assert dropping.scratch_bytes < without.scratch_bytes + 2 * MIB
    assert (dropping.launches, dropping.waits) == (without.launches + 3, 0)

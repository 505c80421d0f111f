"""`embedding_bag` and `segment_reduce` under a strict override."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime._ops.nn import windows
from reduce_runtime._override.audit.ledger import with_serving

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
stock = partial(with_serving, True)

INDICES = torch.arange(40) ** 2 % 11
#: The first, a middle and the last bag are empty.
EDGES = [0, 0, 1, 8, 8, 37, 40, 40]
OFFSETS = torch.tensor(EDGES[:-1])


@pytest.fixture(autouse=True, scope="module")
def override():
    with rr.override():
        yield


def normal(*shape):
    return stock(torch.randn, shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_gradients(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, inputs, normal(*y.shape).abs().to(y.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("slab", [1, 50, 1 << 20])
def test_a_bag_is_the_tree_over_its_rows_without_padding(dtype, slab, monkeypatch):
    monkeypatch.setattr(windows, "_CPU_SLAB", slab)
    table, weights = stock(values, (11, 5), dtype), stock(values, (40,), dtype, 1)
    bag = partial(F.embedding_bag, INDICES.int(), table, OFFSETS.int(), padding_idx=4)
    sums, weighted = bag(mode="sum"), bag(mode="sum", per_sample_weights=weights)
    for k, ends in enumerate(itertools.pairwise(EDGES)):
        own = torch.arange(*ends)[INDICES[slice(*ends)] != 4]
        assert_same_bits(sums[k], rr.sum(table[INDICES[own]], 0))
        assert_same_bits(weighted[k], rr.matmul(weights[own], table[INDICES[own]]))


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1, "include_last_offset": True}])
def test_bags_and_their_gradients_are_torchs(mode, options):
    def bag(table, weights=None):
        how = {"mode": mode.replace("weighted", "sum"), "per_sample_weights": weights}
        return F.embedding_bag(INDICES, table, OFFSETS, **how, **options)

    inputs = [normal(11, 5), normal(40)][: 1 + (mode == "weighted")]
    true = stock(with_gradients, bag, *[x.double() for x in inputs])
    for ours, exact in zip(with_gradients(bag, *inputs), true, strict=True):
        assert_close(ours.double(), exact, rtol=0, atol=4 * 2**-23 * exact.abs().max().item())


def test_gradients_that_are_sparse_or_scaled_by_frequency():
    def gradient(**options):
        bag = partial(F.embedding_bag, INDICES, offsets=OFFSETS, padding_idx=1, **options)
        return with_gradients(bag, normal(11, 5))[1]

    sparse, counts = gradient(sparse=True), INDICES.bincount(minlength=11).clamp(min=1)
    assert not sparse.is_coalesced() and sparse._indices()[0].equal(INDICES[INDICES != 1])
    assert_close(stock(sparse.to_dense), gradient())
    assert_close(gradient(scale_grad_by_freq=True), gradient() / counts[:, None])


def test_max_norm_shrinks_only_the_rows_that_are_used():
    ours, theirs = normal(11, 5), normal(11, 5)
    F.embedding(INDICES, ours, max_norm=2.5, norm_type=1.5)
    stock(F.embedding, INDICES, theirs, max_norm=2.5, norm_type=1.5)
    assert_close(ours, theirs)
    assert (ours == normal(11, 5)).equal(theirs == normal(11, 5))


@pytest.mark.parametrize("how", ["sum", "mean", "prod", "max", "min"])
@pytest.mark.parametrize("initial", [None, 0.5])
def test_segments_and_their_gradients_are_torchs(how, initial):
    offsets, x = torch.tensor([[0, 2, 2, 7], [0, 5, 6, 7]]), normal(2, 7, 3)
    reduce = partial(torch.segment_reduce, reduce=how, axis=1, initial=initial)
    ours = with_gradients(partial(reduce, offsets=offsets), x)
    assert_close(ours, stock(with_gradients, partial(reduce, offsets=offsets), x), equal_nan=True)
    assert_same_bits(reduce(x[1:], lengths=offsets[1:].diff().int()), ours[0][1:].detach())


def test_ties_share_a_gradient_and_other_elements_get_none():
    x = torch.tensor([math.nan, 2, 2, 1, math.inf], requires_grad=True)
    torch.segment_reduce(x, "max", offsets=torch.tensor([1, 4])).backward(torch.tensor([-1.0]))
    assert x.grad.tolist() == [0, -0.5, -0.5, 0, 0]


def test_wrong_calls_name_their_cause():
    table, of = normal(11, 5), torch.tensor
    for match, call in {
        "index 11 is out": lambda: F.embedding_bag(of([[11]]), table),
        "index -1 is out": lambda: F.embedding_bag(of([[-1]]), table, mode="max"),
        "index 12 is out": lambda: F.embedding(of([12]), table, max_norm=1),
        "must not fall": lambda: F.embedding_bag(INDICES, table, of([0, 9, 3])),
        "from 0 to 40": lambda: F.embedding_bag(INDICES, table, of([0, 41])),
        "must be 0": lambda: F.embedding_bag(INDICES, table, of([1])),
        "add up to 11": lambda: torch.segment_reduce(table, "sum", lengths=of([4, 4])),
        "from 0 to 11": lambda: torch.segment_reduce(table, "sum", lengths=of([12]), unsafe=True),
        "needs sum, mean": lambda: torch.segment_reduce(table, "median", lengths=of([11])),
    }.items():
        with pytest.raises(RuntimeError, match=match):
            call()

"""Medians, modes, unique values and histograms."""

import itertools
import math

import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, by_stock_torch, needs_override, values
from stand_ins import on_stand_in

pytestmark = needs_override
POOL = torch.tensor([0.0, -0.0, 1, 1, -2, math.inf, -math.inf, 0.5, math.nan, -math.nan])


@pytest.fixture(scope="module")
def handle():
    with rr.use_backend("reference"), rr.override() as handle:
        yield handle


def tied(*shape, nan=True):
    generator = torch.Generator().manual_seed(0)
    return POOL[torch.randint(10 if nan else 8, shape, generator=generator)]


def picks(x):
    gradient = torch.autograd.grad(x.requires_grad_().nanmedian(), x, x.new_full((), -1))
    x = x.detach()
    found = [x.median(1), x.nanmedian(0), x.kthvalue(3), x.kthvalue(6), x.mode(), gradient]
    found += [x.unique(True, True, True, dim) for dim in (None, 0)]
    return [y.cpu() for results in found for y in results]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_an_order_statistic_is_an_element_of_the_stable_order(dtype, handle):
    x = tied(200, 7).to(dtype) if dtype.is_floating_point else (values((200, 7)) * 2).to(dtype)
    ordered, order = x.sort(stable=True)
    for k in range(7):
        assert_same_bits([*x.kthvalue(k + 1)], [ordered[:, k], order[:, k]])
    numbers = (x == x).sum(1, True)
    assert x.nanmedian(1, True)[1].equal(order.gather(1, ((numbers - 1) // 2).relu()))
    assert x.median(1, True)[1].equal(order.gather(1, numbers.where(numbers < 7, 3)))
    assert x.median().isnan() == dtype.is_floating_point


def test_the_mode_is_the_last_of_the_smallest_commonest_value(handle):
    x = tied(50, 9, nan=False)
    for row, value, at in zip(x.tolist(), *x.mode(), strict=True):
        assert value == max(sorted(row), key=row.count) and at == 8 - row[::-1].index(value)


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
def test_unique_values_are_torchs(function, dim, handle):
    x, options = tied(60, 2, nan=False), {"return_inverse": True, "return_counts": True, "dim": dim}
    expected = by_stock_torch(function)(x, **options)
    assert all(map(torch.equal, function(x, **options), expected))


def test_unique_keeps_the_first_zero_and_every_nan(handle):
    x = torch.tensor([-math.nan, -0.0, 1, 0.0, math.nan])
    assert str(x.unique().tolist()) == "[-0.0, 1.0, nan, nan]"


def test_a_histogram_counts_by_its_own_edges(handle):
    x = torch.cat([values([5000]), torch.linspace(-1, 1, 31), POOL])
    counts, edges = x.histogram(30, range=(-1, 1))
    assert counts.tolist() == np.histogram(x.numpy(), edges.numpy())[0].tolist()
    with pytest.raises(RuntimeError, match="not finite"):
        x.histogram(30)
    with pytest.raises(RuntimeError, match="shape"):
        x.histogram(30, range=(-1, 1), weight=x[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_a_stable_sort(handle, dtype, largest):
    coarse = (values([3, 2000]) / 4).round()
    special = [tied(3, 2000), tied(3, 2000, nan=False), tied(5, 9)] * dtype.is_floating_point
    for rows, k in itertools.product([coarse, values([3, 2000]), *special], [1, 4, 8]):
        for x, dim in (rows.to(dtype), -1), (rows.to(dtype).T, 0):
            expected = [y.narrow(dim, 0, k) for y in x.sort(dim, largest)]
            assert_same_bits(x.topk(k, dim, largest), expected)


def test_put_adds_in_the_order_of_the_tree(handle):
    source, index = values([300]), torch.arange(300) % 2 * -1
    expected = torch.stack([1 + source[::2].sum(), *torch.ones(4), 1 + source[1::2].sum()])
    for x in (torch.ones(2, 3), torch.ones(3, 2).T):
        assert_same_bits(x.put(index, source, True).flatten(), expected)
        assert_same_bits(x.put_(index, source, True).flatten(), expected)


@on_stand_in("cuda")
def test_a_device_sorts_where_a_cpu_selects(device):
    x = tied(40, 7)
    with rr.override():
        assert_same_bits(picks(x.to(device)), picks(x))

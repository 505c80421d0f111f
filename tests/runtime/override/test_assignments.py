"""Of two values that one call assigns to one element, the last stays."""

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = needs_override
COUNT = 100_000
KEYS = torch.randint(-50, 50, (COUNT,), generator=torch.Generator().manual_seed(0))
GRID, MASK = KEYS.view(200, 500), torch.tensor([True, False, True])


def assign(x, *index):
    x[index] = torch.arange(x[index].numel()).view(x[index].shape).to(x.dtype)
    return x


CALLS = {
    "rows": lambda x: assign(x, KEYS),
    "transposed": lambda x: assign(x, GRID.T),
    "two": lambda x: assign(x, GRID, slice(None), GRID[0] % 2),
    "inner": lambda x: assign(x.permute(1, 0, 2), slice(None), KEYS, KEYS // 50),
    "with a mask": lambda x: assign(x, KEYS[:, None], MASK),
    "index_put": lambda x: x.index_put([KEYS], torch.arange(COUNT).view(-1, 1, 1).to(x.dtype)),
    "index_copy": lambda x: x.index_copy(0, KEYS % 50, assign(x.new_zeros(COUNT, 3, 2), ...)),
    "put_": lambda x: x.put_(GRID, torch.arange(COUNT).to(x.dtype)),
    "scatter": lambda x: x.scatter(
        0, (KEYS % 50).view(-1, 1, 1).expand(-1, 3, 2), assign(x.new_zeros(COUNT, 3, 2), ...)
    ),
}


def on_threads(count, call, dtype):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return call(torch.zeros(50, 3, 2, dtype=dtype))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_the_last_value_stays_on_any_number_of_threads(dtype):
    # One thread of torch's walks a transposed index in the order of memory.
    stock = CALLS | {"transposed": lambda x: assign(x, GRID.T.contiguous())}
    expected = {name: on_threads(1, call, dtype) for name, call in stock.items()}
    with rr.override() as handle:
        for name, call in CALLS.items():
            assert_same_bits(on_threads(3, call, dtype), expected[name], name)
    assert handle.reproducible and handle.served.keys() >= {
        "_index_put_impl_",
        "index_copy",
        "put_",
    }


def test_a_devices_scatter_is_given_only_the_last_values(monkeypatch):
    from reduce_runtime._override.routes import assignments

    def backwards(x, out, edit, dim, index, source):
        return x.scatter(dim, index.flip(dim), source.flip(dim))

    route = assignments.ROUTES["scatter"]
    x, index, source = torch.zeros(4, 5), GRID[:3, :9] % 5, values((4, 10))
    assert not route.leaves(x.to("meta"), 1, index, source)
    assert route.leaves(x.to("meta"), 1, index[:, :1], source)
    monkeypatch.setattr(assignments, "edited", backwards)
    assert_same_bits(route.serve(x, 1, index, source), x.scatter(1, index, source))


def test_ordinary_assignments_stay_with_torchs_kernel():
    x, order = torch.zeros(3, 50), torch.arange(50).flip(0)
    with rr.override() as handle:
        x[:, order] = values((3, 50))
        x[:, KEYS] = 1.0
        x[x > 0] = values((150,))
        x[torch.arange(3)[:, None], order] = values((50,))
        x.index_copy_(1, order[:4], values((3, 4)))
    assert not {"_index_put_impl_", "index_copy_"} & handle.served.keys()


def test_without_the_group_the_audit_lists_a_repeat():
    x = torch.zeros(5, dtype=torch.int64)
    with rr.override(ops="reductions", audit=True) as handle:
        x[torch.tensor([0, 1])] = torch.tensor([1, 2])
        assert not handle.outside
        x[torch.tensor([4, -1])] = torch.tensor([1, 2])
        x.index_copy_(0, torch.tensor([1, 1]), torch.tensor([1, 2]))
    assert {name for _, name in handle.outside} == {"_index_put_impl_", "index_copy_"}


@pytest.mark.parametrize(
    "add",
    [
        lambda x, i, ones: x.index_put_((i, i.flip(0)), ones, accumulate=True),
        lambda x, i, ones: x.put_(i * 999 + 1, ones, accumulate=True),
        lambda x, i, ones: x.index_add_(0, i, ones[:, None].expand(2, 1000)),
    ],
)
def test_no_term_is_lost_in_a_large_view_that_overlaps_itself(add):
    table = torch.zeros(200_000)
    with rr.override(), pytest.raises((rr.BackendError, RuntimeError), match="memory location"):
        add(table.unfold(0, 1000, 1), torch.arange(2), torch.ones(2))
    assert not table.any()

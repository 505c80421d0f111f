"""Sparse gradients, and products of a sparse matrix with a dense one."""

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, by_stock_torch, needs_override, values

pytestmark = [needs_override, pytest.mark.filterwarnings("ignore:Sparse")]
LAYOUTS = [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
STEPS = torch.arange(200)
INDICES = torch.stack([STEPS * STEPS % 11, STEPS * 7 % 13])


@pytest.fixture(scope="module", autouse=True)
def handle():
    with rr.use_backend("reference"), rr.override() as handle:
        yield handle


def repeating(dtype=torch.float32, seed=0):
    return torch.sparse_coo_tensor(INDICES, values([200], dtype, seed), (12, 13))


def test_repeated_indices_add_up_by_the_tree():
    expected = rr.reduce_by("sum", values([200]), INDICES[0] * 13 + INDICES[1], 156).view(12, 13)
    assert_same_bits([repeating().coalesce().to_dense(), repeating().to_dense()], [expected] * 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_row_of_a_product_is_the_dot_product_of_its_stored_elements(layout, dtype):
    a, b = repeating(dtype).to_sparse(layout=layout), values((13, 4), dtype, 1)
    rows = [rr.matmul(row[row != 0], b[row != 0]) for row in a.to_dense()]
    for product in (a @ b, torch.sparse.mm(a, b), (b.T @ a.t()).T, F.linear(a, b.T)):
        assert_same_bits(product, torch.stack(rows))
    assert_same_bits(a @ b[:, 1], torch.stack(rows)[:, 1])


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.sparse.mm(a, b),
        lambda a, b: torch.sparse.addmm(b[:12], a, b, beta=0.3, alpha=1.7),
        lambda a, b: (a * 0.3 + a).to_dense() @ b,
        lambda a, b: b[:12, :1].expand(12, 13).contiguous().add(a, alpha=0.3),
    ],
)
def test_results_and_gradients_are_close_to_torchs(function, layout):
    def run():
        inputs = a.clone().requires_grad_(), b.clone().requires_grad_()
        y = function(*inputs)
        return [x.to_dense() for x in (y, *torch.autograd.grad(y, inputs, values(y.shape)))]

    a, b = repeating().coalesce().to_sparse(layout=layout), values((13, 4), seed=1)
    torch.testing.assert_close(run(), by_stock_torch(run)(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SparseAdam", {}), ("Adagrad", {}), ("SGD", {}), ("SGD", {"momentum": 0.9})],
)
def test_optimizers_take_sparse_gradients(kind, options, dtype):
    def run(dtype):
        table = values((20, 3), torch.bfloat16).to(dtype).requires_grad_()
        optimizer = getattr(torch.optim, kind)([table], lr=0.01, **options)
        for step in range(3):
            optimizer.zero_grad()
            for words in INDICES[:, step::9]:
                (F.embedding(words, table, sparse=True) - 3).square().mean().backward()
            optimizer.step()
        return table.detach().float()

    tolerance = 4 * torch.finfo(dtype).eps
    expected = by_stock_torch(run)(torch.float64)
    torch.testing.assert_close(run(dtype), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "call",
    [
        lambda coo, csr, x: (coo.sum(), coo.sum(1), coo.sum(0, True), csr.sum(1, True)),
        lambda coo, csr, x: (coo.pow(2), coo.relu(), csr.tanh(), coo.coalesce().abs().sqrt_()),
        lambda coo, csr, x: (csr.double() + x.double(), csr + csr, x.clone().mul_(coo), x * coo),
        lambda coo, csr, x: (coo * coo, coo / 3, coo.bfloat16() * 2, x.T @ coo),
    ],
)
def test_what_graph_code_does_beside_products(call):
    def run():
        return call(repeating(), repeating().to_sparse_csr(), values((12, 13)))

    for ours, theirs in zip(run(), by_stock_torch(run)(), strict=True):
        assert ours.layout == theirs.layout
        tolerance = 100 * torch.finfo(ours.dtype).eps
        torch.testing.assert_close(ours.to_dense(), theirs.to_dense(), rtol=tolerance, atol=1e-3)


def test_alpha_scales_the_second_operand():
    """torch's CPU kernel scales the CSR one, wherever it stands."""
    x, csr = values((12, 13)), repeating().to_sparse_csr()
    assert_same_bits(csr.add(x, alpha=0.3), x * 0.3 + csr.to_dense())


def test_selected_rows_are_stored_in_one_order():
    rows = torch.tensor([9, 1, 9, 4])
    selected = repeating().index_select(0, rows)
    assert_same_bits(selected.values(), repeating().to_dense()[rows].to_sparse().values())


def test_in_place_the_values_keep_their_memory():
    x = repeating().coalesce()
    seen, expected = x.values(), x.values() / 3
    x.div_(3)
    assert_same_bits(seen, expected)


def test_a_wrong_call_names_its_cause_and_writes_nothing():
    x = torch.ones(12, 13)
    outside = torch.sparse_coo_tensor([[1, 1], [0, 13]], [1.0, 2], (12, 13), check_invariants=False)
    for call in (lambda: x.add_(outside), lambda: outside @ x.T, outside.coalesce):
        with pytest.raises((IndexError, RuntimeError), match="13 is out of range"):
            call()
    with pytest.raises(RuntimeError, match="cannot multiply"):
        repeating() @ x
    with pytest.raises(rr.BackendError, match="with a dense matrix"):
        repeating() @ repeating().t()
    assert (x == 1).all()

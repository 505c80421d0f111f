"""Linear algebra, distances, the margin losses and CTC under the override."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import linalg
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, by_stock_torch, needs_override
from stand_ins import on_stand_in

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]


@pytest.fixture(scope="module", autouse=True)
def _overridden():
    with rr.override():
        yield


@by_stock_torch
def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@by_stock_torch
def conditioned(batch, size, digits, scale=1.0):
    """Positive definite matrices whose condition number is 10^digits."""
    q = linalg.qr(normal(batch, size, size).double()).Q
    a = q * torch.logspace(0, -digits, size).double() @ q.mT
    return ((a + a.mT) * (scale / 2)).float()


def with_gradient(function, x):
    y = function(x := x.detach().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, x, normal(*y.shape, seed=1).to(y))


def assert_accurate(function, *inputs):
    """Within twice the worst error of torch's float32, or 4 ulp of the largest result."""
    stock = by_stock_torch(function)
    results = function(*inputs), stock(*inputs), stock(*[x.double() for x in inputs])
    for ours, theirs, wide in zip(*results, strict=True):
        error, allowed = ((y - wide).abs().max().item() for y in (ours, theirs))
        assert error <= max(2 * allowed, 4 * 2**-23 * wide.abs().max().item())


#: Each takes positive definite matrices.
OF_MATRICES = {
    "cholesky": linalg.cholesky,
    "cholesky_inverse": lambda a: torch.cholesky_inverse(linalg.cholesky(a, upper=True), True),
    "cholesky_solve": lambda a: torch.cholesky_solve(a.sign(), linalg.cholesky(a)),
    "solve": lambda a: linalg.solve(a.flip(-2), a.sign(), left=False),
    "inv": linalg.inv,
    "slogdet": lambda a: linalg.slogdet(a.flip(-1)).logabsdet,
    "q": lambda a: linalg.qr(a).Q,
    "r": lambda a: linalg.qr(a).R,
}


@pytest.mark.parametrize("name", OF_MATRICES)
@pytest.mark.parametrize(("size", "digits", "scale"), [(35, 4, 1), (5, 2, 1e30), (5, 2, 1e-30)])
def test_accuracy_for_any_condition_and_scale(name, size, digits, scale):
    assert_accurate(lambda a: [OF_MATRICES[name](a)], conditioned(24, size, digits, scale))


@pytest.mark.parametrize("scale", [0.01, 30, -30])
def test_accuracy_of_matrix_exp(scale):
    assert_accurate(lambda a: [a.matrix_exp()], conditioned(24, 5, 1, scale))


@pytest.mark.parametrize("function", [*OF_MATRICES.values(), linalg.det, linalg.matrix_exp])
def test_a_matrix_has_its_bits_in_any_batch_and_layout(function):
    a = conditioned(7, 4, 2) * 2.0 ** torch.arange(7).view(7, 1, 1)
    a = a + a.triu(1) / 1024
    assert_same_bits(function(a)[2], function(a[2].mT.contiguous().mT))


@pytest.mark.parametrize("function", [linalg.det, torch.logdet, lambda a: linalg.solve(a, a @ a)])
def test_derivatives_read_the_factors_that_were_made(function):
    """torch factors the transpose of a contiguous matrix, and its derivatives expect that."""
    a = normal(3, 3) + 4 * torch.eye(3)
    results = with_gradient(function, a)
    assert_close(results, by_stock_torch(with_gradient)(function, a), atol=1e-4, rtol=1e-4)
    assert_same_bits(results, with_gradient(function, a.mT.contiguous().mT))
    tangent = partial(torch.func.jvp, function, (a,), (normal(3, 3, seed=2),))
    assert_close(tangent(), by_stock_torch(tangent)(), atol=1e-4, rtol=1e-4)


@by_stock_torch
def eliminated(a):
    """Gauss's elimination, a step at a time."""
    a, pivots = a.clone(), []
    for j in range(a.shape[1]):
        pivots.append(p := j + int(a[j:, j].abs().argmax()))
        a[[j, p]] = a[[p, j]]
        a[j + 1 :, j] /= a[j, j] if a[j, j] else 1
        a[j + 1 :, j + 1 :] -= a[j + 1 :, j, None] * a[j, j + 1 :]
    return a, torch.tensor(pivots, dtype=torch.int32) + 1


@pytest.mark.parametrize("shape", [(9, 4, 4), (2, 40, 19)])
def test_a_panel_has_the_bits_of_plain_elimination(shape):
    a = normal(*shape).round()  # with ties and zeros
    a[0, :, 1] = 0
    for k, (lu, pivots, _) in enumerate(zip(*linalg.lu_factor_ex(a), strict=True)):
        assert_same_bits((lu, pivots), eliminated(a[k]))


@pytest.mark.parametrize("size", [1, 7, 32, 45])
def test_a_solve_follows_any_pivots(size):
    pivots = (normal(3, size).abs() * 1000).int() % size + 1
    b, identity = normal(3, size, 2), torch.eye(size).expand(3, -1, -1)
    expected = by_stock_torch(linalg.lu_solve)(identity, pivots, b)
    assert torch.equal(linalg.lu_solve(identity, pivots, b), expected)


def test_q_is_orthogonal_for_a_matrix_of_rank_one():
    """What is left of each column shrinks until it is subnormal."""
    q = linalg.qr(normal(40, 1).expand(40, 40)).Q
    assert_close(q.mT @ q, torch.eye(40), atol=2e-6, rtol=0)


def test_a_singular_matrix_raises_and_spoils_no_other():
    a = normal(3, 5, 5)
    a[1, 4] = a[1, 0]
    inverses, info = linalg.inv_ex(a)
    assert info.tolist() == [0, 5, 0]
    assert_same_bits(inverses[2], linalg.inv(a[2]))
    assert (a[1].det(), *a[1].slogdet()) == (0, 0, -math.inf)
    for solver in linalg.inv, partial(linalg.inv_ex, check_errors=True), partial(linalg.solve, B=a):
        with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*singular"):
            solver(a)
    with pytest.raises(RuntimeError, match=r"U\[5,5\] is zero"):
        linalg.lu_factor_ex(a[1], check_errors=True)
    with pytest.raises(linalg.LinAlgError, match="diagonal element 1 is zero"):
        torch.cholesky_inverse(a.tril(-1))


@pytest.mark.parametrize("bad", [-1, 0, math.nan])
def test_cholesky_names_the_minor_that_fails(bad):
    a = torch.eye(35)
    a[33, 33] = bad
    assert linalg.cholesky_ex(a).info == 34
    with pytest.raises(linalg.LinAlgError, match="order 34"):
        linalg.cholesky_ex(a, check_errors=True)


def test_what_is_not_served_is_refused():
    with pytest.raises(rr.BackendError, match="complex"):
        linalg.inv(torch.eye(2, dtype=torch.complex64))
    with pytest.raises(rr.BackendError, match="svd"):
        torch.func.grad(linalg.det)(torch.zeros(2, 2))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, math.inf])
def test_distances(p):
    x = normal(9, 21)
    for function in (
        partial(F.pdist, p=p),
        lambda x: torch.cdist(x[:4], x[3:], p),
        lambda x: x.clone().renorm_(p, 0, 2),
    ):
        assert_accurate(partial(with_gradient, function), x)
    assert_same_bits(F.pdist(x, p)[:8], rr.vector_norm(x[0] - x[1:], p, 1))


def test_a_list_of_labels_has_its_bits_beside_longer_ones():
    x, labels = normal(2, 9), torch.tensor([[0, 5, 5, -1, 2, 0, 0, 0, 0], [*range(8), -1]])
    batched = partial(F.multilabel_margin_loss, target=labels, reduction="sum")
    alone = partial(F.multilabel_margin_loss, target=labels[0], reduction="sum")
    assert_accurate(partial(with_gradient, batched), x)
    assert_same_bits(with_gradient(batched, x)[1][0], with_gradient(alone, x[0])[1])
    each = torch.vmap(torch.func.grad(F.multilabel_margin_loss))(x, labels)
    assert_same_bits(each, torch.func.grad(batched)(x))


PADDED, TIMES, SIZES = torch.tensor([[1, 2, 2, 4], [3, 1, -7, 99], [0] * 4]), [12, 7, 3], [4, 2, 0]


def ctc(x, targets=PADDED, times=TIMES, sizes=SIZES, **options):
    return F.ctc_loss(x, targets, times, sizes, reduction="sum", **options)


def test_ctc_depends_on_neither_padding_nor_other_samples():
    x = normal(12, 3, 5).log_softmax(2)
    assert_accurate(partial(with_gradient, ctc), x)
    x[7:, 1] = math.nan
    loss, gradient = with_gradient(ctc, x)
    joined = partial(ctc, targets=torch.tensor([1, 2, 2, 4, 3, 1]).int(), times=torch.tensor(TIMES))
    assert_same_bits(with_gradient(partial(joined, sizes=torch.tensor(SIZES)), x), (loss, gradient))
    alone = partial(ctc, targets=PADDED[1, :2], times=[7], sizes=[2])
    assert_same_bits(with_gradient(alone, x[:7, 1])[1], gradient[:7, 1])
    assert not gradient[7:, 1].any()


def test_ctc_with_impossible_paths():
    x = normal(12, 3, 5).log_softmax(2)
    assert ctc(x, times=[4, 7, 3]) == math.inf
    loss, gradient = with_gradient(partial(ctc, times=[4, 7, 3], zero_infinity=True), x)
    assert loss.isfinite()
    assert not gradient[:, 0].any()
    x[2, :, 1] = -math.inf
    assert with_gradient(ctc, x)[1].isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ctc(normal(12, 3, 4)), "index 4 is out of range"),
        (lambda: ctc(normal(11, 3, 5)), "input_lengths"),
        (lambda: ctc(normal(12, 3, 5), sizes=[5, 0, 0]), "target_lengths"),
        (lambda: ctc(normal(12, 3, 5), PADDED[0]), "must have 6"),
        (lambda: ctc(normal(12, 3, 5), blank=5), "blank"),
        (lambda: F.multi_margin_loss(normal(3), torch.tensor(-1)), "index -1"),
        (lambda: F.multilabel_margin_loss(normal(2), torch.tensor([2, 0])), "index 2"),
        (lambda: linalg.lu_solve(x := normal(2, 2), torch.tensor([3, 2]).int(), x), "index 2"),
        (lambda: torch.lu_unpack(normal(1, 2, 2), torch.ones(3, 2).int()), "LU_pivots has shape"),
        (lambda: linalg.cross(normal(5, 4), normal(5, 4)), "length 3"),
        (lambda: linalg.cholesky(normal(5, 4)), "square"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


def _chosen_by_device(device):
    x = normal(12, 3, 5).to(device)
    results = [*with_gradient(ctc, x.log_softmax(2))]
    for renorm in torch.renorm, lambda x, *args: x.clone().renorm_(*args):
        y = renorm(leaf := x.clone().requires_grad_(), 2, 0, 1)
        results += torch.autograd.grad(y, leaf, x.flip(0))
    return results


@on_stand_in("cuda")
def test_a_device_has_the_cpus_bits(device):
    """Stock torch has other kernels there for CTC, and another dtype for `renorm`'s gradient."""
    with rr.override(), rr.use_backend("reference"):
        assert_same_bits(_chosen_by_device(device), _chosen_by_device("cpu"))

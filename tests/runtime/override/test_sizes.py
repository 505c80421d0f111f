"""torch's kernel sees only a miniature of a call. Errors and strides must still be torch's."""

import subprocess
import sys
import textwrap
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import reduce_runtime as rr
from helpers import needs_override
from reduce_runtime import _cache
from reduce_runtime._override.audit.ledger import thread, with_serving
from reduce_runtime._override.dispatch.miniature import Miniature

pytestmark = [
    needs_override,
    pytest.mark.usefixtures("on_the_reference"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]
aten, attend = torch.ops.aten, F.scaled_dot_product_attention


def f(*shape):
    return torch.full(shape, 0.5)


def i(*shape):
    return torch.zeros(shape, dtype=torch.int64)


ONES = [1, 1]
#: A good call of each kind of route. Each tensor's dims and each int are then changed in turn.
CALLS = {
    "sum": (aten.sum, f(3, 4, 5), [2], False),
    "amax": (aten.amax, f(3, 4), [1]),
    "var": (lambda x, dim: x.var(dim, correction=2), f(3, 5), 1),
    "dot": (aten.dot, f(5), f(5)),
    "vecdot": (aten.linalg_vecdot, f(3, 5), f(3, 5)),
    "mse": (aten.mse_loss, f(3, 5), f(3, 5)),
    "mse_backward": (lambda *a: aten.mse_loss_backward(*a, 0), f(3, 5), f(3, 5), f(3, 5)),
    "bce": (lambda *a: aten.binary_cross_entropy(*a, 0), f(3, 5), f(3, 5), f(5)),
    "with_logits": (aten.binary_cross_entropy_with_logits, f(3, 5), f(3, 5), f(5), f(5)),
    "nll_loss": (aten.nll_loss_nd, f(3, 5, 2), i(3, 2), f(5)),
    "cross_entropy": (aten.cross_entropy_loss, f(3, 5, 2), i(3, 2), f(5)),
    "shares": (lambda *a: aten.cross_entropy_loss(*a, 0), f(3, 5, 2), f(3, 5, 2), f(5)),
    "addcmul": (aten.addcmul, f(2, 3, 4, 5), f(3, 1, 5), f(2, 3, 4, 5)),
    "lerp_": (aten.lerp_, f(3, 5), f(3, 5), f(5)),
    "exp": (aten.exp, f(2, 3, 4, 5)),
    "xlogy": (aten.xlogy, f(3, 5), f(3, 5)),
    "glu": (aten.glu, f(3, 6), 1),
    "glu_backward": (aten.glu_backward, f(3, 4), f(3, 8), 1),
    "softmax": (aten.softmax, f(2, 3, 4, 5), 3),
    "softmax_backward": (aten._softmax_backward_data, f(3, 5), f(3, 5), 1, torch.float32),
    "layer_norm": (aten.layer_norm, f(3, 4, 5), [4, 5], f(4, 5), f(4, 5)),
    "rms_norm": (aten.rms_norm, f(2, 3, 4, 5), [5], f(5)),
    "group_norm": (aten.group_norm, f(2, 6, 3, 4), 3, f(6), f(6)),
    "native_group_norm": (aten.native_group_norm, f(2, 6, 5), f(6), f(6), 2, 6, 5, 3, 1e-5),
    "batch_norm": (lambda x, *a: F.batch_norm(x, *a, True), f(2, 6, 3, 4), f(6), f(6), f(6), f(6)),
    "cumsum": (aten.cumsum, f(3, 4, 5), 2),
    "topk": (aten.topk, f(3, 5), 5, 1),
    "index_add_": (aten.index_add_, f(3, 5), 1, i(4), f(3, 4)),
    "scatter_add": (aten.scatter_add, f(4, 5), 1, i(4, 6), f(4, 6)),
    "index_put_": (lambda x, k, v: x.index_put_([k, k], v, True), f(4, 5, 2), i(3), f(3, 2)),
    "mask": (lambda x, m, k, v: x.index_put_([m == 0, k], v, True), f(4, 5), i(4), i(4), f(4)),
    "assign": (lambda x, k, v: x.index_put_([k, k], v), f(4, 5, 2), i(3), f(3, 2)),
    "index_copy": (aten.index_copy, f(3, 5, 2), 1, i(4), f(3, 4, 2)),
    "put": (aten.put, f(3, 5), i(2, 3), f(6)),
    "bincount": (aten.bincount, i(5), f(5), 7),
    "histc": (aten.histc, f(5), 1, 3, 4),
    "fold": (aten.col2im, f(2, 12, 6), [5, 6], [2, 3], ONES, [0, 1], [2, 2]),
    "max_pool": (
        aten.max_pool2d_with_indices_backward, f(2, 3, 2, 3), f(2, 3, 5, 6), [2, 2], [2, 2], [0, 0],
        ONES, False, i(2, 3, 2, 3),
    ),
    "pad": (aten.reflection_pad2d_backward, f(2, 3, 7, 8), f(2, 3, 4, 5), [1, 2, 3, 0]),
    "nearest": (aten.upsample_nearest2d, f(2, 3, 4, 5), [7, 1]),
    "nearest_backward": (aten.upsample_nearest1d_backward, f(2, 3, 7), [7], [2, 3, 4]),
    "bilinear": (aten.upsample_bilinear2d, f(2, 3, 4, 5), [7, 1], False),
    "linear": (aten.linear, f(2, 3, 5), f(4, 5), f(4)),
    "matmul": (aten.matmul, f(2, 3, 5), f(2, 5, 4)),
    "addmm": (aten.addmm, f(4), f(3, 5), f(5, 4)),
    "addbmm": (aten.addbmm, f(3, 4), f(2, 3, 6), f(2, 6, 4)),
    "cdist": (aten.cdist, f(2, 3, 5), f(2, 4, 5)),
    "conv1d": (aten.conv1d, f(2, 3, 5), f(4, 3, 3), f(4), [1], [0], [2]),
    "same": (lambda x, w, step: aten.conv1d(x, w, None, [step], "same"), f(2, 3, 5), f(4, 3, 3), 1),
    "conv2d": (aten.conv2d, f(2, 6, 4, 3), f(9, 2, 3, 3), f(9), [2, 1], [1, 0], ONES, 3),
    "depthwise": (aten.conv2d, f(2, 3, 1, 5), f(3, 1, 3, 3), None, ONES, ONES, ONES, 3),
    "transposed": (
        aten.conv_transpose2d, f(2, 4, 3, 2), f(4, 3, 2, 3), f(6), [2, 1], ONES, [1, 0], 2
    ),
    "avg_pool": (aten.avg_pool2d, f(2, 3, 5, 3), [2, 3], [2, 1], [1, 0]),
    "adaptive": (aten.adaptive_avg_pool2d, f(2, 3, 5, 6), [2, 1]),
    "attention": (attend, f(2, 3, 4, 5), f(2, 3, 6, 5), f(2, 3, 6, 5), f(2, 1, 4, 6)),
    "grouped": (partial(attend, enable_gqa=True), f(2, 6, 4, 5), f(2, 3, 7, 5), f(2, 3, 7, 5)),
}  # fmt: skip


def other_sizes(args):
    leaves, tree = tree_flatten(args)
    for at, x in enumerate(leaves):
        others = [x - 1, x + 1] if type(x) is int else []
        for dim, n in enumerate(x.shape if isinstance(x, Tensor) else ()):
            for size in {0, 1, n - 1, n + 1} - {n}:
                others.append(x.new_full((*x.shape[:dim], size, *x.shape[dim + 1 :]), x.max()))
        for other in others:
            yield tree.unflatten([*leaves[:at], other, *leaves[at + 1 :]])


def outcome(function, args, layout=torch.clone):
    """The error's type, or the results' shapes and strides. Ours must leave its tensors."""
    copies = with_serving(True, tree_map_only, Tensor, layout, args)
    try:
        results = [y for y in tree_leaves(function(*copies)) if y is not None]
    except Exception as error:
        pairs = zip(tree_leaves(args), tree_leaves(copies), strict=True)
        assert thread.serving or all(x.equal(y) for x, y in pairs if isinstance(x, Tensor))
        return type(error)
    return [
        [(n, n > 1 and y.numel() and s) for n, s in zip(y.shape, y.stride(), strict=True)]
        for y in results
    ]


def shown(args):
    return tree_map_only(Tensor, lambda x: tuple(x.shape), args)


def served(function, *args):
    return with_serving(False, function, *args)


@pytest.fixture(autouse=True, scope="module")
def override():
    """One strict override for all tests, which sees only what they run through `served`."""
    with rr.override():
        thread.serving = True
        yield
        thread.serving = False


class Rehearsals(list):
    """For each rehearsal that torch accepts, the most elements that it saw in one tensor."""

    at_full_size = False


@pytest.fixture
def rehearsals(monkeypatch):
    def counting(miniature, function, full_size=False, device=None):
        def measured(*args, **kwargs):
            result = function(*args, **kwargs)
            if device != "meta":
                seen.append(max(x.numel() for x in tree_leaves(args) if isinstance(x, Tensor)))
                seen.at_full_size |= full_size
            return result

        return run(miniature, measured, full_size, device)

    run, seen = Miniature.run, Rehearsals()
    monkeypatch.setattr(Miniature, "run", counting)
    _cache.clear()
    return seen


def in_order(*order):
    """A layout whose dims lie in memory in this order, as far as a tensor has them."""

    def layout(x):
        dims = [dim for dim in order if dim < x.ndim]
        return torch.empty_permuted(x.shape, dims, dtype=x.dtype).copy_(x)

    return layout


LAYOUTS = [
    *(torch.clone, in_order(0, 2, 3, 1), in_order(3, 2, 1, 0), in_order(0, 2, 1, 3)),
    lambda x: torch.stack([x, x], -1)[..., 0],
]
#: torch's kernels for these do not check every size, and crash on some wrong ones.
UNCHECKED = {"pad", "grouped", "softmax_backward", "max_pool"}


@pytest.mark.parametrize("name", CALLS)
def test_results_have_torchs_strides(name, rehearsals):
    function, *args = CALLS[name]
    expected = [outcome(function, args, layout) for layout in LAYOUTS]
    assert not isinstance(expected[0], type)
    assert [served(outcome, function, args, layout) for layout in LAYOUTS] == expected
    assert rehearsals and not rehearsals.at_full_size


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CALLS.keys() - UNCHECKED))
def test_a_wrong_call_after_a_good_one_gets_torchs_type_of_error(name):
    function, *args = CALLS[name]
    served(function, *tree_map_only(Tensor, torch.clone, args))
    wrong = [(call, outcome(function, call)) for call in other_sizes(args)]
    wrong = [(call, error) for call, error in wrong if isinstance(error, type)]
    assert wrong or name in ("exp", "histc")
    for call, error in wrong:
        ours = served(outcome, function, call)
        assert isinstance(ours, type) and issubclass(ours, error), shown(call)
        assert not issubclass(ours, rr.BackendError), shown(call)


@pytest.mark.parametrize(
    ("name", "at", "wrong"),
    [
        ("pad", 0, f(2, 3, 8, 7)),
        ("pad", 0, f(0, 3, 7, 8)),
        ("grouped", 1, f(2, 4, 7, 5)),
        ("grouped", 1, f(2, 0, 7, 5)),
        ("max_pool", 0, f(2, 3, 3, 2)),
        ("max_pool", 7, i(0, 3, 2, 3)),
        ("index_add_", 2, torch.tensor([0, 1, 2, 5])),
        ("index_put_", 1, torch.tensor([0, 1, 4])),
        ("cross_entropy", 1, i(3, 2) + 5),
        ("bce", 0, f(3, 5) + 1),
        ("conv1d", 0, f(2, 3, 4)),
        ("group_norm", 1, 4),
        ("glu", 0, f(3, 7)),
    ],
)
def test_what_a_miniature_cannot_show_is_checked(name, at, wrong):
    """Stock torch dies of the second, the fourth and the sixth."""
    function, *args = CALLS[name]
    served(function, *tree_map_only(Tensor, torch.clone, args))
    error = served(outcome, function, [*args[:at], wrong, *args[at + 1 :]])
    assert issubclass(
        error, IndexError if at and name.startswith(("index", "cross")) else RuntimeError
    )
    assert not issubclass(error, rr.BackendError)


def test_an_error_names_the_real_sizes():
    served(F.linear, f(30, 50), f(40, 50))
    with pytest.raises(RuntimeError, match="30x50 and 51x40"):
        served(F.linear, f(30, 50), f(40, 51))


def test_a_wrong_call_of_an_operator_with_no_route_gets_torchs_error(rehearsals):
    with pytest.raises(RuntimeError, match="square matrices, but they are 30 by 40"):
        served(torch.linalg.eigh, f(30, 40))
    with pytest.raises(rr.BackendError, match="cannot serve _linalg_eigh"):
        served(torch.linalg.eigh, f(30, 30))
    assert not rehearsals


def test_new_sizes_and_numbers_are_not_rehearsed(rehearsals):
    def step(n):
        x, cache = f(n, 3), f(1, 2, 100, 4)[:, :, :n]
        attend(f(1, 2, 1, 4), cache, cache)
        x.addcdiv_(x, x, value=1 / n).div_(n).index_add_(0, i(2), f(2, 3), alpha=n)
        F.layer_norm(x.T, [n]).topk(n - 1), x.sum(0), x.var(0), F.conv1d(x.T, f(2, 3, 2))

    served(step, 7)
    count = len(rehearsals)
    served(step, 8), served(step, 11)
    assert len(rehearsals) == count > 7


def test_a_refusal_runs_torchs_kernel_only_in_miniature(rehearsals):
    x = f(40, 50).cfloat()
    with pytest.raises(rr.BackendError, match="complex"):
        served(x.sin_)
    assert set(rehearsals) == {6} and (x == 0.5).all()


def outcome_of(function, *args):
    try:
        return function(*args).shape
    except rr.BackendError:
        raise
    except RuntimeError:
        return RuntimeError


WRITES = {
    "lerp_": lambda x, y: x.lerp_(y, 0.5),
    "addcmul_": lambda x, y: x.addcmul_(y, x),
    "div_": lambda x, y: x.div_(y.flatten()[0]),
    "exp": lambda x, y: torch.exp(y, out=x),
    "index_put_": lambda x, y: x.index_put_([i(len(y))], y),
    "accumulate": lambda x, y: x.index_put_([i(len(y))], y, True),
    "index_copy_": lambda x, y: x.index_copy_(0, i(len(y)), y),
    "index_add_": lambda x, y: x.index_add_(0, i(len(y)), y),
    "scatter_add_": lambda x, y: x.scatter_add_(0, i(*y.shape), y),
    "put_": lambda x, y: x.put_(i(*y.shape), y),
}
SHARING = [
    lambda x: (x[:3], x[3:]),
    lambda x: (x[:3], x[1:4]),
    lambda x: (x[:3], x[:3]),
    lambda x: (x[:3], x[:3].T),
    lambda x: (x[:3], x[::2]),
    lambda x: (x[:3], x[0].expand(3, 3)),
    lambda x: (x[::2], x[1:4]),
]


@pytest.mark.parametrize("name", WRITES)
def test_a_write_over_an_input_is_refused_where_torch_refuses_it(name):
    def outcomes():
        return [outcome_of(WRITES[name], *views(f(6, 3))) for views in SHARING]

    expected = outcomes()
    assert RuntimeError in expected
    assert served(outcomes) == expected


def test_a_call_in_place_does_not_resize_its_tensor():
    x = f(1, 3)
    with pytest.raises(RuntimeError, match="cannot hold"):
        served(x.addr_, f(2), f(3))
    assert x.tolist() == [[0.5] * 3]


@pytest.mark.parametrize("mode", ["floor", "trunc"])
def test_a_miniature_does_not_divide_integers_by_zero(mode):
    x, y = torch.arange(-6, 6).view(3, 4), torch.tensor([1, -2, 3, 5])
    for divide in (
        lambda: torch.div(x, y, rounding_mode=mode),
        lambda: torch.div(x, 4, rounding_mode=mode),
        lambda: torch.div(x, y, rounding_mode=mode, out=i(3, 4)),
        lambda: x.clone().div_(y, rounding_mode=mode),
        lambda: x.scatter_reduce(1, i(3, 4), x, "mean"),
    ):
        assert torch.equal(served(divide), divide())
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        served(partial(torch.div, rounding_mode=mode), x, i(4))


def test_addbmm_in_place_resizes_its_tensor_as_torchs_does():
    assert served(f(1).addbmm_, f(2, 3, 4), f(2, 4, 5)).shape == (3, 5)


def test_attentions_strides_follow_the_kernels_that_are_allowed():
    def strides():
        found = []
        for length, kernel in [(10, "MATH"), (11, "FLASH_ATTENTION"), (11, "MATH")]:
            x = f(2, length, 3, 64).transpose(1, 2)
            with sdpa_kernel(getattr(SDPBackend, kernel)):
                found.append(attend(x, x, x).stride())
        return found

    expected = strides()
    assert expected[1] != expected[2]
    assert served(strides) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda: torch.tensordot(f(3, 0), f(0, 4), 1),
        lambda: torch.inner(f(3, 0), f(4, 0)),
        lambda: torch.tensordot(f(1, 0), f(0), 1),
        lambda: attend(*[f(2, 0, 3, 4).requires_grad_()] * 3, enable_gqa=True),
    ],
)
def test_a_dim_of_size_0_gives_torchs_result(function):
    assert torch.equal(served(function), function())


def test_logsumexp_of_integers_has_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close(served(torch.logsumexp, i(2, 3), 1), i(2, 3).logsumexp(1))
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_call_in_place_takes_no_second_copy():
    program = """
        import contextlib, pathlib, torch, reduce_runtime as rr

        def peak():
            status = pathlib.Path("/proc/self/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0])

        def edit(x):
            x.mul_(0.5).add_(x, alpha=2).exp_()
            for wrong in (lambda: x.igamma_(x), lambda: x.add_(x[1:], alpha=2)):
                with contextlib.suppress(RuntimeError):
                    wrong()

        with rr.override():
            edit(torch.ones(1000))
            x = torch.ones(8192, 8192)
            before = peak()
            edit(x)
            assert peak() - before < x.nbytes / 1024 / 2, peak() - before
            assert 4 < x[-1, -1] < 5
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True)

import itertools

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime._ops.sequences import scatter
from reduce_runtime._runtime import registry
from sequences import CALLS, DIFFERENTIABLE, alone, as_tuple

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:.*in beta")

INDEX = torch.tensor([3, 0, 3, 3, 1, 0, 3, 3, 0])
KINDS = ["sum", "prod", "mean", "amax", "amin"]


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with rr.use_backend(request.param):
        yield


def under_masks(name, x, **params):
    each = [as_tuple(alone(name, x, where=k == INDEX, **params)) for k in range(5)]
    return tuple(torch.stack(results, -1) for results in zip(*each, strict=True))


def grouped(name, x, **params):
    return as_tuple(rr.reduce_by(name, (x, x) if name == "vecdot" else x, INDEX, 5, -1, **params))


@pytest.mark.parametrize(("name", "params"), CALLS, ids=str)
def test_a_group_is_its_elements_under_a_mask(name, params):
    x = values((2, 9), torch.bfloat16)
    with rr.use_backend("reference"):
        assert_same_bits(grouped(name, x, **params), under_masks(name, x, **params))


@pytest.mark.parametrize(("name", "params", "dtype"), DIFFERENTIABLE, ids=str)
def test_the_gradient_is_that_of_each_group_alone(name, params, dtype):
    x = torch.tensor([[0.5, 2, -1, 0, 3, 2, 0.5, -1, 1]], dtype=dtype)
    x = (x * (0.6 + 0.8j) if dtype.is_complex else x).requires_grad_()

    def gradient(results):
        floats = [y for y in results if y.requires_grad]
        return torch.autograd.grad(floats, x, [values(y.shape, y.dtype) for y in floats])[0]

    with rr.use_backend("reference"):
        got, want = (gradient(f(name, x, **params)) for f in (grouped, under_masks))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("name", ["sum", "logsumexp", "max"])
def test_second_and_forward_derivatives(name):
    def function(x):
        return as_tuple(rr.reduce_by(name, x, torch.tensor([1, 0, 1]), 2))[0]

    x = values((3, 2), torch.float64).tanh().requires_grad_()
    with rr.use_backend("reference"):
        assert gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
        assert gradgradcheck(function, x)


def test_a_gradient_may_be_the_first_to_trace_its_reduction():
    """It computes the results again in float32, while its own rule is being traced."""
    x = values((9,), torch.bfloat16).tanh().requires_grad_()
    wide = x.detach().float().requires_grad_()
    rr._cache.clear()
    with rr.use_backend("reference"):
        rr.reduce_by("vector_norm", x, INDEX * 0, 1, ord=3).backward()
        torch.testing.assert_close(rr.vector_norm(wide, 3), torch.linalg.vector_norm(wide, 3))
    torch.linalg.vector_norm(wide, 3).backward()
    torch.testing.assert_close(x.grad, wide.grad.bfloat16())


def test_empty_groups_empty_inputs_and_arrays(backend):
    x = values((9,), torch.int8)
    found = rr.reduce_by("max", x, INDEX.int(), 5)
    assert (found.values[2], found.indices[2], found.indices[1]) == (-128, -1, 4)
    assert rr.reduce_by("sum", torch.ones(0, 2), INDEX[:0], 3).tolist() == [[0, 0]] * 3
    assert rr.reduce_by("sum", torch.ones(0), INDEX[:0], 0).shape == (0,)
    got = rr.reduce_by("sum", np.ones(9, np.float32), INDEX.numpy(), np.int64(5))
    assert isinstance(got, np.ndarray)
    assert got.tolist() == [3, 1, 0, 5, 0]


@pytest.mark.parametrize(
    ("index", "size", "error", "message"),
    [
        (INDEX, 3, IndexError, "index 3 is out of range for size 3"),
        (INDEX - 1, 3, IndexError, "index -1 is out of range"),
        (INDEX[1:], 3, RuntimeError, "one entry for each of the 9"),
        (INDEX.float(), 3, TypeError, "int32 or int64"),
        (INDEX.tolist(), 3, TypeError, "index must be a Tensor"),
        (INDEX.to("meta"), 3, RuntimeError, "is on meta"),
        (INDEX, -1, ValueError, "must not be negative"),
        (INDEX, 3.0, TypeError, "size must be an int"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(index, size, error, message):
    out = torch.full((3,), 7.0)
    with pytest.raises(error, match=message):
        rr.reduce_by("sum", torch.ones(9), index, size, out=out)
    assert out.tolist() == [7] * 3


class Pool(torch.nn.Module):
    def forward(self, x, index):
        return rr.reduce_by("std", x, index, x.shape[0] - 5, correction=0)


@pytest.mark.slow
def test_compile_vmap_and_export_keep_the_bits():
    x, model = values((9, 2)).requires_grad_(), Pool()
    with rr.use_backend("reference"):
        want = model(x, INDEX)
        got = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x, INDEX)
        assert_same_bits(got, want)
        assert_same_bits(*(torch.autograd.grad(y[0].sum(), x) for y in (got, want)))
        assert_same_bits(torch.vmap(model, (0, None))(torch.stack([-x, x]), INDEX)[1], want)
        assert_same_bits(torch.vmap(model, (None, 0))(x, torch.stack([INDEX // 2, INDEX]))[1], want)
        exported = torch.export.export(model, (x.detach(), INDEX)).module()
        assert_same_bits(exported(x.detach(), INDEX), want)


def test_the_old_value_joins_the_tree_and_the_rest_keep_their_bits(backend):
    x, source = values((5, 3), torch.bfloat16), values((9, 3), torch.bfloat16, 1)
    x[2], x[4] = -0.0, torch.tensor(-77, dtype=torch.int16).view(torch.bfloat16)
    want = x.clone()
    for k in (0, 1, 3):
        want[k] = x[k].float() + rr.sum(source[k == INDEX].float() * 0.3, 0)
    assert_same_bits(scatter.index_add(x, 0, INDEX, source, alpha=0.3), want)
    with pytest.raises(IndexError, match="index 6 is out of range"):
        scatter.index_add(want, 0, INDEX * 2, source, out=want)
    assert scatter.index_add(x, 0, INDEX, source, alpha=0.3, out=x) is x
    assert_same_bits(x, want)


def small(shape, dtype, seed=0):
    """Whole numbers, for which every order gives torch's result."""
    return (values(shape, torch.uint8, seed).long() % 4 - 1).to(dtype)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_scatter_reduce_means_what_torch_s_does(kind, include_self):
    dtypes = [torch.float64, torch.int8, *[torch.bool] * (kind != "mean")]
    dtypes += [torch.cdouble] * (kind in KINDS[:3])
    for dtype, dim in itertools.product(dtypes, (0, -1)):
        x, src = small((5, 4), dtype).T, small((4, 6), dtype, 1)
        index = values((3, 4), torch.uint8).long() % 3
        with rr.use_backend("cpu" if dtype == torch.float64 else "reference"):
            got = scatter.scatter_reduce(x, dim, index, src, kind, include_self=include_self)
        want = x.scatter_reduce(dim, index, src, kind, include_self=include_self)
        torch.testing.assert_close(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_few_elements_into_a_large_tensor_have_the_same_bits(kind, monkeypatch):
    x, source = values((3, 50)), values((2, 9), seed=1)
    index = torch.stack([INDEX * 7, INDEX.flip(0)])
    calls = [
        lambda x, **out: scatter.scatter_reduce(x, 1, index, source, kind, **out),
        lambda x, **out: scatter.index_reduce(x.T, 0, INDEX.int(), x.T[:9] * 3, kind).T,
    ]
    dense = [call(x) for call in calls]
    monkeypatch.setattr(scatter, "_FEW_GROUPS", -100)
    assert_same_bits([call(x) for call in calls], dense)
    with pytest.raises(IndexError, match="index 63 is out of range for size 50"):
        scatter.scatter_reduce(x, 1, index * 3, source, kind, out=x)
    assert calls[0](x, out=x) is x
    assert_same_bits(x, dense[0])


def test_out_may_be_the_memory_of_a_conjugated_input():
    z, source = values((9,), torch.complex64), values((9,), torch.complex64, seed=1)
    expected = scatter.index_add(z.conj(), 0, INDEX, source)
    assert_same_bits(scatter.index_add(z.conj(), 0, INDEX, source, out=z), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, **out: scatter.index_add(x[0, 0], 0, x[0, :1] * 0, x[0, 1], **out),
        lambda x, **out: scatter.scatter_add(x, 0, x[:0], x, **out),
        lambda x, **out: scatter.scatter_reduce(x, 0, x % 2, x, "mean", **out),
        lambda x, **out: scatter.index_put(x, [x % 2, x % 3], x, **out),
    ],
)
def test_every_way_to_scatter_resizes_and_checks_out(call):
    x, wrong = torch.arange(1, 7).view(2, 3), torch.zeros(2, 3)
    assert_same_bits(call(x, out=x.new_empty(0)), call(x))
    with pytest.raises(RuntimeError, match="out has dtype"):
        call(x, out=wrong)
    assert not wrong.any()


def test_the_chosen_backend_checks_the_index_too(monkeypatch):
    monkeypatch.setattr(type(registry.find("cpu")), "unsupported", lambda *_: "switched off")
    with rr.use_backend("reference"):
        assert rr.reduce_by("sum", torch.ones(13), torch.arange(13) % 2, 2).tolist() == [7, 6]


def test_scalars_and_empty_indices():
    one, zero, x = torch.tensor(1.0), torch.tensor(0), torch.ones(2, 3)
    assert scatter.scatter_add(one, 0, zero, one) == scatter.index_add(one, 0, zero, one) == 2
    assert torch.equal(scatter.index_add(x, 1, INDEX[:0], x[:, :0]), x)
    assert torch.equal(scatter.scatter_add(x, 1, INDEX[:0], x), x)
    with pytest.raises(RuntimeError, match="out is also the source"):
        scatter.index_add(x, 0, torch.tensor([1, 0]), x, out=x)


ROWS, COLUMNS = torch.tensor([[0], [-1], [0]]), torch.tensor([1, 1, -3], dtype=torch.int32)


@pytest.mark.parametrize(
    ("indices", "shape"),
    [
        ([ROWS], (3, 1, 3, 4)),
        ([None, COLUMNS], (3, 1)),
        ([ROWS, COLUMNS], (3, 3, 4)),
        ([ROWS, None, COLUMNS], (3, 3, 3)),
        ([None, values((3, 4), torch.bool)], ()),
        ([torch.tensor(1), COLUMNS[:0]], (4,)),
    ],
)
def test_index_put_means_what_torch_s_does(indices, shape, backend):
    x, source = small((2, 3, 4), torch.float32), small(shape, torch.float32, 1)
    want = torch.ops.aten.index_put(x, indices, source, True)
    assert torch.equal(scatter.index_put(x, indices, source), want)
    assert torch.equal(scatter.index_put(x, indices, source, out=x), want)
    with pytest.raises(IndexError, match="index -4 is out of range for size 3"):
        scatter.index_put(x, [ROWS, COLUMNS - 1], torch.tensor(1.0))


@pytest.mark.parametrize("indices", [[ROWS, COLUMNS], [ROWS, None, COLUMNS], [None, ROWS, COLUMNS]])
def test_a_few_values_are_added_to_a_large_table_in_place(indices):
    x = values((60, 50, 40)).permute(2, 0, 1)
    source = values(torch.ops.aten.index(x, indices).shape, seed=1)
    expected = scatter.index_put(x, indices, source)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert scatter.index_put(x, indices, source, out=x) is x
    assert max(event.cpu_memory_usage for event in profile.events()) < x.nbytes // 10
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("width", [(), (1,), (32,)])
def test_a_nan_has_the_same_bits_in_a_table_of_any_size(dtype, width):
    source = values((len(INDEX), *width), dtype).index_fill_(0, torch.tensor(2), torch.nan)
    small, large = (
        scatter.index_add(torch.zeros(size, *width, dtype=dtype), 0, INDEX, source)[:4]
        for size in (4, 50_000)
    )
    assert torch.equal(small.view(torch.uint8), large.view(torch.uint8))


def test_the_embedding_gradient_keeps_its_sum_wide(backend):
    ones, token = torch.ones(4096, 2, dtype=torch.bfloat16), torch.ones(4096, dtype=torch.int64)
    assert scatter.embedding_dense_backward(ones, token, 2, -1, False).tolist() == [
        [0, 0],
        [4096] * 2,
    ]
    for padding, scaled in ((-1, True), (3, False)):
        arguments = (values((3, 3, 4)), INDEX.view(3, 3), 6, padding, scaled)
        want = torch.ops.aten.embedding_dense_backward(*arguments)
        torch.testing.assert_close(scatter.embedding_dense_backward(*arguments), want)


def test_a_lazily_negated_index_counts_by_its_values():
    index = torch._neg_view(torch.tensor([0, -1, -1, -2]))
    assert rr.reduce_by("sum", torch.arange(4.0), index, 3).tolist() == [0, 3, 3]

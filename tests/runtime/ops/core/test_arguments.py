import math
import warnings

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values

pytestmark = pytest.mark.usefixtures("on_the_reference")


X = torch.ones(2, 3)
EMPTY = torch.ones(0, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("rr.sum([1.0])", TypeError, "input must be a Tensor, not list"),
        ("rr.sum(X.tolist())", TypeError, "not list"),
        ("rr.sum(X.to_sparse())", NotImplementedError, "sparse_coo.*to_dense"),
        ("rr.sum(jagged())", NotImplementedError, "nested.*to_padded_tensor"),
        ("rr.sum(X.to(torch.float8_e5m2))", NotImplementedError, "float8_e5m2 is unsupported"),
        ("rr.sum(X, dtype=torch.float8_e5m2)", NotImplementedError, "float8_e5m2 is unsupported"),
        ("rr.sum(X, 2)", IndexError, "dim 2 is out of range.*-2 to 1"),
        ("rr.sum(X[0, 0], 1)", IndexError, "-1 to 0"),
        ("rr.sum(X, (1, -1))", RuntimeError, "dim 1 appears twice"),
        ("rr.sum(X, (0, True))", TypeError, "dims must be an int"),
        ("rr.sum(X, 0, dim=0)", TypeError, "only one of dims, dim and axis"),
        ("rr.sum(X, 0, True, keepdims=True)", TypeError, "only one of keepdim and keepdims"),
        ("rr.sum(X, 0, None)", TypeError, "keepdim must be True or False, got None"),
        ("rr.sum(X, dimm=0)", TypeError, "unexpected keyword argument 'dimm'"),
        ("rr.prod(X, mask=X > 0)", TypeError, "unexpected keyword argument 'mask'"),
        ("rr.sum(X, dtype='float32')", TypeError, "dtype must be a torch.dtype"),
        ("rr.mean(X.int())", RuntimeError, "got torch.int32; pass one as dtype="),
        ("rr.var(X.int())", RuntimeError, "got torch.int32"),
        ("rr.amax(X.cfloat())", NotImplementedError, "complex64 has no order"),
        ("rr.amax(EMPTY)", RuntimeError, "dim 0 has size 0"),
        ("rr.amax(EMPTY, 0)", IndexError, "dim 0 has size 0"),
        ("rr.argmax(EMPTY)", IndexError, "dim 0 has size 0"),
        ("rr.max(EMPTY)", RuntimeError, r"^max\(\): dim 0 has size 0"),
        ("rr.max(X, 0, other=X)", TypeError, "either another tensor or dims"),
        ("rr.max(X, other=1.0)", TypeError, "other must be a Tensor"),
        ("rr.var(X, 0, True, correction=1)", TypeError, "only one of unbiased and correction"),
        ("rr.var(X, 0, 0)", TypeError, "unbiased must be True or False"),
        ("rr.var(X, correction='1')", TypeError, "correction must be a number"),
        ("rr.var(X, correction=X)", TypeError, "0-d tensor without grad"),
        ("rr.vector_norm()", TypeError, "input must be a Tensor"),
        ("rr.vector_norm(X, 1j)", RuntimeError, "ord must be a real number"),
        ("rr.vector_norm(X, [2])", TypeError, "ord must be a number"),
        ("rr.vector_norm(EMPTY, -1, 0)", RuntimeError, "dim 0 has size 0"),
        ("rr.vector_norm(X, dtype=torch.half)", RuntimeError, "or a wider floating one"),
        ("rr.vecdot(X, 2)", TypeError, "y must be a Tensor"),
        ("rr.vecdot(X, X.double())", RuntimeError, "float32 and y is torch.float64"),
        ("rr.vecdot(X, X.to('meta'))", RuntimeError, "on meta, but must be on cpu"),
        ("rr.vecdot(X, X, dim=None)", TypeError, "dim must be an int"),
        ("rr.vecdot(X, X, dim=0, axis=0)", TypeError, "only one of"),
        ("rr.vecdot(X[0], X[0], dim=3)", IndexError, "out of range"),
        ("rr.sum(freed())", RuntimeError, "input's storage is smaller"),
        ("rr.sum(X, 0, out=freed())", RuntimeError, "out's storage is smaller"),
    ],
)
def test_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        eval(call)


def jagged():
    return torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged)


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(("good", "bad"), [(1, True), (1, 1.0), ((1,), (1.0,)), ([1], [True])])
def test_a_remembered_call_does_not_excuse_an_equal_argument(good, bad):
    rr.sum(X, good)
    with pytest.raises(TypeError):
        rr.sum(X, bad)


def test_a_tensor_argument_is_read_at_each_call():
    number = torch.tensor(0)
    before = rr.sum(X, number).shape, rr.vector_norm(X * 2, number).item()
    number += 1
    assert (before, (rr.sum(X, number).shape, rr.vector_norm(X * 2, number).item())) == (
        ((3,), 6),
        ((2,), 12),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.var(X, 0, correction=2), "degrees of freedom"),
        (lambda: rr.sum(X.cfloat(), dtype=torch.float32), "discards the imaginary part"),
        (lambda: rr.sum(X, 0, out=torch.empty(5)), r"resized from \(5,\) to \(3,\)"),
    ],
)
def test_warning_comes_every_time_and_points_at_the_caller(call, message):
    for _ in range(2):
        with pytest.warns(UserWarning, match=message) as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]


def test_a_result_is_never_silently_detached():
    x = torch.ones(3, requires_grad=True)
    for call in (rr.sum, rr.var, rr.max, lambda x: rr.mean(x, where=x > 0)):
        assert call(x).grad_fn is not None
    with pytest.raises(RuntimeError, match="out"):
        rr.sum(x, out=torch.empty(()))


def test_the_checks_compile_with_dynamic_sizes_and_orders():
    def forms(x, ord):
        return rr.vector_norm(x, ord), rr.max(x, x[0].double()), rr.mean(x, 1, where=x[0] > 0)

    compiled = torch.compile(forms, fullgraph=True, dynamic=True, backend="eager")
    for shape, ord in [((5, 7), 2.5), ((9, 4), -math.inf)]:
        assert_same_bits(compiled(values(shape), ord), forms(values(shape), ord))


class TestOut:
    @pytest.mark.parametrize(
        ("out", "error", "message"),
        [
            (torch.full((3,), 7.0, dtype=torch.float64), RuntimeError, "must have torch.float32"),
            (torch.full((1,), 7.0).expand(3), RuntimeError, "share one memory location"),
            (torch.full((9,), 7.0).as_strided((3, 2), (1, 2)), RuntimeError, "share one memory"),
            ((torch.full((3,), 7.0),) * 2, TypeError, r"must be 1 tensor\(s\), got 2"),
        ],
    )
    def test_a_refused_out_is_untouched(self, out, error, message):
        before = [(tensor.shape, tensor.tolist()) for tensor in out]
        with pytest.raises(error, match=message):
            rr.amax(X, 0, out=out)
        assert [(tensor.shape, tensor.tolist()) for tensor in out] == before

    def test_a_wrong_second_out_leaves_the_first(self):
        first = torch.full((5,), 7.0)
        with pytest.raises(RuntimeError, match=r"must have torch\.int64"):
            rr.max(X, 0, out=(first, torch.empty(3)))
        assert first.tolist() == [7] * 5

    def test_wrong_kinds(self):
        with pytest.raises(RuntimeError, match="out is on meta"):
            rr.sum(X, 0, out=torch.empty(3, device="meta"))
        with pytest.raises(TypeError, match="out must be a Tensor"):
            rr.sum(X, 0, out=X.tolist())
        with torch.inference_mode():
            frozen = torch.empty(3)
        with pytest.raises(RuntimeError, match="inference"):
            rr.sum(X, 0, out=frozen)

    def test_interleaved_strides_that_do_not_collide(self):
        x, out = values((3, 2, 5)), torch.zeros(8).as_strided((3, 2), (2, 3))
        assert_same_bits(rr.sum(x, 2, out=out), rr.sum(x, 2))

    def test_an_empty_out_is_resized_quietly_and_returned(self):
        out = torch.empty(0), torch.empty(0, dtype=torch.int64)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            result = rr.min(values((4, 5)), 1, True, out=out)
        assert result.values is out[0] and result.indices is out[1]
        assert_same_bits(out, torch.min(values((4, 5)), 1, True))

    def test_the_input_may_be_its_own_out(self):
        x = values((4, 5))
        want = rr.sum(x, 0)
        with pytest.warns(UserWarning, match="resized"):
            assert rr.sum(x, 0, out=x) is x
        assert_same_bits(x, want)

    def test_lazy_flags_of_out_are_honoured(self):
        z = values((4, 5), torch.cfloat)
        assert_same_bits(rr.sum(z, 0, out=torch.empty_like(z[0]).conj()), rr.sum(z, 0))
        assert_same_bits(
            rr.sum(z.real, 0, out=torch.empty_like(z[0]).conj().imag), rr.sum(z.real, 0)
        )

    def test_its_dtype_converts_the_input_first(self):
        x = torch.tensor([2.0**24, 1, 0.5])
        assert rr.sum(x, out=torch.empty((), dtype=torch.float64)).item() == 2**24 + 1.5
        assert rr.sum(x, out=torch.empty((), dtype=torch.int32)).item() == 2**24 + 1
        assert rr.any(x[2], out=torch.empty((), dtype=torch.uint8)).item() == 1

    def test_autograd_sees_the_write(self):
        saved = torch.ones(3)
        loss = (torch.ones(3, requires_grad=True) * saved).sum()
        rr.sum(X, 0, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


ONE_INPUT = ["sum", "mean", "prod", "nansum", "var_mean", "std", "logsumexp", "vector_norm", "any"]


@pytest.mark.parametrize("name", ONE_INPUT)
@pytest.mark.parametrize("dtype", [torch.cfloat, torch.cdouble], ids=str)
def test_lazy_views_give_the_bits_of_their_values(name, dtype):
    z, function = values((3, 7), dtype), getattr(rr, name)
    for view in (z.conj(), torch._neg_view(z), torch._neg_view(z.conj()), z.conj().imag):
        function(torch.empty_strided(view.shape, view.stride(), dtype=view.dtype), dim=1)
        assert_same_bits(function(view, dim=1), function(view.resolve_conj().resolve_neg(), dim=1))


def test_lazy_views_of_vecdot_and_extremes():
    x, y = values((3, 7), torch.cfloat), values((7,), torch.cfloat, seed=1)
    assert_same_bits(rr.vecdot(x.conj(), y.conj()), rr.vecdot(*map(torch.conj_physical, (x, y))))
    assert_same_bits(rr.max(x.conj().imag, 1), torch.max(-x.imag, 1))
    assert rr.vector_norm(torch.tensor([complex(math.nan, math.inf)]), 1).item() == math.inf

"""rr.map, and the derivatives that come from a trace."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import reduce_runtime as rr
from helpers import assert_same_bits, slow_except, values
from reduce_runtime import scalar
from reduce_runtime._runtime import registry
from reduce_runtime.scalar import TraceError, exp, index, maximum, sigmoid, sqrt, tanh, where


@pytest.fixture(autouse=True)
def on_the_reference():
    torch.compiler.reset()
    with rr.use_backend("reference"):
        yield


@pytest.fixture
def launches(monkeypatch):
    """Every launch that runs on the reference, and is prepared from now on."""
    backend, seen = registry.find("reference"), []
    prepare = backend.prepare
    monkeypatch.setattr(backend, "prepare", lambda launch: seen.append(launch) or prepare(launch))
    return seen


def normal(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.manual_seed(seed)).requires_grad_()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_inputs_broadcast_and_keep_their_dtypes(backend):
    big, x = torch.tensor([[16777217], [-3]]), values((5,), torch.bfloat16)
    run = partial(rr.map, backend=backend)
    same, scaled, positive = run(lambda n, x: (n + 1, x * 3, x > 0), big, x)
    assert_same_bits((same, scaled, positive), [y.expand(2, 5) for y in (big + 1, x * 3, x > 0)])
    assert_same_bits(run(lambda x, y: x * y + 1, x, values((3, 1))), x * values((3, 1)) + 1)
    assert_same_bits(run(lambda x: x.to(torch.float64) / 3, x), x.double() / 3)
    assert_same_bits(run(lambda x: x / 3, x, result_dtype=torch.float32), x.float() / 3)
    assert_same_bits(run(lambda n, by: n * by, big, by=3), big * 3)
    z = values((4,), torch.complex64)
    assert_same_bits(run(lambda z: (z.conj(), z.imag), z.conj()), (z, -z.imag))
    assert run(lambda x: 1.0, x[:0]).shape == (0,) and run(lambda x: 2.5, x[0]) == 2.5


def test_a_result_follows_its_inputs_layout():
    x = values((2, 3, 4, 5)).contiguous(memory_format=torch.channels_last)
    assert rr.map(lambda b, x: x + b, values((5,)), x).stride() == x.stride()


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_out_may_overlap_an_input(backend):
    x = values((300,))
    expected = x + x.flip(0)
    assert rr.map(lambda a, b: a + b, x, x.flip(0), out=x, backend=backend) is x
    assert_same_bits(x, expected)
    rr.map(lambda a: a * 2, x[:-1], out=x[1:], backend=backend)
    assert_same_bits(x[1:], expected[:-1] * 2)


def test_a_repeated_call_in_place_still_notices_shared_memory():
    def step(a, b):
        return a + b, a - b

    x = values((300,))
    for start in (200, 200, 200, 100, 0, 50):
        a, b, version = x[:100], x[start : start + 100], x._version
        expected = step(a, b)
        if start < 100:
            with pytest.raises(RuntimeError, match="share memory"):
                rr.map(step, a, b, out=(a, b), backend="cpu")
        else:
            rr.map(step, a, b, out=(a, b), backend="cpu")
            assert_same_bits((a, b), expected)
            assert x._version > version


def test_a_lambda_in_a_loop_is_prepared_once_and_sees_changed_variables(launches):
    x = values((7, 13))
    for scale in (2.0, 2.0, 2.0, 3.0, 2.0, -0.0, 0.0):
        assert_same_bits(rr.map(lambda x: x * scale, x), x * scale)  # noqa: B023
    assert len(launches) == 4
    for scale in (0.5, 0.25, -0.0, 0.0):
        assert_same_bits(rr.map(lambda x, by: x * by, x, by=scale), x * scale)
    assert len({launch.program for launch in launches[4:]}) == 1


ELEMENTARY = "exp exp2 expm1 log log1p log2 sqrt rsqrt sin cos tanh sigmoid erf".split()  # noqa: SIM905
FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(scalar, name)(x * x + 0.1) * y for name in ELEMENTARY},
    "arithmetic": lambda x, y: (abs(x) - y) / (2 + y * y) + -x,
    "choices": lambda x, y: where(x > 0, maximum(x, y), scalar.minimum(x * y, 0.2)),
    "powers": lambda x, y: scalar.pow(abs(x) + 1, y) + scalar.hypot(x, y),
    "several": lambda x, y: (exp(x * y), x > y, x, y * y, 1.0),
}


def floating(results):
    results = results if isinstance(results, tuple) else (results,)
    return tuple(y for y in results if y.is_floating_point())


@pytest.mark.parametrize("name", slow_except(FUNCTIONS, "arithmetic", "several"))
def test_derivatives_match_finite_differences(name):
    function, inputs = (
        lambda *xs: floating(rr.map(FUNCTIONS[name], *xs)),
        (normal(3, 1), normal(2, seed=1)),
    )
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_derivatives_of_complex_values():
    function = partial(rr.map, lambda z, x: (z * z.conj() * z + x, abs(z)))
    inputs = normal(3, 2, dtype=torch.complex128), normal(2)
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def test_kinks_and_ties_follow_torch():
    x = torch.tensor([0.0, 1.0, -1.0], requires_grad=True)
    ours = rr.map(lambda x: abs(x) + maximum(x, 1) * 4, x)
    theirs = x.abs() + torch.maximum(x, torch.ones(3)) * 4
    assert_same_bits(*(torch.autograd.grad(y, x, torch.ones(3)) for y in (ours, theirs)))


def test_a_broadcast_input_is_reduced_as_its_gradient_is_computed(launches):
    x, w, g = values((301, 11)), values((11,), seed=1).requires_grad_(), values((301, 11), seed=2)
    y = rr.map(lambda x, w: x * w, x, w)
    del launches[:]
    y.backward(g)
    assert [(launch.dims, launch.plan.outputs) for launch in launches] == [((0,), 11)]
    assert_same_bits(w.grad, rr.sum(g * x, 0))


def test_only_what_the_gradient_reads_is_kept():
    x, y = normal(5), normal(5, seed=1)
    for function, kept in [
        (lambda x, y: x + y, ""),
        (lambda x, y: exp(x), "z"),
        (lambda x, y: x * x, "x"),
    ]:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=saved: s.append(t) or t, lambda t: t
        ):
            z = rr.map(function, x, y)
        assert [t.data_ptr() for t in saved] == [{"x": x, "z": z}[name].data_ptr() for name in kept]


def test_a_backward_pass_runs_no_arithmetic_of_torchs():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.name().partition(".")[0].partition("::")[2])
            return function(*args, **kwargs or {})

    seen, x = set(), normal(3, 4, dtype=torch.float32).bfloat16()
    names = ("mean", "prod", "nanmean", "amax", "std", "logsumexp", "softmax")
    results = [getattr(rr, name)(x, 1) for name in names] + [rr.vector_norm(x, 3), rr.map(tanh, x)]
    grads = [torch.ones_like(y) for y in results]
    with Spy():
        for y, g in zip(results, grads, strict=True):
            torch.autograd.grad(y, x, g)
    assert seen <= {"reduce", "unsqueeze", "empty_strided", "detach", "alias"} and "reduce" in seen


WEIGHTED_MEAN = rr.Reduction(
    identity=(0, 0),
    lift=lambda x, w, index, power: (scalar.pow(abs(x), power) * w * (index + 1), w * w),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state, count: (state[0] / sqrt(state[1]), state[1] / count),
    params=("power",),
)


@pytest.mark.parametrize("mask", [None, torch.tensor([True, False, True, True])])
@pytest.mark.slow
def test_a_custom_sum_has_derivatives(mask):
    def function(x, w):
        return rr.reduce(WEIGHTED_MEAN, (x, w), 1, where=mask, power=1.5)

    inputs = normal(3, 4), normal(4, seed=1)
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


#: It cannot hand on a function that was made inside the compiled one.
OLD_DYNAMO = torch.__version__ < "2.11"


def gate(x, w, shift):
    return x * sigmoid(x * w + shift)


def gated(x, w):
    if OLD_DYNAMO:
        return rr.map(gate, x, w, shift=0.3)
    return rr.map(lambda x, w, shift: x * sigmoid(x * w + shift), x, w, shift=0.3)


def with_gradients(function, x, w):
    y = function(x, w)
    return y, *torch.autograd.grad(y, (x, w), values(y.shape))


def test_a_compiled_map_keeps_its_bits():
    compiled = torch.compile(gated, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (4, 7):
        inputs = normal(rows, 9, dtype=torch.float32), normal(9, dtype=torch.float32)
        assert_same_bits(with_gradients(compiled, *inputs), with_gradients(gated, *inputs))


def test_a_compiled_map_notices_a_changed_variable_and_another_closure():
    graphs, settings = [], {"scale": 2.0}

    def scaling(by):
        return lambda x: x * by["scale"]

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda f: rr.map(f, torch.ones(())), backend=count, fullgraph=True)
    function = scaling(settings)
    assert compiled(function) == 2
    settings["scale"] = 3.0
    assert compiled(function) == 3
    assert [compiled(scaling({"scale": scale})) for scale in (4.0, 3.0, 2.0)] == [4, 3, 2]
    assert len(graphs) == 3


@pytest.mark.skipif(OLD_DYNAMO, reason="dynamo cannot hand over an inner function")
@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda x: f(x),
        lambda f: lambda x, f=f: f(x),
        lambda f: partial(lambda x, f: f(x), f=f),
        lambda f: (lambda g: lambda x: g(x))(lambda x: f(x)),
    ],
)
def test_a_compiled_map_notices_another_closure_inside_its_function(around):
    def scaling(by):
        return lambda x: x * by

    def model(f):
        return rr.map(around(f), torch.ones(()))

    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert [compiled(scaling(by)) for by in (2.0, 3.0, 2.0)] == [2, 3, 2]
    assert all(compiled(scaling(float("3"))) == 3 for _ in range(10))  # past dynamo's limit


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_map_needs_no_function(strict, tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return gated(x, w)

    inputs = normal(4, 9, dtype=torch.float32), normal(9, dtype=torch.float32)
    torch.export.save(torch.export.export(Model(), inputs, strict=strict), tmp_path / "map.pt2")
    rr._cache.clear()
    loaded = torch.export.load(tmp_path / "map.pt2").module()
    assert_same_bits(with_gradients(loaded, *inputs), with_gradients(gated, *inputs))


def test_vmap_gives_each_sample_its_own_bits_and_gradient():
    x, w = values((3, 4, 9)), values((9,), seed=1)
    gradient = torch.func.grad(lambda x, w: rr.sum(gated(x, w)), 1)
    for function in (gated, gradient):
        alone = torch.stack([function(sample, w) for sample in x])
        assert_same_bits(torch.vmap(function, (0, None))(x, w), alone)
    theirs = torch.func.hessian(lambda w: (x[0] * torch.sigmoid(x[0] * w + 0.3)).sum())(w)
    assert_close(
        torch.func.hessian(lambda w: rr.sum(gated(x[0], w)))(w), theirs, rtol=1e-4, atol=1e-3
    )


def test_a_function_may_compute_a_constant_with_another_call():
    weights = normal(5).detach()
    rr._cache.clear()
    y = rr.map(
        lambda x: x - rr.logsumexp(weights).item() - rr.softmax(weights, 0)[0].item(), weights
    )
    assert_close(y, weights.log_softmax(0) - weights.softmax(0)[0])


def positions(*shape):
    return torch.arange(math.prod(shape)).view(shape)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_the_index_is_row_major_in_the_broadcast_shape(backend):
    def indices(*inputs, out=None):
        return rr.map(lambda *_: index(), *inputs, out=out, backend=backend)

    x = values((5, 3, 4))
    for view in (x, x.permute(2, 0, 1), x[::2, :1, 1:], x[0, 0].expand(2, 4), x[0, 0, 0], x[:0]):
        assert_same_bits(indices(view), positions(*view.shape))
    assert_same_bits(indices(x[:, :1, :1], x[0, 0]), positions(5, 1, 4))
    assert_same_bits(indices(x, out=torch.empty(4, 3, 5).long().permute(2, 1, 0)), indices(x))
    keyed = rr.map(lambda n, key: (n + index()) ^ key ^ index(), x.long(), key=5, backend=backend)
    assert_same_bits(keyed, (x.long() + positions(5, 3, 4)) ^ 5 ^ positions(5, 3, 4))


def ramp(x, w):
    return sigmoid(x * w * index().to(x.dtype))


def ramped(x, w):
    return rr.map(ramp, x, w)


def ramped_by_a_tensor(x, w):
    return rr.map(lambda x, w, i: sigmoid(x * w * i.to(x.dtype)), x, w, positions(*x.shape))


def test_derivatives_read_the_same_index():
    inputs = normal(3, 4), normal(4, seed=1)
    assert_same_bits(with_gradients(ramped, *inputs), with_gradients(ramped_by_a_tensor, *inputs))
    assert gradcheck(ramped, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(ramped, inputs, fast_mode=True)


def test_vmap_counts_the_index_within_each_example():
    x, w = values((2, 3, 4, 5)), values((5,), seed=1)
    for function in (ramped, torch.func.grad(lambda x, w: rr.sum(ramped(x, w)), 1)):
        alone = torch.stack([function(sample, w) for sample in x.flatten(0, 1)])
        twice = torch.vmap(torch.vmap(function, (0, None)), (1, None), 1)
        assert_same_bits(twice(x, w).flatten(0, 1), alone)
    assert not torch.vmap(lambda x: rr.map(lambda x: index(), x))(w).any()


@pytest.mark.slow
def test_graphs_keep_the_index(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return ramped(x, w)

    w, rows = normal(9), torch.export.Dim("rows")
    program = torch.export.export(Model(), (normal(4, 9), w), dynamic_shapes=({0: rows}, None))
    torch.export.save(program, tmp_path / "map.pt2")
    loaded = torch.export.load(tmp_path / "map.pt2").module()
    compiled = torch.compile(ramped, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (normal(4, 9), normal(7, 9)):
        for graph in (loaded, compiled):
            assert_same_bits(with_gradients(graph, x, w), with_gradients(ramped_by_a_tensor, x, w))


def test_there_is_no_index_outside_a_map():
    with pytest.raises(TraceError, match=r"only inside the function of rr\.map"):
        index()
    with pytest.raises(TraceError, match="naming a parameter `index`"):
        rr.reduce(rr.Reduction(identity=0, lift=lambda x: index(), combine=maximum), X)


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda out: rr.map(X, out=out), TypeError, "takes a function"),
        (lambda out: rr.map(exp, 3.0, out=out), TypeError, "must be a Tensor"),
        (lambda out: rr.map(maximum, X, X.T, out=out), RuntimeError, "must match"),
        (lambda out: rr.map(maximum, X, X.to("meta"), out=out), RuntimeError, "is on meta"),
        (lambda out: rr.map(math.exp, X, out=out), TraceError, "rr.scalar"),
        (lambda out: rr.map(lambda x: x if x > 0 else 0, X, out=out), TraceError, "where"),
        (lambda out: rr.map(exp, X.long(), out=out), TraceError, "takes a traced float"),
        (lambda out: rr.map(lambda x: None, X, out=out), TraceError, "must return"),
        (lambda out: rr.map(lambda x: (), X, out=out), TraceError, "at least one"),
        (lambda out: rr.map(lambda x, p: x, X, p="a", out=out), TypeError, "p must be a number"),
        (lambda out: rr.map(lambda x, p: x * p, X.long(), p=0.5), ValueError, "whole number"),
        (lambda out: rr.map(exp, X.double(), out=out), RuntimeError, "out has dtype"),
        (lambda out: rr.map(lambda x: (x, x), X, out=(out, out)), RuntimeError, "share memory"),
        (lambda out: rr.map(exp, X, result_dtype="half"), TypeError, "result_dtype"),
        (lambda out: rr.map(exp, X.to(torch.float8_e5m2)), NotImplementedError, "unsupported"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(mistake, error, message):
    out = torch.zeros(2, 3)
    with pytest.raises(error, match=message):
        mistake(out)
    assert not out.any()


def test_a_function_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("reduce_runtime.scalar._trace.MOST_NODES", 1000)

    def long(x):
        for k in range(400):
            x = x * x + k
        return x

    with pytest.raises(TraceError, match="may have 1,000 operations"):
        rr.map(long, X)
    with pytest.raises(TraceError, match="may have 1,000 operations"):
        rr.reduce(rr.Reduction(identity=0, lift=long, combine=maximum), X)

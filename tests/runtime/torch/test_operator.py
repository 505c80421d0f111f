"""The torch operator: tracing, transforms and subclasses all give the eager bits."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import reduce_runtime as rr
from helpers import assert_same_bits, values

REDUCE = torch.ops.reduce_runtime.reduce.default
SQUARES = rr.Reduction(name="power", identity=0, lift=lambda x: x * x, combine=lambda a, b: a + b)
CUBES = rr.Reduction(name="power", identity=0, lift=lambda x: x * x * x, combine=lambda a, b: a + b)


@pytest.fixture(autouse=True)
def on_the_reference():
    torch.compiler.reset()
    with rr.use_backend("reference"):
        yield


def family(x):
    """Every public function, on a tensor of two dims."""
    return (
        *(f(x, 1) for f in (rr.sum, rr.prod, rr.nansum, rr.nanmean, rr.amax, rr.amin, rr.std)),
        *(f(x, dim=0) for f in (rr.argmax, rr.argmin, rr.any, rr.all, rr.count_nonzero)),
        *rr.aminmax(x, dim=1),
        *rr.max(x, 1, keepdim=True),
        *rr.var_mean(x, 0),
        *rr.std_mean(x, [0, -1], correction=0),
        rr.min(x),
        rr.var(x),
        rr.mean(x, dtype=torch.float64),
        rr.mean(x, 1, where=x[0] > 0),
        rr.logsumexp(x, -1),
        rr.vector_norm(x),
        rr.vector_norm(x, 3, 1),
        rr.vecdot(x, x[0]),
    )


def with_custom(x):
    return *family(x), rr.reduce(SQUARES, x, 1), rr.reduce(CUBES, x, 1)


@pytest.mark.parametrize(
    ("shapes", "masked", "key", "params"),
    [
        ([(3, 5)], True, "mean", []),
        ([(3, 5)], False, "var_mean", [1.0]),
        ([(3, 5)], False, "max", []),
        ([(3, 1), (5,)], False, "vecdot", []),
    ],
)
def test_opcheck(shapes, masked, key, params):
    inputs = [values(shape).requires_grad_() for shape in shapes]
    mask = torch.arange(5) != 2 if masked else None
    outcome = torch.library.opcheck(REDUCE, (inputs, mask, key, [1], False, None, params, None))
    assert set(outcome.values()) == {"SUCCESS"}


def test_the_operator_refuses_dims_that_its_input_lacks():
    with pytest.raises(IndexError, match="dims"):
        REDUCE([values((3,))], None, "sum", [1], False, None, [], None)


@pytest.mark.slow
def test_one_full_graph_serves_every_size():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(with_custom, backend=counter, fullgraph=True, dynamic=True)
    for shape in [(4, 9), (7, 33)]:
        assert_same_bits(compiled(values(shape)), with_custom(values(shape)))
    assert counter.frame_count == 1


def test_a_compiled_function_follows_its_reduction_argument():
    compiled = torch.compile(lambda r, x: rr.reduce(r, x), backend="eager", fullgraph=True)
    for reduction in (SQUARES, CUBES):
        assert_same_bits(compiled(reduction, values((9,))), rr.reduce(reduction, values((9,))))


@pytest.mark.slow
def test_inductor_gives_the_eager_results_and_gradients():
    def function(x):
        return rr.mean(x[0], 1), rr.std(x[1], 1), rr.logsumexp(x[2], 1), rr.amax(x[3], 1)

    compiled = torch.compile(function, fullgraph=True)
    for shape in [(5, 41), (6, 77)]:  # static, and then dynamic
        outcomes = []
        for run in (compiled, function):
            x = [values(shape, seed=seed).requires_grad_() for seed in range(4)]
            results = run(x)
            grads = torch.autograd.grad(results, x, [values(shape[:1], seed=n) for n in range(4)])
            outcomes.append((*results, *grads))
        assert_same_bits(*outcomes)


def test_use_backend_holds_when_compiled_code_runs(monkeypatch):
    ran, execute = [], rr._runtime.prepared.execute
    monkeypatch.setattr(
        rr._runtime.prepared,
        "execute",
        lambda call, *rest: ran.append(call.backend) or execute(call, *rest),
    )
    compiled = torch.compile(
        lambda x: (rr.sum(x), rr.sum(x, backend="reference")), backend="aot_eager", fullgraph=True
    )
    compiled(values((9,)))
    with rr.use_backend("cpu"):
        compiled(values((9,)))
    assert ran == ["reference", "reference", "cpu", "reference"]


def test_out_under_compile():
    x, out = values((4, 9)), torch.zeros(4, 2)
    torch.compile(lambda x, out: rr.sum(x, 1, out=out), backend="aot_eager", fullgraph=True)(
        x, out[:, 1]
    )
    assert_same_bits(out, torch.stack([torch.zeros(4), rr.sum(x, 1)], 1))


class Model(torch.nn.Module):
    def forward(self, x):
        return with_custom(x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_export_with_dynamic_shapes(strict):
    sizes = {"x": {0: torch.export.Dim("rows"), 1: torch.export.Dim("columns")}}
    program = torch.export.export(Model(), (values((4, 9)),), dynamic_shapes=sizes, strict=strict)
    x = values((7, 33)).requires_grad_()
    actual, expected = program.module()(x), with_custom(x)
    assert_same_bits(actual, expected)
    assert_same_bits(*(torch.autograd.grad(r[6], x, torch.ones(7)) for r in (actual, expected)))


LOAD = """
import sys, torch, reduce_runtime as rr
assert "torch._dynamo" not in sys.modules
model, x = torch.export.load("model.pt2").module(), torch.load("x.pt")
with rr.use_backend("reference"):
    try:
        model(x)
    except RuntimeError as error:
        print(error)
    defined = [
        rr.Reduction(name="power", identity=0, lift=lift, combine=lambda a, b: a + b)
        for lift in (lambda x: x * x * x, lambda x, y: x * y, lambda x: x * x)
    ]
    torch.save(model(x), "results.pt")
"""


@pytest.mark.slow
def test_a_saved_program_runs_in_another_process(tmp_path):
    x = values((4, 9))
    torch.export.save(torch.export.export(Model(), (x,)), tmp_path / "model.pt2")
    torch.save(x, tmp_path / "x.pt")
    done = subprocess.run(
        [sys.executable, "-c", LOAD], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "create the rr.Reduction that it was exported with" in done.stdout
    assert_same_bits(torch.load(tmp_path / "results.pt", weights_only=True), with_custom(x))


@pytest.mark.parametrize("batch", [0, 1, 2])
def test_vmap_gives_each_sample_its_own_bits(batch):
    x = values((3, 4, 9))
    alone = [with_custom(sample) for sample in x.unbind(batch)]
    expected = [torch.stack(results) for results in zip(*alone, strict=True)]
    assert_same_bits(torch.vmap(with_custom, batch)(x), expected)


def test_vmap_with_scalars_and_unbatched_operands():
    x, y = values((3, 9)), values((4, 9), seed=1)
    assert_same_bits(torch.vmap(torch.vmap(rr.sum))(x), x)
    assert_same_bits(torch.vmap(partial(rr.vecdot, y))(x), rr.vecdot(y, x[:, None]))
    masked = torch.vmap(lambda mask: rr.sum(x[0], where=mask))(y > 0)
    assert_same_bits(masked, rr.sum(x[0].expand(4, 9), 1, where=y > 0))


def test_meta_and_fake_tensors_get_shapes_and_dtypes():
    def outline(x):
        return [(result.shape, result.stride(), result.dtype) for result in with_custom(x)]

    expected = outline(values((4, 9)).half().T)
    assert outline(torch.empty(4, 9, dtype=torch.half, device="meta").T) == expected
    with FakeTensorMode():
        assert outline(torch.empty(4, 9, dtype=torch.half).T) == expected


@pytest.mark.parametrize("mode", [partial(torch.autocast, "cpu"), torch.inference_mode])
def test_modes_leave_the_bits_alone(mode):
    for x in (values((4, 9)), torch.nn.Parameter(values((4, 9)).bfloat16())):
        expected = family(x.detach())
        with mode():
            assert_same_bits(family(x), expected)


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    x = values((4, 9))
    results = family(x.as_subclass(Tagged))
    assert {type(result) for result in results} == {Tagged}
    assert_same_bits(results, family(x))


def test_a_wrapper_subclass_is_asked_to_unwrap_itself():
    a, b = values((4, 9)), values((4, 9), seed=1)
    both = rr.var(TwoTensor(a, b), 1)
    assert_same_bits((both.a, both.b), (rr.var(a, 1), rr.var(b, 1)))


def test_a_subclass_that_does_not_unwrap_is_not_read():
    class Doubled(torch.Tensor):
        """Stands for twice what its memory holds."""

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                return function(*args, **kwargs or {})

    with pytest.raises(NotImplementedError, match="Doubled did not unwrap itself"):
        rr.sum(torch.Tensor._make_subclass(Doubled, values((9,))))

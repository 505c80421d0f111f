"""Tracers, dispatch modes and counters see the functions as they see torch's."""

import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import reduce_runtime as rr
from gradients import normal
from helpers import assert_same_bits, values

pytestmark = pytest.mark.usefixtures("on_the_reference")
attention = rr.functional.scaled_dot_product_attention
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="no jit.trace")


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        """As DebugMode does. torch's guards then overlook the mode."""
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("call", [lambda x: rr.functional.linear(x, x), lambda x: rr.sum(x, 1)])
def test_a_dispatch_mode_sees_a_call_that_ran_before(call):
    x = values((3, 4))
    expected = call(x)
    with Log() as log:
        found = call(x)
    assert log.calls.count(torch.ops.reduce_runtime.reduce.default) == 1
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (rr.functional.linear, F.linear, [(2, 4, 6), (5, 6), (5,)]),
        (rr.matmul, torch.matmul, [(3, 1, 4, 6), (2, 6, 5)]),
        (torch.vmap(rr.matmul), torch.bmm, [(2, 4, 6), (2, 6, 5)]),
    ],
)
def test_flops_of_a_products_derivatives_are_torchs(ours, theirs, shapes):
    def counts(function):
        inputs, found = normal(*shapes), []
        with FlopCounterMode(display=False) as counter:
            y = function(*inputs)
            found.append(counter.get_total_flops())
            first = torch.autograd.grad(y, inputs[:2], y, create_graph=True)
            found.append(counter.get_total_flops())
            torch.autograd.grad(first, inputs[:2], first)
            found.append(counter.get_total_flops())
            torch.func.jvp(function, tuple(inputs), tuple(inputs))
        return *found, counter.get_total_flops()

    assert counts(ours) == counts(theirs)


@pytest.mark.slow
def test_the_flop_counter_may_be_imported_later():
    program = """
import sys, torch
before = set(sys.modules)
import reduce_runtime as rr
assert "torch.utils.flop_counter" not in set(sys.modules) - before
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    rr.matmul(torch.ones(3, 4), torch.ones(4, 5), backend="reference")
assert counter.get_total_flops() == 120
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def tensors(*shapes):
    return tuple(values(x) if isinstance(x, tuple) else x for x in shapes)


#: A function, what it is traced with, other inputs that fit, some that do not, and the complaint.
LAYERS = {
    "matmul": (
        lambda a, b: rr.matmul(a, b),
        [(3, 4), (4, 5)], [(2, 6), (6, 3)], [(3, 1), (4, 5)], "cannot multiply",
    ),
    "linear": (
        lambda x, w: rr.functional.linear(x, w),
        [(3, 4), (5, 4)], [(7, 4), (5, 4)], [(3, 4), (5, 1)], "cannot multiply",
    ),
    "channels": (
        lambda x, w: rr.functional.conv2d(x, w),
        [(2, 4, 5, 5), (6, 4, 3, 3)], [(1, 4, 6, 7), (6, 4, 3, 3)],
        [(2, 1, 5, 5), (6, 4, 3, 3)], "do not fit",
    ),
    "features": (
        lambda q, k: attention(q, k, k),
        [(5, 8), (7, 8)], [(4, 8), (6, 8)], [(5, 1), (7, 8)], "equal features",
    ),
}  # fmt: skip
WHOLE = torch.ones(3, 4, dtype=torch.int64)
TRACED = LAYERS | {
    "window": (
        lambda x, w: rr.functional.conv1d(x, w),
        [(2, 4, 9), (6, 4, 3)], [(3, 4, 12), (6, 4, 3)], [(2, 4, 2), (6, 4, 3)], "do not fit",
    ),
    "padding": (
        lambda x, w: rr.functional.conv1d(x, w, padding="same"),
        [(4, 9), (6, 4, 3)], [(4, 12), (6, 4, 3)], [(4, 9), (6, 4, 5)], "unflatten",
    ),
    "scale": (
        lambda q, v: attention(q, q, v),
        [(5, 8), (5, 4)], [(5, 3), (5, 4)], [(5, 8), (1, 4)], "equal lengths",
    ),
    "the lower rank": (
        lambda a, b: rr.matmul(a, b),
        [(3, 3, 4), (4, 5)], [(2, 3, 4), (4, 5)], [(3, 3, 4), (3, 4, 5)], "traced with a 2-d",
    ),
    "no elements": (lambda x: rr.amax(x, 1), [(3, 4)], [WHOLE], [(3, 0)], "has size 0"),
    "dtype": (lambda x: rr.mean(x), [(3, 4)], [WHOLE.double()], [WHOLE], "floating"),
    "mask": (
        lambda x, m: rr.sum(x, 1, where=m),
        [(3, 4), WHOLE > 0], [(3, 4), WHOLE[0] > 0], [(3, 1), WHOLE > 0], "where must",
    ),
}  # fmt: skip


@needs_trace
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TRACED)
def test_a_stored_trace_checks_the_tensors_that_it_meets(name):
    function, example, fitting, unfit, message = TRACED[name]
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, tensors(*example)), file)
    traced = torch.jit.load(io.BytesIO(file.getvalue()))
    assert_same_bits(traced(*tensors(*fitting)), function(*tensors(*fitting)))
    with pytest.raises(RuntimeError, match=message):
        traced(*tensors(*unfit))


@pytest.mark.parametrize("name", LAYERS)
def test_a_graph_without_guards_checks_a_layers_shapes(name):
    function, example, fitting, unfit, message = LAYERS[name]
    graph = make_fx(function)(*tensors(*example))
    assert_same_bits(graph(*tensors(*fitting)), function(*tensors(*fitting)))
    with pytest.raises(RuntimeError, match=message):
        graph(*tensors(*unfit))


def test_a_key_with_only_the_highest_rank_still_runs():
    """Traces that version 0.2 stored have such keys."""
    a, b = tensors((3, 4), (4, 5))
    options = ("@rank 3 matmul", [1], False, None, [], None)
    assert_same_bits(
        torch.ops.reduce_runtime.reduce([a[..., None], b], None, *options), [rr.matmul(a, b)]
    )


def test_a_compiled_conv1d_keeps_its_bits():
    x, w = tensors((4, 9), (6, 4, 3))
    compiled = torch.compile(rr.functional.conv1d, backend="aot_eager", fullgraph=True)
    assert_same_bits(compiled(x, w, padding="same"), rr.functional.conv1d(x, w, padding="same"))

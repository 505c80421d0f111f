"""The CPU runs a definition's plain form, and the whole one only if that left the range."""

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, slow_except, values
from reduce_backends.cpu import jit, native
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime._ops.core import scheduled_op
from reduce_runtime._ops.reductions.linalg import EUCLIDEAN
from reduce_runtime._runtime import registry


def backward(function):
    def run(x, dim):
        y = function(x.detach().requires_grad_())
        litter()
        y.backward(x)

    return run


def batch_norm(x):
    weight = torch.ones(len(x), requires_grad=True)
    images = x.expand(2, -1, -1).contiguous()
    return rr.functional.batch_norm(images, None, None, weight, weight, training=True)[0]


CALLS = {
    "var": rr.var,
    "norm": lambda x, dim: rr.vector_norm(x, 2, dim),
    "3-norm": lambda x, dim: rr.vector_norm(x, 3, dim),
    "prod": rr.prod,
    "masked var": lambda x, dim: rr.var(x, dim, where=x >= 1),
    "stream": lambda x, dim: rr.Accumulator("var", dim).update(x).update(x),
    "layer_norm": backward(lambda x: rr.functional.layer_norm(x, x.shape[1:])),
    "rms_norm": backward(lambda x: rr.functional.rms_norm(x, x.shape[1:])),
    "batch_norm": backward(batch_norm),
}
LITTER = values((native.KEPT_BYTES // 4,), torch.int32)


def litter():
    """Leave floats of every size in the workspace and on the stack."""
    native._kept.memory.view(torch.int32).copy_(LITTER)
    rr.argmax(LITTER[:1000].view(8, -1), 1)


@pytest.mark.parametrize("name", slow_except(CALLS, "var", "stream", "batch_norm"))
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_ordinary_input_never_leaves_the_range(name):
    for shape in [(3, 5), (37, 301), (1001, 101)]:
        near_one = 1 + values(shape) / 2**16
        for x in (near_one, torch.zeros(shape), torch.ones(shape)):
            for view, dim in ((x, 0), (x, 1), (x.T, None)):
                litter()
                before = jit.range_errors[0]
                CALLS[name](view, dim)
                assert jit.range_errors[0] == before, (shape, dim, x[0, 0])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("place", [0, 150_000, 399_998])
def test_an_underflow_on_any_thread_is_seen(threads, place):
    torch.set_num_threads(threads)
    x = torch.zeros(400_000)
    x[place : place + 2] = torch.tensor([3e-30, 4e-30])
    assert_same_bits(rr.vector_norm(x), rr.vector_norm(x, backend="reference"))
    assert rr.vector_norm(x) > 0


def test_a_term_that_vanishes_beside_others_costs_no_second_run(monkeypatch):
    x = values((7, 1003))
    x[:, 5] = 1e-30
    expected = rr.vector_norm(x, 2, 1, backend="reference")
    record, seen = EUCLIDEAN, []
    prepare = scheduled_op.prepare_steps
    monkeypatch.setattr(
        scheduled_op, "prepare_steps", lambda *a: seen.append(a[1].operation) or prepare(*a)
    )
    assert_same_bits(rr.vector_norm(x, 2, 1), expected)
    assert seen == [record.plain_form]
    rr.vector_norm(x * 1e-30, 2, 1)
    assert seen == [record.plain_form, record]


def test_a_plugin_that_outranks_the_cpu_gets_the_whole_definition(monkeypatch):
    class Preferred(ReferenceBackend):
        name, device_type, kind, priority = "preferred", "cpu", "hardware", 1

    installed = (*registry.backends(), Preferred())
    monkeypatch.setattr(registry, "_installed", lambda: installed)
    x = torch.full((1, 1, 2, 1), 2.0**127)
    assert rr.mean(x) == 2.0**127

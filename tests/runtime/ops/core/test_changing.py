"""Sizes and numbers are data: a new one is neither checked nor traced again, and is never stale."""

import random

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_backends.cpu import CpuBackend, backend
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime import _cache
from reduce_runtime._ops.reductions.sums import SUMS
from reduce_runtime._runtime import registry

F = rr.functional
SCALED = rr.Reduction(
    identity=0, lift=lambda x, k: x * k, combine=lambda a, b: a + b, params=("k",)
)


class Baking(ReferenceBackend):
    """A plugin whose kernels take only tensors."""

    name, takes_params, computes_offsets = "baking", False, False

    def prepare(self, launch):
        assert not launch.program.offset_inputs
        kernel = super().prepare(launch)
        return lambda inputs, outputs: kernel(inputs, outputs)


@pytest.fixture(autouse=True)
def _with_a_baking_plugin(monkeypatch):
    installed = (*registry.backends(), Baking())
    monkeypatch.setattr(registry, "_installed", lambda: installed)
    _cache.clear()
    yield
    _cache.clear()


def count_calls(monkeypatch, owner, *names):
    calls = []
    for name in names:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=original: calls.append(a) or f(*a))
    return calls


def with_gradient(function):
    def both(x, k):
        y = function(x := x.clone().requires_grad_(), k)
        return y.detach(), *torch.autograd.grad(y, x, values(y.shape))

    return both


def in_place(x, k):
    return rr.map(lambda x, k: x * k, x := x.clone(), k=k, out=x)


WITH_A_NUMBER = {
    "map": lambda x, k: rr.map(lambda x, k: x * k, x, k=k),
    "in place": in_place,
    "index": lambda x, k: rr.map(lambda x, k: x * k + rr.scalar.index().to(x.dtype), x, k=k),
    "var": lambda x, k: rr.var(x, 1, correction=k),
    "var out of range": lambda x, k: rr.std(x * 1e30, 1, correction=k),
    "var of none": lambda x, k: rr.var(x[:, :0], 1, correction=-k),
    "norm": lambda x, k: rr.vector_norm(x, k, 1),
    "masked": lambda x, k: rr.reduce(SCALED, x, 1, k=k, where=x > 0),
    "complex": lambda x, k: rr.var(torch.complex(x, x * x), 1, correction=k),
    "scan": lambda x, k: rr.scan(SCALED, x, 1, k=k),
    "groups": lambda x, k: rr.reduce_by(SCALED, x, torch.arange(37) % 4, 4, 1, k=k),
    "layer_norm": with_gradient(lambda x, k: F.layer_norm(x, (37,), x[0], x[1], eps=k)),
    "attention": with_gradient(lambda x, k: F.scaled_dot_product_attention(x, x, x, scale=k)),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
@pytest.mark.parametrize("on", ["cpu", "baking"])
def test_a_new_number_gives_what_it_would_alone_and_plans_nothing(name, on, monkeypatch):
    function, x, numbers = WITH_A_NUMBER[name], values((6, 37)), [0.5, 0.5, 0.5, 3, 0.25, 0.5, 3.0]
    expected = []
    for k in numbers:
        _cache.clear()
        with rr.use_backend("reference"):
            expected.append(function(x, k))
    with rr.use_backend(on):
        function(x, numbers[0])
        planned = count_calls(monkeypatch, CpuBackend, "recipe", "prepare_scan", "prepare_groups")
        for k, alone in zip(numbers, expected, strict=True):
            assert_same_bits(function(x, k), alone, str(k))
    assert not planned


def test_numbers_that_are_equal_but_not_the_same():
    x = torch.ones(3)
    for k in (0.0, 0.0, 0.0, -0.0, 0, -0.0, 0.0):
        assert_same_bits(WITH_A_NUMBER["map"](x, k), x * k)


def plus(x, k):
    return x + k


def add(x, k):
    return rr.map(plus, x, k=k)


@pytest.mark.parametrize(
    "function",
    [add, torch.compile(add, backend="aot_eager", fullgraph=True)],
    ids=["eager", "compiled"],
)
def test_a_parameter_is_any_int64(function):
    for k in (1, 1, 1, 2**53 + 1, 2**63 - 1, -(2**63), -(2**60) - 1):
        assert function(torch.zeros(2, dtype=torch.int64), k).tolist() == [k, k]


def test_a_bad_number_is_refused_whenever_it_comes_and_spoils_no_other():
    x = torch.zeros(2, dtype=torch.int64)
    for good in range(4):
        with pytest.raises(ValueError, match="whole number"):
            rr.map(lambda x, k: x + k, x, k=0.5, out=x)
        assert rr.map(lambda x, k: x + k, x, k=good, out=x.clone()).tolist() == [good, good]
        with pytest.raises(TypeError, match="must be a number"):
            F.layer_norm(x.float(), (2,), eps="1")
        F.layer_norm(x.float(), (2,), eps=good + 1)


WITH_A_SIZE = {
    "sum": lambda x: rr.sum(x, 1),
    "columns": lambda x: rr.argmax(x, 0),
    "index": lambda x: WITH_A_NUMBER["index"](x.T, 2),
    "layer_norm": lambda x: with_gradient(lambda x, _: F.layer_norm(x, x.shape[1:], x[0]))(x, 0),
    "linear": lambda x: F.linear(x, x[:3], x[0, :1].expand(len(x[:3]))),
    "attention": lambda x: F.scaled_dot_product_attention(x.T[:1], x.T, x.T),
}


@pytest.mark.parametrize("name", WITH_A_SIZE)
def test_any_order_of_sizes_gives_the_references_bits(name):
    rng, function = random.Random(name), WITH_A_SIZE[name]
    for _ in range(150):
        x = values(
            (rng.choice([1, 5, 5, 5, 17]), rng.choice([1, 5, *rng.sample(range(2, 700), 8)]))
        )
        with rr.use_backend("reference"):
            expected = function(x)
        assert_same_bits(function(x), expected, str(x.shape))


@pytest.mark.parametrize("name", WITH_A_SIZE)
def test_new_sizes_are_seldom_tiled_in_full(name, monkeypatch):
    tiled = count_calls(monkeypatch, backend, "_table")
    for length in range(100, 400, 2):
        WITH_A_SIZE[name](values((5, length)))
    tiled.clear()
    for length in range(101, 400, 2):
        WITH_A_SIZE[name](values((5, length)))
    assert len(tiled) < 30


def test_a_new_size_is_not_checked_again(monkeypatch):
    checks = count_calls(monkeypatch, type(SUMS), "check")
    assert [rr.sum(torch.ones(2, n), 1)[0] for n in range(2, 30)] == list(range(2, 30))
    assert len(checks) == 1


@pytest.mark.parametrize(
    ("function", "good", "bad", "error", "message"),
    [
        (rr.matmul, [(2, 3), (3, 4)], [(2, 3), (5, 4)], RuntimeError, "cannot multiply"),
        (rr.matmul, [(2, 2, 3), (2, 3, 4)], [(2, 2, 3), (3, 3, 4)], RuntimeError, "not broadcast"),
        (rr.vecdot, [(2, 3), (2, 3)], [(2, 3), (2, 4)], RuntimeError, "must match"),
        (lambda x, y: rr.sum(x, where=y > 0), [(3,), (3,)], [(3,), (4,)], RuntimeError, "where"),
        (lambda x: rr.amax(x, 1), [(2, 3)], [(2, 0)], IndexError, "size 0"),
    ],
)
def test_sizes_that_do_not_fit_after_some_that_did(function, good, bad, error, message):
    for _ in range(3):
        function(*map(torch.ones, good))
        with pytest.raises(error, match=message):
            function(*map(torch.ones, bad))


def test_a_call_in_place_allocates_no_result():
    x = torch.ones(1000, 1000)
    with torch.profiler.profile(profile_memory=True) as profile:
        rr.map(lambda x: x + 1, x, out=x)
        rr.map(lambda x: x + rr.scalar.index().to(x.dtype), x, out=x)
    assert x[-1, -1] == 2 + 999_999
    assert max(event.cpu_memory_usage for event in profile.events()) < x.nbytes // 2


def test_the_cache_drops_what_was_used_longest_ago():
    _cache.entry("used").append(1)
    _cache.entry("unused").append(2)
    for number in range(_cache.MOST_ENTRIES):
        _cache.entry("filler", number)
        _cache.entry("used")
    assert (_cache.entry("used"), _cache.entry("unused")) == ([1], [])


def test_new_sizes_follow_the_thread_count():
    x, before = values((300, 1100)), torch.get_num_threads()
    with rr.use_backend("reference"):
        expected = {length: rr.sum(x[:, :length], 1) for length in range(1000, 1040)}
    try:
        for length in [*expected, *expected]:
            torch.set_num_threads(1 + random.Random(length).randrange(3))
            assert_same_bits(rr.sum(x[:, :length], 1), expected[length], str(length))
            torch.set_num_threads(1 + length % 2)
            assert_same_bits(rr.sum(x[:, :length], 1), expected[length], str(length))
    finally:
        torch.set_num_threads(before)

"""Inputs that have broken other reduction libraries, through the public functions."""

from math import inf, nan

import pytest
import torch
from torch import ones, tensor

import reduce_runtime as rr
from helpers import assert_same_bits, values


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with rr.use_backend(request.param):
        yield


CASES = {
    "NaN before inf": (rr.argmax, tensor([nan, inf]), tensor(0)),
    "NaN after inf": (rr.argmax, tensor([inf, nan]), tensor(1)),
    "NaN first": (rr.argmax, tensor([nan, 6, 8]), tensor(0)),
    "NaN in an extreme": (rr.amax, tensor([1, nan, 2]), tensor(nan)),
    "finite identity": (rr.amax, tensor([-inf, -inf]), tensor(-inf)),
    "ties": (rr.argmax, tensor([4, 1, 4]).int(), tensor(0)),
    "empty": (rr.sum, ones(0), tensor(0.0)),
    "empty bool": (rr.sum, ones(1, 0).bool(), tensor(0)),
    "float16 accumulator": (rr.mean, ones(100_000).half(), tensor(1).half()),
    "bfloat16 accumulator": (rr.sum, ones(512).bfloat16(), tensor(512).bfloat16()),
    "narrow square": (rr.vector_norm, tensor([1000]).half(), tensor(1000).half()),
    "maximum of -inf": (rr.logsumexp, tensor([-inf, -inf]), tensor(-inf)),
    "maximum of inf": (rr.logsumexp, tensor([inf, inf]), tensor(inf)),
    "narrow int32": (rr.sum, tensor([2**31 - 1] * 2).int(), tensor(4294967294)),
    "narrow uint8": (rr.sum, tensor([200, 200]).byte(), tensor(400)),
    "integers through a float": (rr.sum, tensor([2**24 + 1, 2]).int(), tensor(16777219)),
    "dims not adjacent": (lambda x: rr.sum(x, (0, 2)), ones(2, 3, 4), tensor([8.0, 8, 8])),
    "padded tail of var": (rr.var, tensor([1e20] * 3), tensor(0.0)),
    "padded tail of prod": (rr.prod, tensor([complex(inf, 1)]), tensor(complex(inf, 1))),
    "reciprocal for a divide": (rr.mean, ones(41), tensor(1.0)),
}


@pytest.mark.parametrize("case", CASES)
def test_value(case, backend):
    function, x, expected = CASES[case]
    assert_same_bits(function(x), expected)


@pytest.mark.slow
def test_index_past_32_bits():
    # Overlapping rows hold 2^32 elements in 512 KiB, and only the last sees the last address.
    memory = torch.zeros(2**17 - 1)
    memory[-1] = 1
    found = rr.max(memory.as_strided((2**16, 2**16), (1, 1)), (0, 1))
    assert (found.values.item(), found.indices.item()) == (1, 2**32 - 1)


@pytest.mark.slow
def test_count_past_32_bits():
    assert rr.nanmean(ones(100_000).expand(42_000, -1)).item() == 1


def test_long_outer_axis():
    assert rr.mean(ones(20_000_000, 2), 0).tolist() == [1, 1]


def test_dim_out_of_range_or_twice():
    with pytest.raises(IndexError):
        rr.sum(ones(2, 3), 2)
    with pytest.raises(RuntimeError):
        rr.sum(ones(2, 3), (0, -2))


def test_strided_out(backend):
    x, table = torch.arange(15.0).view(3, 5), torch.full((5, 3), -1.0)
    rr.sum(x, 0, out=table[:, 1])
    assert table.tolist() == [[-1, total, -1] for total in (15, 18, 21, 24, 27)]


def test_out_inside_the_input(backend):
    x = torch.arange(16.0).view(4, 4)
    rr.sum(x, 0, out=x[0])
    assert x.flatten().tolist() == [24, 28, 32, 36, *range(4, 16)]


def test_out_overlapping_itself():
    with pytest.raises(RuntimeError, match="share one memory location"):
        rr.sum(ones(10, 2), 1, out=torch.zeros(1).expand(10))


def test_padded_sequences(backend):
    tokens, padding = values((77,)), torch.full((23,), nan)
    for x in (tokens, torch.cat([padding, tokens]), torch.cat([tokens, padding])):
        assert_same_bits(rr.mean(x, where=~x.isnan()), rr.mean(tokens))


def test_tiling_does_not_follow_the_batch(backend):
    x = values((1000, 773))
    for batch in (2, 3, 16, 17, 100, 1000):
        assert_same_bits(rr.sum(x[:batch], 1)[1], rr.sum(x[1]))


@pytest.mark.parametrize("function", [rr.aminmax, rr.var_mean])
def test_outputs_may_not_share_memory(function):
    x, room = torch.arange(6.0).view(2, 3), torch.zeros(3, 2)
    for out in [
        (room[0], room[0]),
        (room[0], room[:2, 0]),
        (room.view(-1)[:2], room.view(-1)[1:3]),
    ]:
        for inputs in (x, x.as_subclass(type("Tagged", (torch.Tensor,), {}))):
            with pytest.raises(RuntimeError, match="share memory"):
                function(inputs, 1, out=out)
    assert not room.any()
    function(x, 1, out=room[:2].unbind(1))  # interleaved, but apart
    assert room[:2].T.tolist() == [y.tolist() for y in function(x, 1)]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", [lambda x: rr.sum(x, -1), rr.mean, lambda x: rr.softmax(x, -1)])
def test_a_jit_trace_does_not_reduce_other_dims_of_another_rank(call):
    traced, x = torch.jit.trace(lambda x: call(x), torch.ones(3, 5)), torch.arange(16.0).view(4, 4)
    assert torch.equal(traced(x), call(x))
    with pytest.raises(RuntimeError, match="traced with a 2-d input"):
        traced(torch.ones(4, 4, 4))


def test_a_parameter_keeps_the_sign_of_its_zero():
    echo = rr.Reduction(identity=0, combine=lambda a, b: a, finish=lambda _, p: p, params=("p",))
    for x in (torch.ones(2), torch.ones(2).as_subclass(type("Tagged", (torch.Tensor,), {}))):
        for p in (0.0, -0.0, 0.0):
            stream = rr.Accumulator(echo, p=p).update(torch.ones(2))
            signs = [y.signbit().item() for y in (rr.reduce(echo, x, p=p), stream.result())]
            assert signs == [str(p) == "-0.0"] * 2

"""The launch that every backend stands on, against plain Python."""

import pytest
import torch

import definitions as defs
import launches
import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime.plugin import Launch, Split, program_for


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with rr.use_backend(request.param) as chosen:
        yield chosen


def wrap(number, width):
    return (number + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)


def scrambled(xs, ys, index):
    if len(xs) == 1:
        return xs[0] * 31 + index, ys[0]
    na = 2 ** ((len(xs) - 1).bit_length() - 1)
    a, b = scrambled(xs[:na], ys[:na], index), scrambled(xs[na:], ys[na:], index + na)
    first = (wrap(a[0] * 1000003, 64) ^ (b[0] >> 3)) + b[0] * 7 + na * 5 + len(xs) - na
    return wrap(first, 64), wrap(a[1] * 3 + b[1], 32)


def test_two_inputs_two_strided_outputs_and_a_range(backend):
    x, y = values((3, 700), torch.int32), values((700, 3), torch.int16).T
    outputs = [torch.zeros(3, 2, dtype=torch.int64)[:, 1], torch.zeros(3, dtype=torch.int32)]
    launch = Launch.over(
        launches.scramble(), [x, y], outputs, [1], start=5, stop=650, index_base=2**40
    )
    backend.prepare(launch)([x, y], outputs)
    for row in range(3):
        first, second = scrambled(x[row, 5:650].tolist(), y[row, 5:650].tolist(), 2**40 + 5)
        assert [output[row].item() for output in outputs] == [wrap(first + 645, 64), second]


def through_states(backend, program, inputs, block, blocks_first):
    """Reduce over dim 1 as a device does: emit the states of blocks, then consume them."""
    rows, length = inputs[0].shape
    outputs = launches.outputs_for(program, (rows, length), [1])
    split = Split(block, -(-length // block), 0)
    shape = (split.blocks, rows) if blocks_first else (rows, split.blocks)
    states = [torch.zeros(shape, dtype=dtype) for dtype in program.emitting.outputs]
    for k in range(split.blocks):
        into = [field[k] if blocks_first else field[:, k] for field in states]
        stop = min((k + 1) * block, length)
        piece = Launch.over(program.emitting, inputs, into, [1], start=k * block, stop=stop)
        backend.prepare(piece)(inputs, into)
    whole = Launch.over(program, inputs, outputs, [1])
    backend.prepare(whole.merging(split, blocks_first=blocks_first))(states, outputs)
    return outputs


@pytest.mark.parametrize("blocks_first", [False, True])
def test_a_split_through_states_has_the_bits_of_the_whole(backend, blocks_first):
    inputs = [values((3, 1001), torch.int32), values((3, 1001), torch.int16)]
    expected = rr.reduce(launches.SCRAMBLE, inputs, 1)
    assert_same_bits(
        through_states(backend, launches.scramble(), inputs, 64, blocks_first), expected
    )


def test_argmax_resumes_from_states_in_the_middle_of_a_row(backend):
    x = torch.zeros(4, 1000)
    x[0, [100, 900]], x[1, 900], x[2, 512], x[3, 3], x[3, 700] = 5, 5, 5, torch.inf, torch.nan
    (found,) = through_states(backend, program_for(defs.ARGMAX, torch.float32), [x], 512, False)
    assert found.tolist() == [100, 900, 512, 700]

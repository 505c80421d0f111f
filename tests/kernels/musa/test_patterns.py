"""Maps, broadcast inputs and contractions under the emulator, which counts their loads."""

import ctypes
import random

import pytest
import torch

from musa_helpers import Planted, check, run
from patterns import AFFINE, MATMUL, PRODUCT, TANGLE, operands, random_contraction, random_map
from reduce_backends.common.launcher import LaunchError
from reduce_backends.musa.sim import EmulatorBackend
from reduce_runtime.plugin import program_for


class Counting(Planted):
    """Counts the kernels' loads by their width in bytes."""

    def __init__(self):
        reader = "template <class T>\nDEVICE T fetch(const T* address) {"
        super().__init__(reader, f"long loads[17];\n{reader} ++loads[sizeof(T)];")
        self.streams, self.counters = self.streams[:1], []

    def load(self, sources, device):
        library = super().load(sources, device)
        self.counters.append((ctypes.c_long * 17).in_dll(library, "loads"))
        self.counters[-1][:] = [0] * 17
        return library


def bytes_by_width(program, inputs, dims):
    backend = Counting()
    check(backend, program, inputs, dims)
    return {width: width * n for width, n in enumerate(backend.counters[0]) if n}


def test_random_maps():
    backend = EmulatorBackend()
    for seed in range(5):
        check(backend, TANGLE, random_map(random.Random(seed), TANGLE), [])


@pytest.mark.parametrize(("program", "seeds"), [(MATMUL, 8), (TANGLE, 5)], ids=["matmul", "any"])
def test_random_contractions(program, seeds):
    backend = EmulatorBackend()
    for seed in range(seeds):
        inputs, dims, options = random_contraction(random.Random(seed), program)
        check(backend, program, inputs, dims, **options)


@pytest.mark.parametrize(("rows", "length"), [(8, 3000), (200, 16384 + 40)])
def test_long_contractions_fill_the_counter_and_split(rows, length):
    backend = EmulatorBackend()
    backend.streams[1:] = []
    check(backend, MATMUL, operands(MATMUL, (rows, 1, length), (8, length)), [2])
    assert backend.streams[0].launches == 2


def test_a_map_reads_each_byte_once():
    program = program_for(PRODUCT, torch.float32, torch.bfloat16)
    x, y = operands(program, (10, 1001), (10, 1001))
    assert bytes_by_width(program, [x, y], []) == {16: 40032, 4: 8, 8: 20016, 2: 4}
    assert sum(bytes_by_width(program, [x[:, 1:], y[:, 1:]], []).values()) == 10 * 1000 * (4 + 2)


@pytest.mark.parametrize("dims", [[], [0], [1]])
def test_broadcast_inputs_leave_the_others_their_vector_loads(dims):
    x, per_row, per_column = operands(AFFINE, (64, 512), (64, 1), (512,))
    # One element of `per_row` is read for each vector of the other two.
    assert bytes_by_width(AFFINE, [x, per_row, per_column], dims) == {
        16: 2 * x.nbytes,
        4: x.nbytes // 4,
    }


def test_a_contraction_reads_each_operand_once_for_a_tile_of_outputs():
    a, b = operands(MATMUL, (128, 1, 64), (256, 64))
    products = 128 * 256 * 64
    assert bytes_by_width(MATMUL, [a, b], [2]) == {4: 4 * (products // 64 + products // 32)}


@pytest.mark.parametrize("barrier", ["the panels are full", "the panels are read"])
def test_both_barriers_of_a_contraction_are_needed(barrier):
    backend = Planted(f"__syncthreads();  // {barrier}", "//")
    with pytest.raises(LaunchError, match="has a race"):
        run(backend, MATMUL, operands(MATMUL, (32, 1, 64), (64, 64)), [2])

"""Kernels stay inside their tensors and their workspace, and the workspace stays small."""

import ctypes
import itertools
import mmap
import random
import tracemalloc

import pytest
import torch

import launches
import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_backends.cpu import CpuBackend, backend, layout, tiling
from reduce_runtime import _definitions as defs
from reduce_runtime._bench.cases import SUITES
from reduce_runtime._execute import span
from reduce_runtime.plugin import Launch, program_for


def before_a_guard_page(size):
    """`size` bytes, the next of which crashes the process when touched."""
    length = tiling.round_up(size, mmap.PAGESIZE)
    memory = torch.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + length)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[length - size : length]


def guarded(x):
    memory = before_a_guard_page(span(x.shape, x.stride()) * x.element_size()).view(x.dtype)
    memory.copy_(x.as_strided(memory.shape, [1]))
    return memory.as_strided(x.shape, x.stride())


@pytest.mark.parametrize("which", range(4))
def test_no_read_or_write_strays(which, monkeypatch):
    sums = [program_for(defs.SUM, dtype) for dtype in (torch.float32, torch.bfloat16)]
    program = [*sums, launches.scramble(), launches.scramble().consuming][which]
    cpu, rng, workspaces, gaps = CpuBackend(), random.Random(which), [], []

    class Spaced(layout._Arena):
        def take(self, size):
            offset = super().take(size)
            gaps.append(super().take(64))
            return offset

    def workspace(size):
        workspaces.append(before_a_guard_page(size).fill_(0xA5))
        return workspaces[-1]

    for _ in range(250):
        torch.set_num_threads(rng.choice([1, 2]))
        launch, inputs = launches.random_launch(rng, program)
        expected = launches.run(cpu, launch, inputs)
        with monkeypatch.context() as patch:
            patch.setattr(layout, "_Arena", Spaced)
            patch.setattr(backend._Kept, "BYTES", 0)
            patch.setattr(backend, "_workspace", workspace)
            outputs = [guarded(torch.zeros_like(output)) for output in expected]
            gaps.clear()
            cpu.prepare(launch)(list(map(guarded, inputs)), outputs)
        assert_same_bits(outputs, expected)
        memory = workspaces.pop()
        assert all((memory[gap : gap + 64] == 0xA5).all() for gap in gaps), launch


@pytest.mark.parametrize("name", ["sum", "amax"])
def test_a_chunk_shorter_than_its_launch_is_not_read_past_its_end(name):
    rng = random.Random(0)
    for _ in range(200):
        torch.set_num_threads(rng.choice([1, 2]))
        before, after = rng.choice([[], [], [3], [19]]), rng.choice([[], [3], [20], [2, 5]])
        whole = values((*before, rng.choice([40, 300, 9000]), *[n + 1 for n in after]))
        whole = whole[(..., *(slice(n) for n in after))] if rng.random() < 0.5 else whole
        axis = len(before)
        dims = [axis, *(dim for dim in range(axis + 1, whole.dim()) if rng.random() < 0.5)]
        accumulator = rr.Accumulator(name, dims)
        for chunk in whole.tensor_split(sorted(rng.sample(range(1, whole.shape[axis]), 2)), axis):
            accumulator.update(guarded(chunk))
        assert_same_bits(accumulator.result(), getattr(rr, name)(whole, dims))


@pytest.mark.parametrize("vector", tiling.READING)
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_the_workspace_is_at_most_a_hundredth_of_the_input_and_a_mebibyte_a_thread(threads, vector):
    suites = [SUITES[name](16_000_000) for name in SUITES]
    layouts = {case.layout for case in itertools.chain(*suites)}
    programs = [
        program_for(reduction, dtype)
        for reduction in (defs.SUM, defs.ARGMAX, defs.VAR_MEAN)
        for dtype in (torch.bfloat16, torch.float64)
    ]
    for shape, program in itertools.product(layouts, programs):
        x = torch.empty(shape.shape, dtype=program.inputs[0], device="meta")
        x = x.permute(shape.order) if shape.order else x
        kept = [size for dim, size in enumerate(x.shape) if dim not in shape.dims]
        launch = Launch.over(program, [x], [x.new_empty(kept)] * len(program.outputs), shape.dims)
        size = layout.lay_out(launch, tiling.tile(launch, vector, threads), vector).workspace_bytes
        assert size <= x.nbytes // 100 + threads * 2**20, (shape, program.name, x.dtype)


def test_changing_shapes_do_not_grow_memory():
    x = values((20_000,))

    def held_after(lengths):
        for length in lengths:
            rr.sum(x[:length])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        full = held_after(range(1000, 2500))
        assert held_after(range(2500, 4000)) < 1.1 * full
    finally:
        tracemalloc.stop()

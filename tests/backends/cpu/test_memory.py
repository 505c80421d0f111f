"""Kernels stay inside their tensors and their workspace, and the workspace stays small."""

import itertools
import random
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

import definitions as defs
import launches
import reduce_runtime as rr
from cpu_walks import GeneralWalk
from guard_pages import before_a_guard_page, guarded
from helpers import assert_same_bits, values
from reduce_backends.cpu import fused, general, jit, native
from reduce_backends.cpu.fused.table import TableWriter
from reduce_backends.cpu.general import layout, tiling
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Suite
from reduce_runtime._bench.suites import reductions
from reduce_runtime._cache import MOST_ENTRIES
from reduce_runtime.plugin import Launch, program_for


@pytest.mark.parametrize("which", range(4))
def test_no_read_or_write_strays(which, monkeypatch):
    sums = [program_for(defs.SUM, dtype) for dtype in (torch.float32, torch.bfloat16)]
    program = [*sums, launches.scramble(), launches.scramble().consuming][which]
    cpu, rng, workspaces, gaps = GeneralWalk(), random.Random(which), [], []

    def spaced(sizes, arrange=layout._arrange):
        """A gap follows each buffer. Those of the first worker lie at the workspace's start."""
        offsets = arrange([size for wanted in sizes for size in (wanted, 64)])
        gaps.extend(offsets[1::2])
        return offsets[::2]

    class Guarded:
        def __init__(self, size):
            workspaces.append(before_a_guard_page(size).fill_(0xA5))
            self.address = workspaces[-1].data_ptr()

    for _ in range(250):
        torch.set_num_threads(rng.choice([1, 2]))
        launch, inputs = launches.random_launch(rng, program)
        expected = launches.run(cpu, launch, inputs)
        with monkeypatch.context() as patch:
            patch.setattr(layout, "_arrange", spaced)
            patch.setattr(native, "KEPT_BYTES", 0)
            patch.setattr(native, "Workspace", Guarded)
            outputs = [guarded(torch.zeros_like(output)) for output in expected]
            gaps.clear()
            cpu.prepare(launch)(list(map(guarded, inputs)), outputs)
        assert_same_bits(outputs, expected)
        memory = workspaces.pop()
        assert all((memory[gap : gap + 64] == 0xA5).all() for gap in gaps), launch


@pytest.mark.slow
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
def test_the_workspace_is_at_most_a_hundredth_of_the_input_and_a_mebibyte_a_thread(
    threads, vector, monkeypatch
):
    suites = [value for value in vars(reductions).values() if isinstance(value, Suite)]
    cases = [c for suite in suites for c in suite.cases(Bench(torch.device("cpu"), None, [], 1))]
    layouts = {(c.shapes[0], c.details["order"], c.details["dims"]) for c in cases if c.details}
    target = SimpleNamespace(vector=vector, is_zen=False)
    monkeypatch.setattr(jit, "address", lambda *_: 0)
    programs = [
        program_for(reduction, dtype)
        for reduction in (defs.SUM, defs.ARGMAX, defs.VAR_MEAN)
        for dtype in (torch.bfloat16, torch.float64)
    ]
    for (shape, order, dims), program in itertools.product(layouts, programs):
        x = torch.empty(shape, dtype=program.inputs[0], device="meta")
        x = x.permute(order) if order else x
        kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
        launch = Launch.over(program, [x], [x.new_empty(kept)] * len(program.outputs), dims)
        size = general.split(launch, vector, threads).scratch_bytes
        if fused.is_best(launch, target):
            writer = TableWriter(target)
            writer.add_launch(launch, [0, 1], threads)
            size = writer.workspace
        assert size <= x.nbytes // 100 + threads * 2**20, (shape, program.name, x.dtype)


@pytest.mark.slow
def test_changing_shapes_do_not_grow_memory():
    x = values((20_000,))

    def held_after(lengths):
        for length in lengths:
            rr.sum(x[:length])
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        fills_the_cache = 1000 + MOST_ENTRIES + 500
        full = held_after(range(1000, fills_the_cache))
        assert held_after(range(fills_the_cache, fills_the_cache + 2000)) < 1.1 * full
    finally:
        tracemalloc.stop()

"""Maps, plain reductions and chains equal the reference, and stay inside their memory."""

import dataclasses
import math
import random
from functools import partial

import pytest
import torch

import launches
from guard_pages import GuardedWorkspace, guarded
from helpers import assert_same_bits, slow_except, values
from reduce_backends.cpu import CpuBackend, fused, jit, native
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime._runtime.memory import span
from reduce_runtime.plugin import Chain, Launch, Link, Reduction, Temporary, program_for, scalar

REFERENCE = ReferenceBackend()
F32, BF16, I64 = torch.float32, torch.bfloat16, torch.int64


def add(a, b):
    return a + b


def elementwise(function, *dtypes, results=F32, **options):
    """The program of a map. Its combine never runs."""
    fields = len(results) if isinstance(results, tuple) else 1
    definition = Reduction(
        name="map",
        identity=(0,) * fields,
        lift=function,
        combine=lambda a, b: a,
        result_dtype=results,
        **options,
    )
    return program_for(definition, *dtypes)


def total(function, *dtypes):
    definition = Reduction(name="total", identity=0, lift=function, combine=add, result_dtype=F32)
    return program_for(definition, *dtypes)


AMAX = Reduction(name="amax", identity=-math.inf, combine=scalar.maximum, order_free=True)
MOMENTS = Reduction(
    name="moments",
    identity=(0, 0),
    lift=lambda x, y, index: (x * y, index.to(torch.int64) * x.bitcast().to(torch.int64)),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state, count: (state[0] / count, state[1]),
)


@pytest.fixture(params=slow_except(["host", "avx2"], "host"))
def cpu(request, monkeypatch):
    """A backend whose workspace ends at a guard page, and which wakes threads for small inputs."""
    backend = CpuBackend()
    if request.param == "avx2":
        if not jit.host().has("avx512f"):
            pytest.skip("the host has no wider vectors")
        backend.target = dataclasses.replace(jit.host(), cpu="haswell", features="+avx2,+f16c")

    monkeypatch.setattr(native, "KEPT_BYTES", 0)
    monkeypatch.setattr(native, "Workspace", GuardedWorkspace)
    monkeypatch.setattr(fused.tiling, "WORKER_COST", 2000)
    monkeypatch.setattr(fused.tiling, "TILE", 4096)
    return backend


def random_shape(rng, most=20_000):
    while True:
        sizes = [1, 2, 7, 16, 64, *(rng.randint(1, n) for n in (20, 70, 300, 3000, most))]
        shape = tuple(rng.choice(sizes) for _ in range(rng.randint(1, 4)))
        if math.prod(shape) <= most:
            return shape


def laid_out(x, order, gap=0):
    """A copy whose dims lie in memory in this order, with a gap after each innermost run."""
    permuted = x.permute(order)
    size = permuted.shape[-1]
    memory = torch.zeros(*permuted.shape[:-1], size + gap, dtype=x.dtype)[..., :size]
    return guarded(memory.copy_(permuted).permute([order.index(d) for d in range(x.dim())]))


def random_order(rng, rank):
    return rng.sample(range(rank), rank) if rng.random() < 0.5 else list(range(rank))


def broadcast(rng, shape, dtype, order):
    sizes = [rng.choice([1, size]) for size in shape]
    return laid_out(values(sizes, dtype, seed=1), order).expand(shape)


def check(cpu, rng, prepare, inputs, outputs, context):
    """All the memory that the outputs span is compared, so a write into a gap shows."""
    torch.set_num_threads(rng.choice([1, 2, 3]))
    expected = list(map(guarded, outputs))
    prepare(REFERENCE)(inputs, expected)
    prepare(cpu)(inputs, outputs)
    for got, want in zip(outputs, expected, strict=True):
        reach = span(got.shape, got.stride())
        assert_same_bits(got.as_strided([reach], [1]), want.as_strided([reach], [1]), context)


def test_maps(cpu):
    def function(x, y, scale):
        return x * scalar.sqrt(abs(y)) + scale, x < y

    program = elementwise(function, F32, BF16, results=(BF16, torch.bool), params=("scale",))
    rng = random.Random(0)
    for _ in range(150):
        shape = random_shape(rng, 100_000 if rng.random() < 0.1 else 10_000)
        order = random_order(rng, len(shape))
        other = random_order(rng, len(shape)) if rng.random() < 0.2 else order
        inputs = [
            laid_out(values(shape), other, rng.choice([0, 3])),
            broadcast(rng, shape, BF16, order),
        ]
        outputs = [
            laid_out(torch.zeros(shape, dtype=d), order, 1 - len(shape) % 2)
            for d in program.outputs
        ]
        launch = Launch.over(program, inputs, outputs, [], params=(0x3F000000,))
        check(cpu, rng, lambda b, launch=launch: b.prepare(launch), inputs, outputs, launch)


@pytest.mark.parametrize(
    "program",
    [
        total(lambda x, y: x * y, BF16, BF16),
        program_for(MOMENTS, F32, F32),
        program_for(AMAX, BF16),
    ],
    ids=["bfloat16", "index", "any order"],
)
@pytest.mark.slow
def test_reductions_beside_a_broadcast_input(cpu, program):
    rng = random.Random(0)
    for _ in range(150):
        shape, dtype = random_shape(rng), program.inputs[0]
        order = random_order(rng, len(shape))
        inputs = [laid_out(values(shape, dtype), order, rng.choice([0, 0, 3]))]
        inputs += [broadcast(rng, shape, dtype, order) for dtype in program.inputs[1:]]
        dims = launches.random_dims(rng, inputs[0])
        outputs = list(map(guarded, launches.outputs_for(program, shape, dims)))
        launch = Launch.over(program, inputs, outputs, dims, index_base=2**33)

        def prepare(backend, launch=launch):
            if backend is not cpu:
                return backend.prepare(launch)
            return native.kernel(partial(fused.table, Chain.of(launch), cpu.target))

        check(cpu, rng, prepare, inputs, outputs, launch)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_rows_that_are_folded_side_by_side(cpu, dtype, monkeypatch):
    program = total(lambda x, index: x * (index.to(I64) & 3).to(F32), dtype)
    rng, lanes = random.Random(0), cpu.target.vector
    for turn in range(60):
        monkeypatch.setattr(fused.tiling, "FROM_MEMORY", 1 << 21 if turn % 4 else 0)
        run = rng.choice([rng.randint(lanes, 40), rng.randint(40, 255), 2048 + turn])
        rows = rng.randint(lanes, 70) if run < 256 else lanes * rng.randint(1, 2)
        shape = (rng.randint(1, 7), rows, run)
        inputs = [laid_out(values(shape, dtype), [0, 1, 2], rng.choice([0, 3]))]
        dims = [0, 2] if turn % 4 else [2]
        outputs = list(map(guarded, launches.outputs_for(program, shape, dims)))
        launch = Launch.over(program, inputs, outputs, dims, index_base=5)
        job = fused.tiling.Job.of(launch, ())
        if turn % 4:
            assert fused.tiling.of_job(job, shape, dims, lanes, 1).abreast
        check(cpu, rng, lambda b, launch=launch: b.prepare(launch), inputs, outputs, launch)


def chain_of(shape, dims, tensors, inputs, outputs, links):
    """`links` has a program, the slots that it reads and writes, and "fold", "row" or "map"."""
    made = []
    for program, reads, writes, kind in links:
        size = tensors[writes[0]].shape if kind == "row" else shape
        operands = [tensors[k].expand(size) for k in reads], [tensors[k] for k in writes]
        made.append(
            Link(Launch.over(program, *operands, dims if kind == "fold" else []), reads, writes)
        )
    temporaries = tuple(Temporary(x.dtype, x.numel()) for x in tensors[inputs + outputs :])
    return Chain(shape, tuple(dims), tuple(made), inputs, outputs, temporaries)


def test_chains(cpu):
    x, weight, y, greatest, centred, summed, scale = range(7)
    links = [
        (program_for(AMAX, F32), (x,), (greatest,), "fold"),
        (elementwise(lambda x, m: x - m, F32, F32), (x, greatest), (centred,), "map"),
        (total(lambda d: d, F32), (centred,), (summed,), "fold"),
        (elementwise(lambda s: 1 / s, F32), (summed,), (scale,), "row"),
        (
            elementwise(lambda d, s, w: d * s * w, F32, F32, F32),
            (centred, scale, weight),
            (y,),
            "map",
        ),
    ]
    rng = random.Random(0)
    for turn in range(160):
        shape = random_shape(rng, 300_000 if rng.random() < 0.1 else 20_000)
        order = random_order(rng, len(shape))
        if channels_last := turn % 4 == 0:  # as (batch, groups, channels, pixels)
            shape, order = tuple(rng.randint(1, n) for n in (3, 20, 20, 150)), [0, 3, 1, 2]
        inputs = [laid_out(values(shape), order), broadcast(rng, shape, F32, order)]
        dims = [2, 3] if channels_last else launches.random_dims(rng, inputs[0])
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        other = random_order(rng, len(shape)) if rng.random() < 0.3 else order
        outputs = [laid_out(torch.zeros(shape), other), laid_out(torch.zeros(kept), order)]
        temporaries = [
            laid_out(torch.zeros(size), random_order(rng, len(shape)) if turn % 3 else order)
            for size in (shape, kept, kept)
        ]
        chain = chain_of(shape, dims, inputs + outputs + temporaries, 2, 2, links)
        context = (shape, dims, order)
        check(cpu, rng, lambda b, chain=chain: b.prepare_chain(chain), inputs, outputs, context)


def with_offsets(program, *inputs):
    return dataclasses.replace(program, offset_inputs=inputs)


def positions(rng, shape):
    """A stored arange, in any order, with gaps, and broadcast along some dims."""
    sizes = [size if rng.random() < 0.8 else 1 for size in shape]
    view = laid_out(torch.zeros(sizes), random_order(rng, len(shape)), rng.choice([0, 3]))
    strides = [stride * rng.choice([1, 1, 1, 2]) for stride in view.stride()]
    return torch.arange(span(sizes, strides)).as_strided(sizes, strides).expand(shape)


def test_a_map_computes_offsets_without_reading_them(cpu):
    stored = elementwise(lambda x, at: (x + at.to(F32), at), F32, I64, results=(F32, I64))
    rng, unread = random.Random(0), guarded(torch.full((1,), -1))
    for _ in range(60):
        shape = random_shape(rng, 100_000 if rng.random() < 0.2 else 10_000)
        if rng.random() < 0.2:  # short innermost runs, for which small inputs are expanded
            shape = (700, 16, 4)
        order = random_order(rng, len(shape))
        x, at = laid_out(values(shape), order), positions(rng, shape)
        outputs = [laid_out(torch.zeros(shape, dtype=dtype), order) for dtype in stored.outputs]
        launch = Launch.over(with_offsets(stored, 1), [x, at], outputs, [])
        torch.set_num_threads(rng.choice([1, 2, 3]))
        cpu.prepare(launch)([x, unread], outputs)
        assert_same_bits(outputs, [x + at.float(), at], launch)


def test_a_chain_computes_offsets_without_reading_them(cpu):
    x, at, y, greatest, shifted = range(5)
    stored = elementwise(lambda x, m, at: x - m + at.to(F32), F32, F32, I64)
    rng, unread = random.Random(0), guarded(torch.full((1,), -1))
    for _ in range(25):
        shape = random_shape(rng, 5000)
        order = random_order(rng, len(shape))
        inputs = [laid_out(values(shape), order), positions(rng, shape)]
        dims = launches.random_dims(rng, inputs[0])
        kept = [1 if dim in dims else size for dim, size in enumerate(shape)]
        tensors = inputs + [laid_out(torch.zeros(size), order) for size in (kept, kept, shape)]
        chains = [
            chain_of(
                shape,
                dims,
                tensors,
                2,
                1,
                [
                    (program_for(AMAX, F32), (x,), (greatest,), "fold"),
                    (program, (x, greatest, at), (shifted,), "map"),
                    (total(lambda d: d, F32), (shifted,), (y,), "fold"),
                ],
            )
            for program in (stored, with_offsets(stored, 2))
        ]
        expected = [guarded(tensors[y])]
        torch.set_num_threads(rng.choice([1, 2, 3]))
        REFERENCE.prepare_chain(chains[0])(inputs, expected)
        cpu.prepare_chain(chains[1])([inputs[x], unread], [tensors[y]])
        assert_same_bits([tensors[y]], expected, (shape, dims, order))

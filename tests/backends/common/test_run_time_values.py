"""Parameters, sizes and offsets are arguments of a device's kernel, on each of the emulators."""

import math
import random
from dataclasses import replace

import pytest
import torch

from helpers import assert_same_bits, values
from patterns import relaid
from reduce_backends.ascend.sim import ModelBackend
from reduce_backends.cuda.sim import CudaSimBackend
from reduce_backends.musa.sim import EmulatorBackend
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime._runtime import launch as launch_module
from reduce_runtime.plugin import Chain, Groups, Launch, Link, Temporary
from run_time_values import ALONE, I64, MIXED, NOTHING, SALTED, SHIFTED, VALUES

REFERENCE = ReferenceBackend()


@pytest.fixture(params=[CudaSimBackend, EmulatorBackend, ModelBackend], ids=lambda b: b.name)
def backend(request, monkeypatch):
    """`backend.loads` lists the kernels that it asks its compiler for, and `plans` the plans."""
    if request.param is CudaSimBackend and (why := CudaSimBackend().probe()):
        pytest.skip(why)
    backend = request.param()
    backend.loads, backend.plans = [], []

    def counting(function, calls):
        return lambda *arguments: calls.append(arguments[0]) or function(*arguments)

    monkeypatch.setattr(backend, "load", counting(backend.load, backend.loads))
    monkeypatch.setattr(
        launch_module, "make_plan", counting(launch_module.make_plan, backend.plans)
    )
    return backend


def results(shape):
    return [torch.zeros(shape, dtype=dtype) for dtype in SALTED.outputs]


def check_values(backend, prepare, inputs, outputs, *arguments, values=VALUES):
    """`prepare(backend, params)` is called once, and its kernel then given each of the values."""
    expected = []
    for params in values:
        prepare(REFERENCE, params)(inputs, outputs, *arguments)
        expected.append([output.clone() for output in outputs])
    kernel = prepare(backend, values[0])
    kernel(inputs, outputs, *arguments)
    assert backend.loads
    backend.loads.clear()
    backend.plans.clear()
    for params, wanted in [*zip(values[1:], expected[1:], strict=True), ((), expected[0])]:
        kernel(inputs, outputs, *arguments, *params)
        assert_same_bits(outputs, wanted, params)
    assert (backend.loads, backend.plans) == ([], [])


def test_a_split_launch_takes_new_parameters(backend):
    x, outputs = values((300 if backend.name == "cuda-sim" else 9000,), I64), results(())
    launch = Launch.over(SALTED, [x], outputs, [0])
    assert backend.split(replace(launch, params=VALUES[0])).blocks > 1
    check_values(backend, lambda b, params: b.prepare(replace(launch, params=params)), [x], outputs)


def test_each_link_of_a_chain_takes_its_own_parameters(backend):
    x, y, (total, real) = values((3, 8), I64), values((3, 8), I64), results((3, 1))
    first = Launch.over(SALTED, [x], [total, real], [1])
    second = Launch.over(SHIFTED, [x, total.expand(3, 8)], [y], [])

    def prepare(backend, params):
        links = (
            Link(replace(first, params=params[:4]), (0,), (3, 1)),
            Link(replace(second, params=params[4:]), (0, 3), (2,)),
        )
        return backend.prepare_chain(Chain((3, 8), (1,), links, 1, 2, (Temporary(I64, 3),)))

    both = [(*params, ~params[0]) for params in VALUES]
    check_values(backend, prepare, [x], [real, y], values=both)


@pytest.mark.parametrize("length", [5, 150], ids=["one block", "several"])
def test_a_scan_takes_new_parameters(backend, length):
    x, outputs = values((length,), I64), results((length,))
    launch = replace(Launch.over(SALTED, [x], outputs, [0]), output_strides=((1,), (1,)))

    def prepare(backend, params):
        return backend.prepare_scan(replace(launch, params=params), False)

    check_values(backend, prepare, [x], outputs, (), 0, values=VALUES[1:3])


@pytest.mark.parametrize("keys", [[True, False, True, True], [1, 0, 1, 0]], ids=["mask", "keys"])
def test_groups_take_new_parameters(backend, keys):
    x, keys = values((4,), I64), torch.tensor(keys)
    size = 1 if keys.dtype == torch.bool else 2
    outputs = results((size,))
    launch = replace(Launch.over(SALTED, [x], outputs, [0]), output_strides=((size - 1,),) * 2)

    def prepare(backend, params):
        return backend.prepare_groups(
            Groups(replace(launch, params=params), (1,), keys.dtype, size)
        )

    check_values(backend, prepare, [x, keys], outputs, values=VALUES[1:3])


def test_a_new_size_loads_no_other_kernel(backend):
    for rows, length in ((2, 400), (3, 420), (5, 508)):
        x, outputs = values((rows, length), I64), results((rows,))
        backend.prepare(Launch.over(SALTED, [x], outputs, [1], params=VALUES[0]))([x], outputs)
    assert all(kernel == backend.loads[0] for kernel in backend.loads)
    assert len(backend.loads) == (3 if backend.name == "cuda-sim" else 1)  # Triton's are kept later


def offsets(shape, strides):
    """What `arange(n).as_strided(shape, strides)` holds, for any n."""
    steps = torch.meshgrid([torch.arange(size) for size in shape], indexing="ij")
    return sum(step * stride for step, stride in zip(steps, strides, strict=True))


@pytest.mark.parametrize(
    "shape", [(1,), (1027,), (5, 3), (3, 301), (16, 24), (3, 1, 7, 5)], ids=str
)
def test_offsets_are_those_of_a_stored_arange(backend, shape):
    rng = random.Random(len(shape) + shape[0])
    for _ in range(3):
        # Permuted, padded or broadcast, each in its own way.
        layouts = [[n if rng.random() < 0.8 else 1 for n in shape] for _ in range(2)]
        x, j = (relaid(rng, values(sizes).expand(shape)) for sizes in layouts)
        i = torch.arange(math.prod(shape)).view(shape)
        j = torch.arange(10**4).as_strided(shape, j.stride())
        outputs = [relaid(rng, y) for y in results(shape)]
        backend.prepare(Launch.over(MIXED, [i, x, j], outputs, []))([NOTHING, x, NOTHING], outputs)
        assert_same_bits(outputs, [i * 1000003 + j, x + x], (x.stride(), j.stride()))


@pytest.mark.parametrize("shape", [(9, 70), (2, 4100)], ids=["short rows", "long rows"])
@pytest.mark.parametrize("strides", [(70, 1), (2**32 - 3, 2**32 - 1), (1, 2**50 + 3), (0, 0)])
def test_offsets_alone_and_past_32_bits(backend, strides, shape):
    y = torch.zeros(shape, dtype=I64)
    launch = replace(Launch.over(ALONE, [y], [y], []), input_strides=(strides,))
    backend.prepare(launch)([NOTHING], [y])
    assert torch.equal(y, offsets(y.shape, strides))


@pytest.mark.parametrize("shape", [(3, 7), (2, 100)], ids=["one step", "sweeps"])
def test_offsets_in_a_link_of_a_chain(backend, shape):
    x, y, (total, real) = values(shape, I64), values(shape, I64), results((shape[0], 1))
    first = Launch.over(SALTED, [x], [total, real], [1], params=VALUES[0])
    index = torch.arange(x.numel()).view(shape[::-1]).T
    second = Launch.over(SHIFTED, [index, total.expand(shape)], [y], [], params=(5,))
    second = replace(second, program=replace(SHIFTED, offset_inputs=(0,)))
    links = Link(first, (0,), (2, 3)), Link(second, (1, 2), (4,))
    backend.prepare_chain(Chain(shape, (1,), links, 2, 3))([x, NOTHING], [total, real, y])
    assert total.all()
    assert torch.equal(y, index - total + 5)

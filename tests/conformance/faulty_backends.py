"""A plugin of backends that each get one thing wrong: the reference, with a part replaced."""

import contextlib
import ctypes
import math
import time
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

import reduce_runtime as rr
from reduce_conformance import reference
from reduce_runtime.plugin import Backend, Limits, Node, Op, Type, hookimpl

BACKENDS = []
OPERATIONS = dict(reference._OPERATIONS)


def run(launch, inputs, outputs):
    reference.ReferenceBackend().prepare(launch)(inputs, outputs)


def backend(name, kernel=run, **members):
    members = {"api_version": 1, "device_type": "cpu", "kind": "emulation"} | members
    members["prepare"] = lambda self, launch: lambda ins, outs: kernel(launch, ins, outs)
    BACKENDS.append(type("Faulty", (Backend,), members | {"name": name})())


def faulty(kernel):
    backend(kernel.__name__.replace("_", "-"), kernel)


def with_operations(name, **replaced):
    def kernel(launch, inputs, outputs):
        with mock.patch.dict(reference._OPERATIONS, {Op[k]: f for k, f in replaced.items()}):
            run(launch, inputs, outputs)

    backend(name, kernel)


def with_total(name, total, types=(Type.F32, Type.F64), dtypes=None):
    """Only plain sums go wrong, as in a backend with a fast path for them."""

    def reduce(launch, rows, encoded):
        program = launch.program
        params = list(map(reference._constant, encoded, program.params))
        (terms,) = reference.evaluate(program.lift, *rows, None, *params)
        sums = total(np.broadcast_to(terms, rows[0].shape)).astype(terms.dtype)
        return reference.evaluate(program.finish, sums, np.array([launch.count]), *params)

    def kernel(launch, inputs, outputs):
        program = launch.program
        applies = program.simple == (Op.ADD,) and program.state[0] in types
        applies = applies and (dtypes is None or program.inputs[0] in dtypes)
        with (
            mock.patch.object(reference, "_reduce", reduce) if applies else contextlib.nullcontext()
        ):
            run(launch, inputs, outputs)

    backend(name, kernel)


def tree(x):
    while x.shape[1] > 1:
        x = np.concatenate([x[:, 0:-1:2] + x[:, 1::2], x[:, x.shape[1] // 2 * 2 :]], axis=1)
    return x


def folded(x):
    while x.shape[1] > 1:
        half = (x.shape[1] + 1) // 2
        x = np.concatenate([x[:, : x.shape[1] - half] + x[:, half:], x[:, -half:half]], axis=1)
    return x


def in_sequence(x):
    return np.add.accumulate(x, axis=1)[:, -1:]


def by_core(x):
    """Like a real thread pool, it leaves short rows whole."""
    if x.shape[1] < 32768:
        return tree(x)
    return tree(np.hstack([tree(part) for part in np.array_split(x, torch.get_num_threads(), 1)]))


with_total("left-to-right", in_sequence)
with_total("float16-in-sequence", in_sequence, dtypes=[torch.float16])
with_total("bfloat16-in-sequence", in_sequence, dtypes=[torch.bfloat16])
with_total("folded-halves", folded)
with_total("split-by-core", by_core)
with_total("tiled-by-batch", lambda x: tree(x) if len(x) > 1 else folded(x))
with_total("half-accumulator", lambda x: tree(x.astype(np.float16)), dtypes=[torch.float16])
with_total("integers-through-float", lambda x: tree(x.astype(np.float64)), [Type.I64])


class Product(np.ndarray):
    unrounded = None


def multiply(a, b):
    product = np.multiply(a, b).view(Product)
    if product.dtype == np.float32:
        product.unrounded = np.asarray(a, np.float64) * np.asarray(b)
    return product


def fused_add(a, b):
    if getattr(a, "unrounded", None) is None:
        return np.asarray(np.add(a, b))
    return (a.unrounded + np.asarray(b)).astype(np.float32)


def flushing(operation):
    def flush(x):
        return np.where(abs(x) < np.finfo(x.dtype).tiny, x * 0, x) if x.dtype.kind == "f" else x

    return lambda a, b: flush(operation(flush(a), flush(b)))


with_operations("fused-multiply-add", MUL=multiply, ADD=fused_add)
with_operations("flushed-subnormals", ADD=flushing(np.add), MUL=flushing(np.multiply))
with_operations(
    "dropped-nan",
    MAX=lambda a, b: np.where(a != a, b, np.where(b != b, a, OPERATIONS[Op.MAX](a, b))),
)
with_operations(
    "reciprocal-divide", DIV=lambda a, b: np.where(np.isfinite(1 / b), a * (1 / b), a / b)
)


@faulty
def finite_identity(launch, inputs, outputs):
    if launch.program.simple == (Op.MAX,) and inputs[0].dtype == torch.float32:
        inputs = [inputs[0].clamp(min=torch.finfo(torch.float32).min), *inputs[1:]]
    run(launch, inputs, outputs)


@faulty
def last_tie(launch, inputs, outputs):
    program = launch.program
    if program.uses_index:
        nodes = [Node(Op.LT, n.type, n.args) if n.op is Op.LE else n for n in program.combine.nodes]
        program = replace(program, combine=replace(program.combine, nodes=tuple(nodes)))
    run(replace(launch, program=program), inputs, outputs)


@faulty
def ignored_out_strides(launch, inputs, outputs):
    run(launch, inputs, [x.as_strided((x.numel(),), (1,)).view(x.shape) for x in outputs])


def neighbour(x):
    """The element after the last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.element_size()


@faulty
def read_past_the_end(launch, inputs, outputs):
    """It masks an odd tail by multiplying with zero, which any finite neighbour survives."""
    run(launch, inputs, outputs)
    x = inputs[0]
    adds = launch.program.simple == (Op.ADD,) and x.dtype == outputs[0].dtype == torch.float32
    if adds and launch.length % 2 and x.storage_offset():
        beyond = ctypes.c_float.from_address(neighbour(x)).value
        outputs[0][(-1,) * outputs[0].dim()] += 0 * beyond


@faulty
def discarded_read(launch, inputs, outputs):
    ctypes.string_at(neighbour(inputs[0]), 1)
    run(launch, inputs, outputs)


@faulty
def write_past_the_end(launch, inputs, outputs):
    run(launch, inputs, outputs)
    ctypes.memset(neighbour(outputs[0]), 0, 1)


@faulty
def scratch_in_the_input(launch, inputs, outputs):
    run(launch, inputs, outputs)
    ctypes.memset(inputs[0].data_ptr(), 0x55, 1)


@faulty
def zeros_unwritten(launch, inputs, outputs):
    results = [torch.empty_like(output) for output in outputs]
    run(launch, inputs, results)
    for output, result in zip(outputs, results, strict=True):
        if result.count_nonzero():
            output.copy_(result)


@faulty
def true_as_255(launch, inputs, outputs):
    run(launch, inputs, outputs)
    if outputs[0].dtype == torch.bool:
        outputs[0].view(torch.uint8).mul_(255)


@faulty
def narrow_offsets(launch, inputs, outputs):
    def load(x):
        width = x.element_size()
        starts = [
            x.storage_offset() + n * x.stride(0) * width % 2**32 // width for n in range(len(x))
        ]
        return torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], start) for start in starts])

    run(launch, [load(x) if x.dim() > 1 else x for x in inputs], outputs)


@faulty
def crashing(launch, inputs, outputs):
    if 5 <= launch.length <= 7:
        ctypes.string_at(0)
    run(launch, inputs, outputs)


@faulty
def hanging(launch, inputs, outputs):
    if launch.length == 7:
        time.sleep(3600)
    run(launch, inputs, outputs)


@faulty
def raising(launch, inputs, outputs):
    raise rr.BackendError("<script>[bold]the compiler said no")


@faulty
def falling_back(launch, inputs, outputs):
    warnings.warn("this ran on the CPU", rr.FallbackWarning, stacklevel=1)
    run(launch, inputs, outputs)


SCRATCH, FIRST_INPUTS, FIRST_OUTPUTS, FIRST_PARAMS, RESULTS, SEEN = {}, {}, {}, {}, {}, set()


@faulty
def shared_scratch(launch, inputs, outputs):
    scratch = SCRATCH.setdefault(launch, [torch.empty_like(output) for output in outputs])
    run(launch, inputs, scratch)
    for output, result in zip(outputs, scratch, strict=True):
        output.copy_(result)


@faulty
def first_inputs(launch, inputs, outputs):
    run(launch, FIRST_INPUTS.setdefault(launch, inputs), outputs)


@faulty
def first_outputs(launch, inputs, outputs):
    run(launch, inputs, FIRST_OUTPUTS.setdefault(launch, outputs))


@faulty
def baked_parameters(launch, inputs, outputs):
    params = FIRST_PARAMS.setdefault(launch.program, launch.params)
    run(replace(launch, params=params), inputs, outputs)


@faulty
def results_by_address(launch, inputs, outputs):
    key = launch, inputs[0].data_ptr()
    if key not in RESULTS:
        RESULTS[key] = inputs, [torch.empty_like(output) for output in outputs]
        run(launch, *RESULTS[key])
    for output, result in zip(outputs, RESULTS[key][1], strict=True):
        output.copy_(result)


@faulty
def upset_by_another_case(launch, inputs, outputs):
    run(launch, inputs, outputs)
    SEEN.add(launch.length)
    if launch.length == 33 and 7 in SEEN:
        outputs[0].fill_(math.pi)


def wrong_at_777(launch, inputs, outputs):
    run(launch, inputs, outputs)
    if launch.length == 778:
        outputs[0].fill_(math.pi)


backend("wrong-at-a-limit", wrong_at_777, limits=lambda self, device: Limits(1, 1, 1, (777,)))
backend("no-float64", types=frozenset(Type) - {Type.F64})
backend("no-divide", ops=frozenset(Op) - {Op.DIV})
backend("declining", unsupported=lambda self, program, device: "it is too tired")
backend("absent", probe=lambda self: "no such chip", device_type="xpu", kind="hardware")


@hookimpl
def reduce_runtime_backends():
    return BACKENDS

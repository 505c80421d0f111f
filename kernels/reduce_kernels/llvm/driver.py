"""The entry of every CPU launch: phases of tasks, dealt to torch's threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from llvmlite import ir

from reduce_kernels.llvm.builder import I8, I32, I64, WORD, Code, Int, Module, Record, size_of
from reduce_kernels.llvm.staging import enter_tile
from reduce_kernels.llvm.table import Table
from reduce_kernels.llvm.target import Variant
from reduce_kernels.llvm.transposed import prefold, prefold_tasks
from reduce_kernels.llvm.tree import next_block, reduce_range
from reduce_kernels.llvm.worker import Frame, Place, Worker

_DEFAULT_MXCSR = 0x1F80


def build(variant: Variant) -> ir.Module:
    """The module that exports `entry`."""
    module = Module(variant)
    module.define(entry, exported=True)
    return module.ir


def entry(code: Code, _self: Int, arguments: Int, count: Int) -> Int:
    """METH_FASTCALL: `entry(table, workspace, origin, position, missing, *addresses) -> status`.

    Through ctypes, passing these few integers took a third as long as all of torch's small sum.
    """
    numbers = code.allocate(count * WORD)
    with code.loop(count * WORD, WORD) as at:
        code.store(numbers + at, code.call("PyLong_AsVoidPtr", code.load(arguments + at)))
    thread = code.call("PyEval_SaveThread")
    status = code.call(run, *(code.load(numbers + WORD * k) for k in range(5)), numbers + WORD * 5)
    code.call("PyEval_RestoreThread", thread)
    return code.call("PyLong_FromLong", status)


def run(
    code: Code, at: Int, workspace: Int, origin: Int, position: Int, missing: Int, addresses: Int
) -> Int:
    """Returns 0, or the status with which torch's pool failed."""
    table, frame = Record(Table, at), Record(Frame, code.allocate(size_of(Frame)))
    frame.table, frame.workspace = at, workspace
    frame.addresses, frame.origin, frame.position = addresses, origin, position
    frame.short, frame.stop = missing // table.slice, position + table.length - missing

    def phase(task: Callable[..., None], tasks: Int) -> None:
        address = Int(code, code.builder.ptrtoint(code.module.define(task), I64))
        status = code.call(deal, frame.at, address, tasks)
        with code.when(status != 0):
            code.leave(status)

    if code.module.variant.transposed:
        with code.when(table.prefold != 0):
            phase(prefold, prefold_tasks(table))
    with code.when(table.block != 0):
        cuts, start, stop = code.var(0), code.var(position), frame.stop
        with code.while_(lambda: start < stop):
            code.store(frame.workspace + table.cuts_at + WORD * cuts, start)
            start.set(start + next_block(code, start, stop, table.block))
            cuts.set(cuts + 1)
        frame.cuts = cuts
        phase(split_task, table.tiles * cuts)
    phase(tile_task, table.tiles)
    return Int(code, I64(0))


def deal(code: Code, at: Int, task: Int, tasks: Int) -> Int:
    frame = Record(Frame, at)
    table = Record(Table, frame.table)
    frame.task, frame.tasks, frame.taken = task, tasks, 0
    workers = code.min(table.workers, tasks)
    with code.when(workers == 1):
        code.leave(code.call(work, 0, 1, at))
    callback = Int(code, code.builder.ptrtoint(code.module.define(work), I64))
    return code.call(table.parallel_for, 0, workers, 1, callback, at) & 0xFFFFFFFF


def work(code: Code, worker: Int, _end: Int, at: Int) -> None:
    """Take tasks until none is left, so that a thread that starts late holds no one up."""
    frame = Record(Frame, at)
    table = Record(Table, frame.table)
    place = Record(Place, frame.workspace + worker * table.worker_bytes)
    place.table, place.frame = table.at, at
    tasks, first = frame.tasks, code.var(0)
    grain = tasks // (table.workers * 32) + 1
    counter = code.pointer(at + WORD * Frame._fields.index("taken"), I64)

    def take() -> Int:
        first.set(Int(code, code.builder.atomic_rmw("add", counter, grain.ir, "monotonic")))
        return first < tasks

    with (
        _ieee_arithmetic(code),
        code.while_(take),
        code.loop(code.min(first + grain, tasks), start=first) as task,
    ):
        code.call(frame.task, place.at, task)


@contextlib.contextmanager
def _ieee_arithmetic(code: Code) -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever this thread was set to."""
    target, void = code.module.variant.target, ir.VoidType()
    if target.is_x86:
        saved, wanted = code.allocate(WORD), code.allocate(WORD)
        code.write(wanted, I32(_DEFAULT_MXCSR))
        code.intrinsic("llvm.x86.sse.stmxcsr", void, code.pointer(saved, I8))
        code.intrinsic("llvm.x86.sse.ldmxcsr", void, code.pointer(wanted, I8))
        yield
        code.intrinsic("llvm.x86.sse.ldmxcsr", void, code.pointer(saved, I8))
    else:
        control = code.intrinsic("llvm.aarch64.get.fpcr", I64)
        code.intrinsic("llvm.aarch64.set.fpcr", void, I64(0))
        yield
        code.intrinsic("llvm.aarch64.set.fpcr", void, control)


def _scratch(w: Worker, tile: Int) -> Int:
    return w.frame.workspace + w.table.scratch_at + tile * w.frame.cuts * w.table.slot_bytes


def split_task(code: Code, place: Int, task: Int) -> None:
    """One block of one tile, into scratch."""
    w = Worker(code, place)
    tile, cut = task // w.frame.cuts, task % w.frame.cuts
    start = code.load(w.frame.workspace + w.table.cuts_at + WORD * cut)
    size = next_block(code, start, w.frame.stop, w.table.block)
    code.call(enter_tile, place, tile)
    target = _scratch(w, tile) + cut * w.table.slot_bytes
    code.call(reduce_range, place, start, start + size, target, 0)


def tile_task(code: Code, place: Int, tile: Int) -> None:
    """One tile, into the outputs: from its blocks in scratch, or else from the inputs."""
    w = Worker(code, place)
    start, scratch = w.frame.position, code.select(w.table.block != 0, _scratch(w, tile), 0)
    code.call(enter_tile, place, tile)
    code.call(reduce_range, place, start, w.frame.stop, 0, scratch)

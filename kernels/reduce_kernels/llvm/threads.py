"""Dealing tasks to torch's threads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from reduce_kernels.llvm.builder import CACHE_LINE, I8, I32, I64, WORD, Code, Int, Number

_DEFAULT_MXCSR = 0x1F80
_MXCSR_FLAGS = 0x3F
#: The flags for overflow and underflow, on x86 and on Arm.
_MXCSR_RANGE, _FPSR_RANGE = 0x18, 0x0C
#: The symbol of a word that the host provides.
RANGE_ERRORS = "reduce_range_errors"


def deal(
    code: Code, task: Callable[..., Any], tasks: Number, workers: Number, *words: Number
) -> None:
    """Run `task(code, worker, number, *words)` for each number below `tasks`, which is not 0.

    No two threads have the same `worker`, which is below `workers`. If the pool fails, the
    calling function returns its status.
    """

    def unpack(code: Code, context: Int, worker: Int, number: Int) -> None:
        code.call(task, worker, number, *(code.load(context, k) for k in range(len(words))))

    unpack.__name__ = f"unpack_{task.__name__}"
    status = code.call(_deal, code.address_of(unpack), code.stored(*words), tasks, workers)
    with code.when(status != 0):
        code.leave(status)


def _deal(code: Code, task: Int, context: Int, tasks: Int, most: Int) -> Int:
    workers = code.min(most, tasks)
    with code.when(workers == 1):
        with code.loop(tasks) as number:
            code.call(task, context, 0, number)
        code.leave()
    counters = code.allocate(CACHE_LINE * (workers + 1)) + CACHE_LINE
    with code.loop(workers) as worker:
        code.store(counters + CACHE_LINE * worker, tasks * worker // workers)
    shared = code.stored(task, context, tasks, workers, counters)
    status = code.call("torch_parallel_for", 0, workers, 1, code.address_of(_work), shared)
    return status & 0xFFFFFFFF


def _work(code: Code, worker: Int, _end: Int, shared: Int) -> None:
    """Take the tasks of this worker's share, and then those that are left of the others'.

    So a repeated call finds its data in the same core's cache, and yet a thread that starts late
    holds no one up. `counters` has a cache line for each worker, with the next task of its share.
    """
    task, context, tasks, workers, counters = (code.load(shared, k) for k in range(5))
    first, grain = code.var(0), tasks // (workers * 32) + 1
    with ieee_arithmetic(code), code.loop(workers) as turn:
        owner = (worker + turn) % workers
        counter = code.pointer(counters + CACHE_LINE * owner, I64)
        end = tasks * (owner + 1) // workers

        def take() -> Int:
            first.set(Int(code, code.builder.atomic_rmw("add", counter, grain.ir, "monotonic")))
            return first < end

        with code.while_(take), code.loop(code.min(first + grain, end), start=first) as number:
            code.call(task, context, worker, number)


@contextlib.contextmanager
def ieee_arithmetic(code: Code) -> Iterator[None]:
    """Round to nearest and keep subnormals, whatever this thread was set to.

    If any operation overflows or underflows, the word `RANGE_ERRORS` grows. The processor keeps
    flags for both, so watching costs nothing for each element.
    """
    void = ir.VoidType()
    if code.module.target.is_x86:
        word = code.allocate(WORD)

        def read() -> Int:
            code.intrinsic("llvm.x86.sse.stmxcsr", void, code.pointer(word, I8))
            return Int(code, code.builder.zext(code.read(word, I32), I64))

        def write(value: Number) -> None:
            code.store(word, value)
            code.intrinsic("llvm.x86.sse.ldmxcsr", void, code.pointer(word, I8))

        before = read()
        unusual = (before & (_MXCSR_RANGE | ~_MXCSR_FLAGS)) != _DEFAULT_MXCSR
        with code.when(unusual):
            write(_DEFAULT_MXCSR)
        yield
        left_range = read() & _MXCSR_RANGE != 0
        with code.when(unusual | left_range):
            write(before)
    else:
        saved = {r: code.intrinsic(f"llvm.aarch64.get.{r}", I64) for r in ("fpcr", "fpsr")}
        for register in saved:
            code.intrinsic(f"llvm.aarch64.set.{register}", void, I64(0))
        yield
        left_range = Int(code, code.intrinsic("llvm.aarch64.get.fpsr", I64)) & _FPSR_RANGE != 0
        for register, value in saved.items():
            code.intrinsic(f"llvm.aarch64.set.{register}", void, value)
    with code.when(left_range):
        module = code.module.ir
        errors = module.globals.get(RANGE_ERRORS) or ir.GlobalVariable(module, I64, RANGE_ERRORS)
        code.builder.atomic_rmw("add", errors, I64(1), "seq_cst")

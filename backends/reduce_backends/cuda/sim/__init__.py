"""`cuda-sim`: the GPU's kernel and host code on CPU tensors, under Triton's interpreter.

That runs in a process of its own, interpreter.py. This end starts it and serves its memory.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from reduce_backends.common.stages import Run
from reduce_backends.cuda.backend import TritonBackend, triton_missing
from reduce_backends.cuda.job import Job
from reduce_backends.cuda.tiling import TINY, Gpu
from reduce_kernels.triton import _private
from reduce_kernels.triton.variant import Variant
from reduce_runtime.plugin import Kernel, Launch, Limits, Tensors

# The interpreter's cost is per operation, not per element, so larger inputs get a real GPU's tiles.
_MOST_ELEMENTS_FOR_TINY = 320
# Run by its path: importing it from this package would import torch, which takes seconds.
_SCRIPT = Path(__file__).with_name("interpreter.py")


class CudaSimBackend(TritonBackend):
    """In place of a stream, its grids are handed the memory that they may touch."""

    name = "cuda-sim"
    device_type = "cpu"
    kind = "emulation"

    def probe(self) -> str | None:
        return triton_missing()

    def limits(self, device: torch.device) -> Limits:
        return TINY.limits

    def describe(self, device: torch.device) -> dict[str, str]:
        return {"device": "Triton's interpreter", "triton": _private.version()}

    def gpu(self, launch: Launch) -> Gpu:
        tiny = launch.length * launch.plan.outputs <= _MOST_ELEMENTS_FOR_TINY
        return TINY if tiny else Gpu(multiprocessors=1)

    def load(self, variant: Variant, device: torch.device) -> tuple[Any, tuple[Any, ...]]:
        def launcher(programs: int, y: int, z: int, memory: Memory, *arguments: Any) -> None:
            process.run((variant, programs, arguments[:-1]), memory)

        return launcher, ()

    def allocate(self, size: int, device: torch.device, stream: Memory) -> torch.Tensor:
        return stream.allocate(size)

    def bind(self, run: Run, job: Job) -> Kernel:
        return lambda inputs, outputs, *params: run(
            inputs, outputs, Memory(job, inputs, outputs), params
        )


class Memory:
    """What one call may touch: the bytes from each operand's first element to its last."""

    def __init__(self, job: Job, inputs: Tensors, outputs: Tensors) -> None:
        spans = []
        for k, tensor in enumerate((*inputs, *outputs)):
            last = sum((axis.size - 1) * axis.strides[k] for axis in job.kept + job.reduced)
            spans.append(
                (tensor.data_ptr(), (last + 1) * job.itemsizes[k] * (k not in job.computed))
            )
        self._readable, self._writable = spans[: len(inputs)], spans[len(inputs) :]
        self._scratch: list[torch.Tensor] = []

    def allocate(self, size: int) -> torch.Tensor:
        """Poisoned, so that a state that no program wrote shows."""
        self._scratch.append(scratch := torch.full((size,), 0x7B, dtype=torch.uint8, device="cpu"))
        self._readable.append((scratch.data_ptr(), size))
        self._writable.append((scratch.data_ptr(), size))
        return scratch

    def read(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        elements, indices = _locate("load", addresses, dtype, self._readable)
        return elements[indices]

    def write(self, addresses: np.ndarray, values: np.ndarray) -> None:
        elements, indices = _locate("store", addresses, values.dtype, self._writable)
        elements[indices] = values


def _locate(
    access: str, addresses: np.ndarray, dtype: np.dtype, spans: list[tuple[int, int]]
) -> tuple[np.ndarray, np.ndarray]:
    if not addresses.size:
        return np.empty(0, dtype), addresses
    low, high = int(addresses.min()), int(addresses.max()) + dtype.itemsize
    if not any(first <= low and high <= first + size for first, size in spans):
        raise RuntimeError(f"cuda-sim: a {access} of {low:#x} to {high:#x} is outside its tensor")
    elements = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
    return elements.view(dtype), (addresses - np.uint64(low)) // np.uint64(dtype.itemsize)


class _Interpreter:
    """The process of interpreter.py, started when it is first needed."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def _forget(self) -> None:
        self.lock, self.busy = threading.RLock(), False
        self.worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever the program's default timeout
        theirs.setblocking(True)
        with theirs:
            child = subprocess.Popen(
                [sys.executable, _SCRIPT, str(theirs.fileno())],
                env={
                    **os.environ,
                    "TRITON_INTERPRET": "1",
                    "PYTHONPATH": os.pathsep.join(sys.path),
                },
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        return child, Connection(ours.detach())

    def _stop(self) -> None:
        if self.worker:
            (child, connection), self.worker = self.worker, None
            child.kill()
            child.wait()
            connection.close()

    def run(self, request: tuple[Variant, int, tuple[Any, ...]], memory: Memory) -> None:
        with self.lock:
            if self.busy:  # a signal handler has called us in the middle of a kernel
                spare = _Interpreter()
                spare.run(request, memory)
                return spare._stop()
            try:
                self.busy = True
                self.worker = self.worker or self._start()
                _converse(self.worker[1], request, memory)
            except BaseException as error:
                self._stop()  # it may be in the middle of a kernel
                if isinstance(error, (EOFError, ConnectionError)):
                    raise RuntimeError("cuda-sim: Triton's interpreter exited") from error
                raise
            finally:
                self.busy = False


def _converse(worker: Connection, request: tuple[Any, ...], memory: Memory) -> None:
    worker.send(request)
    while True:
        match worker.recv():
            case ("load", addresses, dtype):
                worker.send(memory.read(addresses, dtype))
            case ("store", addresses, values):
                memory.write(addresses, values)
            case ("failed", text):
                raise RuntimeError(f"cuda-sim: the kernel failed:\n{text}")
            case _:
                return


process = _Interpreter()

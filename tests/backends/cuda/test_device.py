"""The real `cuda` backend, through Triton's own launcher, on a stand-in for the driver.

What is launched is the compiled PTX, run by `ptx_machine` on CPU tensors.
"""

import contextlib
import ctypes
import ctypes.util
import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import definitions
import ptx_machine
import reduce_runtime as rr
import sass
from cuda_launches import PAIRS, WITNESS, assert_like_reference, launch_of, using, with_gradients
from helpers import assert_same_bits, values
from reduce_backends.cuda import device as module
from reduce_backends.cuda.device import CudaBackend
from reduce_backends.cuda.sim import Memory
from reduce_kernels.triton import _private
from reduce_runtime.plugin import Launch, Unsupported, program_for
from run_time_values import ALONE, MIXED, NOTHING, SALTED, VALUES

triton = pytest.importorskip("triton", minversion="3.6")

CAPABILITIES = [(9, 0), (8, 0), (7, 5)]
SUM = program_for(definitions.SUM, torch.float32)
_HOOK = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *[ctypes.c_uint] * 3,
    *[ctypes.c_void_p] * 2,
    ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)),
)


class Machine(CudaBackend):
    """Three GPUs, each with a current stream. Only the allocator is not the backend's own.

    It also takes CPU tensors, as if they were on the first GPU.
    """

    name, device_type, reason = "cuda-machine", None, None

    def __init__(self):
        self.current, self.streams = 0, [0x7F0000001000, 0x7F0000002000]
        self.compiled, self.launches, self.status = [], [], 0

    @contextlib.contextmanager
    def switch(self, index):
        before, self.current = self.current, index or 0
        try:
            yield
        finally:
            self.current = before

    def allocate(self, size, device, stream):
        assert (device.index or 0, stream) == (self.current, self.streams[self.current])
        return self.memory.allocate(size)

    def bind(self, run, job):
        kernel = super().bind(run, job)

        def watched(inputs, outputs, *params):
            self.memory = Memory(job, inputs, outputs)
            kernel(inputs, outputs, *params)

        return watched

    def launched(self, programs, threads, shared_bytes, stream, function, arguments):
        compiled, loaded_on = next(
            entry for entry in self.compiled if entry[0].function == function
        )
        kernel = ptx_machine.Kernel(compiled.asm["ptx"])
        assert (threads, loaded_on) == (kernel.threads, self.current)
        numbers = [arguments[k][0] for k in range(len(kernel.parameters))]
        kernel.run(programs, numbers, shared_bytes, self.memory)
        self.launches.append((self.current, stream, compiled.metadata.target.arch))
        return self.status

    def check(self, program, inputs, dims, index=0, **options):
        launch, outputs = launch_of(program, inputs, dims, **options)
        self.launches = []
        kernel = self.prepare(replace(launch, device=torch.device("cuda", index)))
        assert_like_reference(kernel, launch, inputs, outputs)
        return self.launches


def forget_devices():
    for cache in (module._capability, module._gpu, module._load, module._newer_assembler):
        cache.cache_clear()


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    if torch.cuda.is_available() or ctypes.util.find_library("cuda"):
        pytest.skip("NVIDIA's driver is installed; `make gpu-check` tests with that")
    from triton.backends.nvidia import driver

    from reduce_kernels.triton import build

    folder, machine = tmp_path_factory.mktemp("driver"), Machine()
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{driver.include_dirs[0]}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    hook = _HOOK(machine.launched)
    machine.driver = ctypes.CDLL(str(library))
    pointer = ctypes.c_void_p.in_dll(machine.driver, "launch_hook")
    pointer.value = ctypes.cast(hook, ctypes.c_void_p).value

    def properties(device):
        major, minor = CAPABILITIES[device.index or 0]
        return SimpleNamespace(name="H100", major=major, minor=minor, multi_processor_count=132)

    def stream(index):
        return machine.streams[index or 0]

    def compile_variant(*arguments, compile=build.compile_variant):
        machine.compiled.append((compile(*arguments), machine.current))
        return machine.compiled[-1][0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_LIBCUDA_PATH", str(folder))
        patch.setenv("TRITON_CACHE_DIR", str(folder))
        patch.setattr(build, "compile_variant", compile_variant)
        patch.setattr(torch.cuda, "current_device", lambda: machine.current)
        patch.setattr(torch.cuda, "device", machine.switch)
        patch.setattr(torch.cuda, "get_device_properties", properties)
        patch.setattr(torch.cuda, "get_device_capability", CAPABILITIES.__getitem__)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", stream, raising=False)
        loading = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_LAZY)  # the stand-in has only the functions that are called
        patch.setattr(triton.runtime.driver, "_active", driver.CudaDriver())
        yield machine
        sys.setdlopenflags(loading)
        forget_devices()
        for compiled, _ in machine.compiled:
            compiled.module = None  # or Triton would look for a driver to unload it from
    pointer.value = None


def test_both_stages_run_on_the_current_stream_of_the_tensors_device(machine):
    x = values((3 * 4096 + 8,))
    assert machine.check(SUM, [x], [0]) == [(0, machine.streams[0], 90)] * 2
    assert machine.check(SUM, [x], [0], index=1) == [(1, machine.streams[1], 80)] * 2
    assert machine.current == 0


def test_a_prepared_kernel_follows_the_stream_and_the_alignment_of_each_call(machine):
    storage = values((5 * 64 + 1,))
    launch, outputs = launch_of(SUM, [storage[:-1].view(5, 64)], [1])
    kernel = machine.prepare(replace(launch, device=torch.device("cuda", 0)))
    for x in (storage[:-1].view(5, 64), storage[1:].view(5, 64)):
        machine.streams[0] += 16
        assert_like_reference(kernel, launch, [x], outputs)
        assert machine.launches[-1][1] == machine.streams[0]


def test_a_new_length_compiles_nothing(machine):
    machine.check(SUM, [values((2, 516))], [1])
    compiled = len(machine.compiled)
    for rows, length in ((3, 520), (9, 1000), (1, 1024)):
        machine.check(SUM, [values((rows, length))], [1])
    assert len(machine.compiled) == compiled


def test_one_compiled_kernel_takes_any_parameters(machine):
    x = values((2, 40), torch.int64)
    launch, outputs = launch_of(SALTED, [x], [1])
    kernel = machine.prepare(replace(launch, device=torch.device("cuda", 0)))
    compiled = len(machine.compiled)
    for params in VALUES:
        assert_like_reference(
            lambda *operands, params=params: kernel(*operands, *params),
            replace(launch, params=params),
            [x],
            outputs,
        )
    assert len(machine.compiled) == compiled + 1


@pytest.mark.parametrize("shape", [(16, 64), (3, 67)], ids=str)
def test_compiled_offsets(machine, shape):
    i = torch.arange(shape[0] * shape[1]).view(shape)
    j, x = i.view(shape[::-1]).T, values(shape)
    outputs, card = [torch.empty_like(i), torch.empty_like(x)], torch.device("cuda", 0)
    launch = replace(Launch.over(MIXED, [i, x, j], outputs, []), device=card)
    machine.prepare(launch)([NOTHING, x, NOTHING], outputs)
    assert_same_bits(outputs, [i * 1000003 + j, x + x])
    launch = replace(Launch.over(ALONE, [j], outputs[:1], []), device=card)
    machine.prepare(launch)([NOTHING], outputs[:1])
    assert torch.equal(outputs[0], j)


def test_a_failed_launch_raises_and_restores_the_device(machine, monkeypatch):
    monkeypatch.setattr(machine, "status", 1)
    with pytest.raises(RuntimeError, match="the stand-in refused"):
        machine.check(SUM, [values((3 * 4096 + 8,))], [0], index=1)
    assert machine.current == 0


@pytest.mark.parametrize(
    ("reduction", "dtype", "shape", "dims"),
    [
        pytest.param(WITNESS, torch.float32, (2, 2101 * 4), [1], marks=pytest.mark.slow),
        (WITNESS, torch.float32, (300, 36), [0]),
        (WITNESS, torch.float32, (7, 3, 13), [0, 2]),
        (definitions.SUM, torch.bfloat16, (700, 136), [0]),
        (definitions.SUM, torch.bfloat16, (8192 + 5,), [0]),
        (definitions.SUM, torch.bfloat16, (21, 333), [1]),
        (definitions.AMINMAX, torch.float16, (70, 24), [1]),
        (definitions.STD, torch.float64, (3, 11), [1]),
        (definitions.ANY, torch.bool, (2, 48), [0]),
    ],
    ids=str,
)
def test_compiled_ptx_gives_the_references_bits(machine, reduction, dtype, shape, dims):
    program = program_for(reduction, dtype)
    assert machine.check(program, [values(shape, dtype)], dims, index_base=2**40)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [20, 40])
def test_compiled_contraction(machine, rows):
    inputs = torch.broadcast_tensors(values((rows, 1, 19)), values((19, 36), seed=1).T)
    assert machine.check(program_for(PAIRS, torch.float32, torch.float32), inputs, [2])


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: with_gradients(lambda x: rr.softmax(x, 1), x), (2, 1500)),
        (lambda x: rr.map(lambda a, b: a * b, x, x[0]), (3, 1027)),
        (lambda x: rr.cumsum(x, 0), (300, 4)),
    ],
    ids=["chain", "map", "scan"],
)
def test_compiled_kernels_that_write_every_element(machine, function, shape):
    with using(machine):
        got = function(values(shape))
    assert_same_bits(got, function(values(shape)))


@pytest.mark.slow
def test_compiled_contraction_of_aligned_rows_that_end_inside_a_vector(machine):
    inputs = torch.broadcast_tensors(
        values((20, 1, 20))[..., :19], values((37, 20), seed=1)[:, :19]
    )
    assert machine.check(program_for(PAIRS, torch.float32, torch.float32), inputs, [2])


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [(0, 1), (3, 40)], ids=["ranges", "order"])
def test_compiled_slices(machine, hidden):
    query, key = values((2, 3, 8)).tanh(), values((2, 70, 8), seed=1).tanh()
    mask = torch.arange(70) >= torch.tensor([2, 33]).view(2, 1, 1)
    mask[..., hidden] = False
    before = len(machine.compiled)
    with using(machine):
        got = rr.functional.scaled_dot_product_attention(query, key, key, mask)
    assert_same_bits(got, rr.functional.scaled_dot_product_attention(query, key, key, mask))
    assert len(machine.compiled) >= before + 2
    for compiled, _ in machine.compiled[before:]:
        assert "STACK:0 " in sass.dump(compiled, "-res-usage")


@contextlib.contextmanager
def driver_with(machine, name, value):
    variable = ctypes.c_int.in_dll(machine.driver, name)
    before, variable.value = variable.value, value
    forget_devices()
    try:
        yield
    finally:
        variable.value = before
        forget_devices()


def test_a_kernel_that_the_driver_rejects_is_unsupported_and_writes_nothing(machine):
    with driver_with(machine, "load_status", 200), pytest.raises(Unsupported, match="rejects"):
        machine.check(SUM, [values((2, 516))], [1])
    assert not machine.launches


def test_a_driver_that_is_out_of_memory_raises_torchs_error(machine):
    with driver_with(machine, "load_status", 2), pytest.raises(torch.OutOfMemoryError):
        machine.check(SUM, [values((2, 516))], [1])


def test_an_assembler_newer_than_the_driver_is_declined_with_the_cure(machine):
    with driver_with(machine, "driver_version", 11080):
        why = machine.unsupported(SUM, torch.device("cuda", 0))
    assert "the driver is for CUDA 11" in why
    assert "triton==3.6.*" in why


def test_an_old_gpu_is_declined(machine):
    assert machine.unsupported(SUM, torch.device("cuda", 1)) is None
    assert "capability 8.0, and cuda:2 has 7.5" in machine.unsupported(SUM, torch.device("cuda", 2))
    assert machine.describe(torch.device("cuda", 0))["capability"] == "9.0"


def test_the_probe_names_what_is_missing(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "built without CUDA" in CudaBackend().reason
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert "no NVIDIA GPU" in CudaBackend().reason
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert CudaBackend().reason is None
    with monkeypatch.context() as patch:
        patch.setitem(_private.PATHS, "ASTSource", "triton.compiler:Gone")
        assert f"triton.compiler.Gone, which triton {triton.__version__}" in CudaBackend().reason
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET" in CudaBackend().reason
    monkeypatch.setattr(_private, "version", lambda: "3.1.0+git1234")
    assert "triton 3.1.0+git1234 is older than 3.6" in CudaBackend().reason
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install 'triton==3.6.*'" in CudaBackend().reason

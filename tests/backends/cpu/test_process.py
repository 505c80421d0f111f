"""It keeps working at any size, from threads, after a fork, and when subnormals are flushed."""

import dataclasses
import mmap
import multiprocessing
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import launches
import reduce_runtime as rr
from helpers import assert_same_bits, bits, values
from reduce_backends.cpu import CpuBackend, jit, native
from reduce_kernels.llvm import lowering
from reduce_runtime._ops.reductions.sums import SUM
from reduce_runtime._signals import signals_deferred
from reduce_runtime.plugin import Launch, program_for


@pytest.mark.slow
def test_offsets_indices_and_counts_past_32_bits():
    size = 2**32 + 3
    # Untouched pages of a private mapping all share one page of zeros.
    x = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    x[-2] = 1
    assert rr.argmax(x).item() == size - 2
    assert rr.amax(x[-2 - 2**32 :: 2**31]).item() == 1
    assert rr.mean(torch.ones(1024).expand(2**21 + 1, 1024)).item() == 1


_COMPILES_BESIDE_A_LARGE_TENSOR = """
import mmap, torch, reduce_runtime as rr

def address(memory):
    return torch.frombuffer(memory, dtype=torch.uint8).data_ptr()

x = torch.arange(1000.0) / 1000
rr.sum(x)
# Fill every hole above a large tensor, then free one page there.
wall = mmap.mmap(-1, 2**32, mmap.MAP_PRIVATE)
pages = [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)]
while address(pages[-1]) > address(wall):
    pages.append(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE))
pages[0].close()
f = lambda v: v * 3.25 + 0.75
assert torch.equal(rr.map(f, x), rr.map(f, x, backend="reference"))
"""


@pytest.mark.slow
def test_a_kernel_loads_when_the_free_pages_lie_gigabytes_apart():
    subprocess.run([sys.executable, "-c", _COMPILES_BESIDE_A_LARGE_TENSOR], check=True)


def test_many_threads_at_once():
    inputs = [values((7 + k, 30_011), seed=k) for k in range(8)]
    functions = [rr.sum, rr.amin, rr.argmax]
    jobs = [(function, x, dim) for function in functions for x in inputs for dim in (0, 1)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda job: job[0](*job[1:]), jobs * 4))
    expected = [function(x, dim, backend="reference") for function, x, dim in jobs]
    assert_same_bits(results, expected * 4)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_after_the_parent_has_used_the_pool():
    torch.set_num_threads(2)
    x, context = values((1_000_003,)), multiprocessing.get_context("fork")
    expected = [bits(rr.sum(x)).item(), bits(rr.nansum(x, backend="reference")).item()]
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(
        target=lambda: sender.send([bits(f(x)).item() for f in (rr.sum, rr.nansum)])
    )
    child.start()
    try:
        assert receiver.poll(120), "the child hung"
        assert receiver.recv() == expected
    finally:
        child.kill()


_FORKS_BEFORE_IMPORTING = """
import os, signal

def in_a_child(check):
    if not os.fork():
        signal.alarm(100)
        os._exit(not check())
    assert os.wait()[1] == 0

def keeps_its_threads():
    import torch
    from reduce_backends.cpu import pool
    torch.set_num_threads(2)
    return pool.threads() == 2 or not pool.symbol("torch_parallel_for")

def sums():
    import reduce_runtime as rr
    return rr.sum(x).item() == len(x)

in_a_child(keeps_its_threads)
import torch
torch.set_num_threads(2)
x = torch.zeros(2_000_000) + 1
in_a_child(sums)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP hangs after a fork")
def test_a_child_that_is_the_first_to_import_us():
    subprocess.run([sys.executable, "-c", _FORKS_BEFORE_IMPORTING], check=True)


@pytest.fixture
def on_signal():
    before = signal.getsignal(signal.SIGUSR1)
    yield lambda function: signal.signal(signal.SIGUSR1, lambda *_: function())
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_handler_compiles_while_the_main_thread_does(on_signal, monkeypatch):
    x, load, results = torch.ones(3, 5), jit._load, []

    def scaled_sum(scale):
        definition = rr.Reduction(identity=0, lift=lambda x: x * scale, combine=lambda a, b: a + b)
        results.append(rr.reduce(definition, x).item())

    def interrupted(*arguments):
        monkeypatch.setattr(jit, "_load", load)
        signal.raise_signal(signal.SIGUSR1)
        return load(*arguments)

    on_signal(lambda: scaled_sum(101))
    monkeypatch.setattr(jit, "_load", interrupted)
    scaled_sum(103)
    assert results == [15 * 101, 15 * 103]


def test_a_deferred_signal_is_handled_afterwards(on_signal):
    events = []
    on_signal(lambda: events.append("handler"))
    with signals_deferred():
        signal.raise_signal(signal.SIGUSR1)
        events.append("block")
    signal.raise_signal(signal.SIGUSR1)
    assert events == ["block", "handler", "handler"]


def test_a_long_definition_is_compiled_once_and_in_short_parts(monkeypatch):
    def lift(x, y, index):
        for k in range(150):
            x = (x * 3 + k) ^ (y >> 1)
        return launches.SCRAMBLE.lift(x, y, index)

    def parse(*arguments, parse=jit.parse):
        module = parse(*arguments)
        sizes.extend(len(list(b.instructions)) for f in module.functions for b in f.blocks)
        return module

    sizes = []
    monkeypatch.setattr(jit, "parse", parse)
    monkeypatch.setattr(jit.disk_cache, "cached", lambda name, build: build())
    long = dataclasses.replace(launches.SCRAMBLE, lift=lift)
    inputs = values((20, 300), torch.int32), values((20, 300), torch.int16)
    for dim in (0, 1):
        expected = rr.reduce(long, inputs, dim, backend="reference")
        assert_same_bits(rr.reduce(long, inputs, dim), expected)
    assert max(sizes) < 3 * lowering.MOST_INLINE


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_flushing_subnormals_changes_nothing_and_stays_set(backend):
    x = torch.ones(300_000, dtype=torch.int32).view(torch.float32)

    def flushing():
        # The pool of a new thread is made after this call, and so inherits it.
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush subnormals")
        torch.set_num_threads(2)
        return bits(rr.sum(x, backend=backend)).item(), bits(x[:2].sum()).item()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(flushing).result() == (300_000, 0)


def test_sizes_share_a_few_compiled_functions(monkeypatch):
    loaded, x = [], values((40, 3000))
    monkeypatch.setattr(jit, "_load", lambda *key, load=jit._load: loaded.append(key) or load(*key))
    for length in range(2, 3000, 7):
        for dim in (0, 1):
            rr.sum(x[: 2 + length % 38, :length], dim)
    assert len(loaded) < 20


def test_addresses_come_from_python_if_a_tensors_layout_is_unknown(monkeypatch):
    monkeypatch.setattr(native, "_handle_offset", lambda: 0)
    monkeypatch.setattr(native, "_builtin", native._builtin.__wrapped__)
    x, out = values((3, 50)), torch.empty(3)
    kernel = CpuBackend().prepare(Launch.over(program_for(SUM, x.dtype), [x], [out], [1]))
    kernel([x], [out])
    assert_same_bits(out, rr.sum(x, 1, backend="reference"))
    with pytest.raises(RuntimeError, match="storage"):
        kernel([x.to_sparse()], [out])


def test_a_new_size_compiles_nothing():
    def calls(length):
        x = values((20, length))
        rr.argmax(x, 0), rr.argmax(x, 1), rr.cumsum(x, 1), rr.sum(x, 1, where=x > 0)

    calls(100)
    compiled = len(jit._addresses)
    for length in range(101, 400, 7):
        calls(length)
    assert len(jit._addresses) == compiled

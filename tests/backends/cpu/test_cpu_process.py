"""It keeps working at any size, from threads, after a fork, and when subnormals are flushed."""

import mmap
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, bits, values
from reduce_backends.cpu import jit


def test_offsets_indices_and_counts_past_32_bits():
    size = 2**32 + 3
    # Untouched pages of a private mapping all share one page of zeros.
    x = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    x[-2] = 1
    assert rr.argmax(x).item() == size - 2
    assert rr.amax(x[-2 - 2**32 :: 2**31]).item() == 1
    assert rr.mean(torch.ones(1024).expand(2**21 + 1, 1024)).item() == 1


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


def test_a_new_size_compiles_nothing(monkeypatch):
    rr.sum(values((2, 3)), 1)
    rr.sum(values((2, 3)).T)
    monkeypatch.setattr(jit, "_load", lambda *_: pytest.fail("compiled again"))
    for shape in [(1, 1), (1000, 10), (3, 100_003), (700, 1300)]:
        x = values(shape)
        for view, dims in [(x, 0), (x, 1), (x, None), (x.T, None), (x[:, ::2], 1)]:
            assert_same_bits(rr.sum(view, dims), rr.sum(view, dims, backend="reference"))

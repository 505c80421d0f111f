"""Under the override, `set_flush_denormal` reaches no operator, on any thread."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import set_flush_denormal

import reduce_runtime as rr
from helpers import needs_override

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
#: Enough elements for torch to share them among its threads.
COUNT = 200_000
SMALL = torch.full((COUNT,), 1e-20)
TINY = torch.full((COUNT,), 71362, dtype=torch.int32).view(torch.float32)  # 1e-40
WIDE = torch.full((COUNT,), 1e-40, dtype=torch.float64)
#: Each gives zeros where a thread flushes.
CALLS = {
    "compare": lambda: TINY > 0,
    "multiply": lambda: SMALL * SMALL,
    "widen": TINY.double,
    "narrow": WIDE.float,
    "to bool": TINY.bool,
    "ceil": TINY.ceil,
    "item": lambda: torch.tensor([TINY[0].item() != 0]),
}


def flushed(calls=CALLS):
    results = {name: CALLS[name]() for name in calls}
    return [
        name for name, x in results.items() if not x.view(torch.uint8).view(len(x), -1).any(1).all()
    ]


@pytest.fixture
def new_thread():
    """It runs functions on one thread, whose mode and pool end with the test."""
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(1) as executor:
        if not executor.submit(set_flush_denormal, False).result():
            pytest.skip("this processor cannot flush")
        yield lambda function, *args: executor.submit(function, *args).result()
    torch.set_num_threads(threads)


def start_flushing(pool_only=False):
    torch.set_num_threads(3)
    set_flush_denormal(True)
    assert flushed() == list(CALLS)  # which also starts the pool, in this mode
    set_flush_denormal(not pool_only)


@pytest.mark.parametrize("pool_only", [False, True])
def test_a_mode_that_was_set_before(new_thread, pool_only):
    def program():
        start_flushing(pool_only)
        torch.set_num_threads(1)
        with rr.override() as handle:
            for threads in (1, 3, 2, 4):
                torch.set_num_threads(threads)
                assert flushed() == []
        assert handle.reproducible
        assert flushed() == ([] if pool_only else list(CALLS))

    new_thread(program)


def test_a_mode_that_is_set_meanwhile_holds_afterwards(new_thread):
    def program():
        with rr.override() as handle:
            assert torch.set_flush_denormal(True)
            assert flushed() == [] and handle.reproducible
        assert flushed() == list(CALLS)

    new_thread(program)


@pytest.mark.parametrize("pool_only", [False, True])
@pytest.mark.slow
def test_the_first_call_of_an_older_thread(new_thread, pool_only):
    for name in ("compare", "narrow", "multiply"):
        new_thread(start_flushing, pool_only)
        with rr.override() as handle:
            assert new_thread(flushed, [name]) == []
        assert handle.reproducible
        new_thread(torch.set_num_threads, 2)


def test_a_way_around_torchs_function_is_undone_and_reported(new_thread):
    def program():
        with rr.override() as handle:
            set_flush_denormal(True)
            assert flushed(["multiply", "compare"]) == []
        assert not handle.reproducible and "subnormals" in handle.report()

    new_thread(program)


def test_a_forked_process_does_not_wait_for_its_parents_pool():
    SMALL * SMALL
    child = multiprocessing.get_context("fork").Process(
        target=lambda: rr.override(ops="reductions").remove()
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0

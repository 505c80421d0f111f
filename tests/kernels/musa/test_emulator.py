"""The emulator must catch what is planted in the kernels, and pass them as they are."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import musa_helpers
from helpers import values
from musa_helpers import SUM, Planted, check, run
from reduce_backends.common.launcher import LaunchError
from reduce_backends.common.toolchain import host_compiler
from reduce_backends.musa.sim import EmulatorBackend
from reduce_runtime.cli import main

ROWS, COLUMNS = ((7, 20_000), 1), ((16, 4096), 0)


@pytest.mark.slow
def test_conformance():
    assert main(["conform", "--quick", "--backend", "musa-sim", "--jobs", "1"]) == 0


@pytest.mark.parametrize(
    ("barrier", "shape", "dim"),
    [
        ("all are written", *ROWS),
        ("all are read", *ROWS),
        ("this level is written", *COLUMNS),
        ("the last level is read", *COLUMNS),
    ],
)
def test_each_missing_barrier_is_caught(barrier, shape, dim):
    with pytest.raises(LaunchError, match="has a race"):
        run(Planted(f"__syncthreads();  // {barrier}", "//"), SUM, [values(shape)], [dim])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "if (groups > 1) state",
            "if (group > 0) state",
            r"not all threads reach a barrier on line \d+: in block 0, thread 32 waits there, "
            "but thread 0 is at the end",
        ),
        (
            "__syncthreads();  // all are written",
            "if (group) __syncthreads();",
            "not all threads reach a barrier .* is at another",
        ),
        # Whole warps of 32 leave the loop, so only warps of 128 can tell.
        ("step < steps; ++step) {", "step < steps - threadIdx.x / 32 % 2; ++step) {", "a shuffle"),
        ("lane, LANES);", "lane, 64);", "outside its warp of 32"),
        ("SHARED_BYTES = THREADS / LANES", "SHARED_BYTES = 1", "wrote past its 4 bytes"),
        ("SHARED_BYTES = THREADS / LANES", "SHARED_BYTES = 8000", "invalid configuration"),
    ],
    ids=["exit", "other barrier", "warp 128", "warp 32", "shared overrun", "shared size"],
)
def test_a_fault_is_reported(old, new, message):
    with pytest.raises(LaunchError, match=message):
        run(Planted(old, new), SUM, [values((1, 8192))], [1])


def test_threads_share_one_emulator():
    backend = EmulatorBackend()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: check(backend, SUM, [values((5, 9000), seed=k)], [1]), range(8)))


@pytest.fixture(scope="module")
def sanitized():
    """Runs Python with the emulator's kernels built under AddressSanitizer and UBSan."""
    compiler = host_compiler().command
    # The C++ library must be there from the start too, for the sanitizer to wrap its `throw`.
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:symbolize=0",
        "CXX": shlex.join(["env", "-u", "LD_PRELOAD", *compiler, *flags]),
        "PYTHONPATH": str(Path(musa_helpers.__file__).parent),
    }

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return python


@pytest.mark.slow
def test_conformance_under_sanitizers(sanitized):
    conform = ["conform", "--quick", "--backend", "musa-sim", "--jobs", "1"]
    parts = ["--dtype=float32", *(f"--reduction={name}" for name in ("sum", "argmax", "states"))]
    done = sanitized("-m", "reduce_runtime", *conform, *parts)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "0 failed, 0 unsupported" in done.stdout


@pytest.mark.slow
def test_maps_and_contractions_under_sanitizers(sanitized):
    script = """
from musa_helpers import EmulatorBackend, check
from patterns import MATMUL, operands
check(EmulatorBackend(), MATMUL, operands(MATMUL, (33, 1, 45), (7, 45)), [2])
check(EmulatorBackend(), MATMUL, operands(MATMUL, (103,), (1,)), [])
"""
    done = sanitized("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        ("v, t.length - 1)", "v, t.length)", "AddressSanitizer: heap-buffer-overflow"),
        ("a.wide &= ", "a.wide |= ", "misaligned address"),
    ],
    ids=["overrun", "misaligned load"],
)
def test_sanitizers_catch_a_planted_fault(sanitized, old, new, report):
    script = f"""
import torch
from musa_helpers import SUM, EmulatorBackend, Planted, check
x = torch.ones(3, 101)
check(EmulatorBackend(), SUM, [x], [1])
print("clean", flush=True)
check(Planted({old!r}, {new!r}), SUM, [x], [1])
"""
    done = sanitized("-c", script)
    assert done.stdout == "clean\n"
    assert done.returncode != 0
    assert report in done.stderr

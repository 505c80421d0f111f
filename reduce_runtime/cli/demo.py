"""`reduce-runtime demo`."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

import reduce_runtime as rr
from reduce_runtime._bench.measure import ELEMENTS, Bench
from reduce_runtime._bench.suites.reductions import layouts, reduction
from reduce_runtime.cli._demo_model import VOCABULARY, Transformer, log_probs

#: These make torch and its libraries take the code that they have for an old processor.
_OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "MKL_CBWR": "COMPATIBLE",
}
_MACHINES = {"this one, on 1 thread": (1, {}), "an old one, on 3 threads": (3, _OLD_PROCESSOR)}


def _with_threads(
    threads: int, function: Callable[..., torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        return function(x, 1)
    finally:
        torch.set_num_threads(before)


def _show_bits() -> bool:
    batch = torch.randn(16, 100_003, generator=torch.Generator().manual_seed(0))
    by_columns = batch.T.contiguous().T

    def alone(threads: int) -> Callable[..., torch.Tensor]:
        return lambda sum: torch.cat([_with_threads(threads, sum, row[None]) for row in batch])

    ways: dict[str, Callable[..., torch.Tensor]] = {
        "in one batch": lambda sum: _with_threads(2, sum, batch),
        "one row at a time": alone(2),
        "the same, on 1 thread": alone(1),
        "the same, on 3 threads": alone(3),
        "stored by columns": lambda sum: _with_threads(2, sum, by_columns),
    }
    print("The sums of the same 16 rows of 100,003 float32 values, on 2 threads unless noted.")
    print("Shown: the bits of the first sum, and how many of the 16 differ from the top line.\n")
    stock, ours = ({name: way(sum) for name, way in ways.items()} for sum in (torch.sum, rr.sum))
    return _compare({"torch.sum": stock, "reduce_runtime.sum": ours})


def _show_model() -> bool:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, text = Transformer(), torch.randint(1, VOCABULARY, (41,))
    print("\nA tiny transformer in plain torch, and its log-probs for the same 40 tokens.")
    print("Shown: the bits of the first, and how many of the 40 differ from the top line.\n")
    stock = log_probs(model, text)
    with rr.override():
        ours = log_probs(model, text)
    return _compare({"torch": stock, "rr.override()": ours})


def _compare(columns: dict[str, dict[str, torch.Tensor]]) -> bool:
    """Print torch's column and ours, and say whether all of ours agree."""
    (stock_title, stock), (title, ours) = columns.items()
    print(f"{'':<26}{stock_title:<26}{title}")
    bits = [[column[way].view(torch.int32) for column in (stock, ours)] for way in ours]
    for name, row in zip(ours, bits, strict=True):
        cells = [
            f"{int(got[0]) & 0xFFFFFFFF:08x}  {int((got != top).count_nonzero()):>2} differ"
            for got, top in zip(row, bits[0], strict=True)
        ]
        print(f"{name:<26}{cells[0]:<26}{cells[1]}")
    return all(torch.equal(row[1], bits[0][1]) for row in bits)


def _show_speed() -> None:
    print(f"\nSpeed on {ELEMENTS:,} elements from memory, on {torch.get_num_threads()} threads.\n")
    print(f"{'':<34}{'torch':>12}{'reduce_runtime':>18}")
    bench = Bench(torch.device("cpu"), None, [], rounds=5)
    for name, dtype, layout in [
        ("sum", torch.float32, "long rows"),
        ("sum", torch.float32, "short rows"),
        ("sum", torch.float32, "columns"),
        ("var", torch.float32, "long rows"),
        ("mean", torch.bfloat16, "long rows"),
    ]:
        result = bench.run(reduction(name, dtype, *layouts(ELEMENTS, layout)))
        ours, ratio = result.gbps, result.ratio()
        print(f"{result.case!s:<34}{ours / ratio:>7.1f} GB/s{ours:>13.1f} GB/s{ratio:>8.1f}x")


def _train(launcher: list[str], threads: int, variables: dict[str, str]) -> str:
    command = [sys.executable, *launcher, "-m", Transformer.__module__, str(threads)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"The training run failed:\n{done.stderr}")
    return done.stdout.strip()


def _show_training() -> bool:
    print("\nFive AdamW steps of that transformer from one seed, on two imitated machines.")
    print("Each run is a process of its own. Shown: a digest of its weights.\n")
    print(f"{'':<26}{'python':<26}reduce-runtime run", flush=True)
    launchers, rows = [[], ["-m", "reduce_runtime", "run"]], []
    with ThreadPoolExecutor() as pool:
        for name, machine in _MACHINES.items():  # in turn, so that only the first compiles
            runs = [pool.submit(_train, launcher, *machine) for launcher in launchers]
            rows.append([one.result() for one in runs])
            print(f"{name:<26}{rows[-1][0]:<26}{rows[-1][1]}", flush=True)
    stock, ours = ("the same" if a == b else "different" for a, b in zip(*rows, strict=True))
    print(f"{'':<26}{stock:<26}{ours}")
    return ours == "the same"


def run(arguments: argparse.Namespace) -> int:
    steady = _show_bits()
    _show_speed()
    if hasattr(torch.library, "get_kernel"):
        steady &= _show_model()
        steady &= _show_training()
    else:
        print(f"\nThe demo's model and training run need torch 2.9. This is {torch.__version__}.")
    return 0 if steady else 1

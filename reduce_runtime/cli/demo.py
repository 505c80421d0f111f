"""`reduce-runtime demo`."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch

import reduce_runtime as rr
from reduce_runtime._bench.measure import ELEMENTS, Bench
from reduce_runtime._bench.suites.reductions import layouts, reduction
from reduce_runtime.cli._demo_model import VOCABULARY, Transformer, log_probs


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


def run(arguments: argparse.Namespace) -> int:
    steady = _show_bits()
    if hasattr(torch.library, "get_kernel"):  # the override needs torch 2.9
        steady &= _show_model()
    _show_speed()
    return 0 if steady else 1

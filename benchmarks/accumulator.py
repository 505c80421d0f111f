"""A stream's speed beside the one-shot call on the same tensor. The target is 80%.

python benchmarks/accumulator.py [--device cuda]
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch

import reduce_runtime as rr

TARGET, ELEMENTS, ROUNDS = 0.8, 1 << 28, 7

#: The reduction, the shape of one position along dim 0, a chunk's length, and how much longer each
#: chunk is than the one before. Where they grow, no length occurs twice in the whole run.
CASES: list[tuple[str, tuple[int, ...], int, int]] = [
    ("sum", (), 1 << 20, 0),
    ("sum", (), 1_000_003, 0),
    ("sum", (), 1_000_003, 101),
    ("sum", (), 4_000_037, 0),
    ("sum", (), 4_000_037, 101),
    ("sum", (64,), 15_625, 0),
    ("sum", (1024,), 1001, 0),
    ("sum", (16_384,), 64, 0),
    ("sum", (1 << 20,), 1, 0),
    ("argmax", (), 1_000_003, 0),
    ("var", (), 1_000_003, 0),
    ("var", (1024,), 1001, 0),
    ("logsumexp", (), 1_000_003, 0),
]


def seconds(run: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    run().cpu()
    return time.perf_counter() - start


def stream(name: str, chunks: Sequence[torch.Tensor]) -> torch.Tensor:
    accumulator = rr.Accumulator(name)
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator.result()


def cut(whole: torch.Tensor, lengths: Iterator[int]) -> Sequence[torch.Tensor]:
    stops = itertools.takewhile(lambda stop: stop < len(whole), itertools.accumulate(lengths))
    return whole.tensor_split(list(stops))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    data = torch.randn(ELEMENTS, device=parser.parse_args().device)
    print(f"float32, {data.nbytes >> 20} MiB on {data.device}, median of {ROUNDS} paired rounds")
    print(f"{'':10}{'chunk':>20}{'one-shot GB/s':>15}{'stream GB/s':>13}{'share':>7}")
    shares = []
    for name, row, length, growth in CASES:
        whole, lengths, times = data.view(-1, *row), itertools.count(length, growth), []
        once = functools.partial(getattr(rr, name), whole, 0)
        if not torch.equal(once(), stream(name, cut(whole, lengths))):
            sys.exit(f"{name}: the stream's result differs")
        for _ in range(ROUNDS):
            streamed = functools.partial(stream, name, cut(whole, lengths))
            times.append((seconds(once), seconds(streamed)))
        rates = [data.nbytes / statistics.median(side) / 1e9 for side in zip(*times, strict=True)]
        shares.append(statistics.median(a / b for a, b in times))
        chunk = " x ".join(map(str, [length, *row])) + " and up" * bool(growth)
        print(f"{name:10}{chunk:>20}{rates[0]:15.1f}{rates[1]:13.1f}{shares[-1]:7.0%}", flush=True)
    print(f"{sum(share >= TARGET for share in shares)} of {len(shares)} reach {TARGET:.0%}")
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())

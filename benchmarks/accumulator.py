"""A stream's speed beside the one-shot call on the same tensor. The target is 80%.

python benchmarks/accumulator.py [--device cuda]
"""

import argparse
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch

import reduce_runtime as rr

TARGET, ELEMENTS, ROUNDS = 0.8, 1 << 26, 9

#: The reduction, the shape of one position along dim 0, and the lengths that chunks take in turn.
CASES: list[tuple[str, tuple[int, ...], Sequence[int]]] = [
    ("sum", (), [1 << 20]),
    ("sum", (), [1_000_003]),
    ("sum", (), range(1_000_003, 1_100_000, 1499)),
    ("sum", (), [4_000_037]),
    ("sum", (64,), [15_625]),
    ("sum", (1024,), [1001]),
    ("sum", (16_384,), [64]),
    ("sum", (1 << 20,), [1]),
    ("argmax", (), [1_000_003]),
    ("var", (), [1_000_003]),
    ("var", (1024,), [1001]),
    ("logsumexp", (), [1_000_003]),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu")
    data = torch.randn(ELEMENTS, device=parser.parse_args().device)
    print(f"float32, {data.nbytes >> 20} MiB on {data.device}, median of {ROUNDS} paired rounds")
    print(f"{'':10}{'chunk':>20}{'one-shot GB/s':>15}{'stream GB/s':>13}{'share':>7}")
    shares = []
    for name, row, lengths in CASES:
        whole = data.view(-1, *row)
        cuts = itertools.takewhile(
            len(whole).__gt__, itertools.accumulate(itertools.cycle(lengths))
        )
        once = functools.partial(getattr(rr, name), whole, 0)
        streamed = functools.partial(stream, name, whole.tensor_split(list(cuts)))
        if not torch.equal(once(), streamed()):
            sys.exit(f"{name}: the stream's result differs")
        times = [(seconds(once), seconds(streamed)) for _ in range(ROUNDS)]
        rates = [data.nbytes / statistics.median(side) / 1e9 for side in zip(*times, strict=True)]
        shares.append(statistics.median(a / b for a, b in times))
        chunk = " x ".join(map(str, [lengths[0], *row])) + " and up" * (len(lengths) > 1)
        print(f"{name:10}{chunk:>20}{rates[0]:15.1f}{rates[1]:13.1f}{shares[-1]:7.0%}", flush=True)
    print(f"{sum(share >= TARGET for share in shares)} of {len(shares)} reach {TARGET:.0%}")
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())

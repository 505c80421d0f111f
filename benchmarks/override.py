"""The time of real programs under rr.override, over their time on stock torch.

    pip install transformers
    python benchmarks/override.py [WORKLOAD ...]

Stock and overridden runs alternate, after a warm-up of each that compiles the kernels. The exit
status is 1 if the median ratio of a workload is above the target.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import reduce_runtime as rr

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import language_model

TARGET = 1.05
smol = functools.cache(lambda: language_model.load("HuggingFaceTB/SmolLM2-135M"))


def forward() -> Callable[[], Any]:
    model, tokens = smol()
    return torch.no_grad()(lambda: model(tokens))


def generate() -> Callable[[], Any]:
    model, tokens = smol()
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    prompt = tokens[:, :4]
    return lambda: model.model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def fine_tune() -> Callable[[], Any]:
    model, tokens = smol()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    return lambda: language_model.train_step(model, optimizer, tokens)


def perceptron(width: int, batch: int) -> Callable[[], Any]:
    layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    images, labels = torch.randn(batch, 784), torch.randint(10, (batch,))

    def steps() -> None:
        for _ in range(10):
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    return steps


WORKLOADS = {
    "forward": forward,
    "generate": generate,
    "fine-tune": fine_tune,
    "mlp": functools.partial(perceptron, 512, 256),
    "tiny-mlp": functools.partial(perceptron, 64, 32),
}


def seconds(work: Callable[[], Any], overridden: bool) -> float:
    with rr.override(strict=True) if overridden else contextlib.nullcontext():
        start = time.perf_counter()
        work()
        return time.perf_counter() - start


def measure(name: str, duration: float) -> float:
    work = WORKLOADS[name]()
    seconds(work, False), seconds(work, True)
    pairs, deadline = [], time.monotonic() + duration
    while len(pairs) < 4 or time.monotonic() < deadline:
        order = (False, True) if len(pairs) % 2 else (True, False)
        pairs.append({overridden: seconds(work, overridden) for overridden in order})
    low, ratio, high = statistics.quantiles([pair[True] / pair[False] for pair in pairs])
    stock = statistics.median(pair[False] for pair in pairs)
    print(
        f"{name:10} stock {stock * 1e3:7.1f} ms   override {ratio:.3f}x   "
        f"(quartiles {low:.3f} to {high:.3f}, {len(pairs)} pairs)",
        flush=True,
    )
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Time programs with and without rr.override.")
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--seconds", type=float, default=15, help="to spend on each")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    ratios = [measure(name, arguments.seconds) for name in arguments.workloads or WORKLOADS]
    sys.exit(max(ratios) > TARGET)

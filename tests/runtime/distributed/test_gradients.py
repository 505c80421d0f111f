import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime.distributed import _gradients, accumulate_gradients

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_any_world_size.py"


@rr.use_backend("reference")
def sum_gradients(group, count, bucket_bytes):
    shapes = {"always": (3, 4), "half": (5,), "once": (), "images": (2, 3, 2, 2), "table": (4, 2)}
    dtypes = {"half": torch.bfloat16}
    given = {
        k: values((count, *shape), dtypes.get(k, torch.float32)) for k, shape in shapes.items()
    }
    given["once"][:-1] = 0
    used = {name: nn.Parameter(torch.zeros_like(stack[0])) for name, stack in given.items()}
    used["images"].data = used["images"].data.to(memory_format=torch.channels_last)
    unused, frozen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), requires_grad=False)
    for stale in (unused, used["always"]):
        stale.grad = torch.ones_like(stale)

    parameters = iter([unused, *used.values(), frozen, used["always"]])
    with mock.patch.object(_gradients, "BUCKET_BYTES", bucket_bytes):
        for index in accumulate_gradients(parameters, count, group):
            for name, parameter in used.items():
                if name == "table":
                    rows = nn.functional.embedding(torch.arange(4), parameter, sparse=True)
                    rows.backward(given[name][index])
                elif name != "once" or index == count - 1:
                    parameter.backward(given[name][index])
    for name, parameter in used.items():
        assert_same_bits(parameter.grad, rr.sum(given[name], 0), name)
        assert parameter.grad.stride() == parameter.stride()
    assert unused.grad is None and frozen.grad is None


@pytest.mark.parametrize(("size", "count", "bucket"), [(1, 7, 1), (3, 11, 60), (5, 3, 1 << 20)])
def test_gradients_are_summed_by_global_position(ranks, size, count, bucket):
    ranks.run(size, sum_gradients, count, bucket)


def disagree(group):
    rank = dist.get_rank(group)
    for width, count in [(2 + rank, 4), (2, 4 + rank)]:
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            next(accumulate_gradients(nn.Linear(width, 2).parameters(), count, group))
    with pytest.raises(ValueError, match="no parameter"):
        next(accumulate_gradients([], 4, group))
    with pytest.raises(TypeError, match=r"model\.parameters\(\)"):
        next(accumulate_gradients(nn.Linear(2, 2), 4, group))


def test_ranks_with_other_models_or_batches_all_raise(ranks):
    ranks.run(2, disagree)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.9", reason="the override needs it")
def test_the_example_trains_to_one_digest_on_any_ranks_and_instruction_sets():
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *local, "--nproc-per-node=3", EXAMPLE],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    lines = [line.split() for line in run.stdout.splitlines()]
    capabilities, ours, stock = ({line[column] for line in lines} for column in (4, 6, 8))
    assert len(lines) == 1 + 2 + 3 and len(ours) == 1 and len(stock) > 1
    assert capabilities >= {"DEFAULT", torch.backends.cpu.get_cpu_capability()}

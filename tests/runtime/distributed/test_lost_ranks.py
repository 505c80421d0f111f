import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reduce_runtime as rr
from ranks import Ranks
from reduce_runtime.distributed._peers import Peers

LOST = r"(?i)timed out|closed|reset|broken pipe"
CALLS = [
    lambda x, group: rr.distributed.reduce_shards("sum", x, 0, group, backend="reference"),
    lambda x, group: rr.distributed.matmul_shards(x, x.T, group),
    lambda x, group: rr.distributed.merge(rr.Accumulator("sum"), group),
    lambda x, group: rr.distributed.all_reduce(x, group=group),
    lambda x, group: rr.distributed.reduce_scatter(x[0, :2], x[1, :6], group=group),
    lambda x, group: rr.distributed.all_reduce(x, group=group, async_op=True).get_future().wait(),
]


def lose_rank_1(world, fate):
    dist.barrier()
    groups = [dist.new_group(timeout=timedelta(seconds=5)) for _ in CALLS]
    x = torch.ones(2, 8)
    if dist.get_rank() == 1:
        if fate == "dies":  # at its first send, after the ranks have agreed
            with mock.patch.object(Peers, "all_to_all", lambda *_: os._exit(1)):
                CALLS[0](x, groups[0])
        return "absent"
    with ThreadPoolExecutor(len(CALLS)) as threads:  # so that the timeouts run together
        jobs = [threads.submit(call, x, group) for call, group in zip(CALLS, groups, strict=True)]
    for job in jobs:
        with pytest.raises(RuntimeError, match=LOST):
            job.result()
    return "raised"


@pytest.mark.parametrize(
    ("fate", "seen"),
    [("dies", "it died"), pytest.param("stays away", "absent", marks=pytest.mark.slow)],
)
def test_a_lost_rank_is_an_error_on_the_others(tmp_path, fate, seen):
    ranks = Ranks(3, tmp_path)
    try:
        assert ranks.run(3, lose_rank_1, fate, may_die=True) == ["raised", seen, "raised"]
    finally:
        ranks.close()

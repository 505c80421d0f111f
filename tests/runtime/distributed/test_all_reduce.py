import functools
import operator
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime.distributed import _all_reduce, all_reduce, ddp_hook


def stack_and_mine(group, shape, dtype=torch.float32):
    stack = values((dist.get_world_size(group), *shape), dtype)
    return stack, stack[dist.get_rank(group)].clone()


@rr.use_backend("reference")
@mock.patch.multiple(_all_reduce, BUFFER_BYTES=1000, PART_BYTES=200, GATHERED_BYTES=100)
def reduce_in_messages(group):
    stack, mine = stack_and_mine(group, [1004])
    for message in mine.split([0, 1, 2, 5, 29, 251, 716]):
        assert all_reduce(message, group=group) is None
    assert_same_bits(mine, rr.sum(stack, 0))


@pytest.mark.parametrize("size", range(1, 7))
def test_the_tree_over_ranks_whatever_the_message_size(ranks, size):
    ranks.run(size, reduce_in_messages)


def reduce_a_large_tensor(group):
    stack, mine = stack_and_mine(group, [_all_reduce.BUFFER_BYTES // 4 + 1001])
    all_reduce(mine, group=group)
    assert_same_bits(mine, (stack[0] + stack[1]) + stack[2])


def test_several_buffers_on_the_cpu_backend(ranks):
    ranks.run(3, reduce_a_large_tensor)


@rr.use_backend("reference")
def reduce_every_way(group):
    def folded(join):
        return lambda stack, dim: functools.reduce(join, stack)

    for op, dtype, expected in [
        (ReduceOp.SUM, torch.bfloat16, rr.sum),
        (ReduceOp.SUM, torch.complex64, rr.sum),
        (ReduceOp.SUM, torch.int8, folded(operator.add)),
        (ReduceOp.SUM, torch.bool, folded(operator.or_)),
        (ReduceOp(ReduceOp.AVG), torch.float16, rr.mean),
        (ReduceOp.PRODUCT, torch.float64, rr.prod),
        (ReduceOp.PRODUCT, torch.int32, folded(operator.mul)),
        (ReduceOp.MIN, torch.int64, torch.amin),
        (ReduceOp.MAX, torch.float32, torch.amax),
        (ReduceOp.BAND, torch.uint8, folded(operator.and_)),
        (ReduceOp.BOR, torch.int16, folded(operator.or_)),
        (ReduceOp.BXOR, torch.bool, folded(operator.xor)),
    ]:
        stack, mine = stack_and_mine(group, [4, 5], dtype)
        all_reduce(mine, op, group)
        assert_same_bits(mine, expected(stack, 0), (op, dtype))

    for view in (
        lambda x: x[..., ::2].mT,
        lambda x: x[..., 1, 2],
        lambda x: x[..., 1:2, 2],
        lambda x: x.conj(),
        lambda x: x.conj().imag,
    ):
        stack, mine = stack_and_mine(group, [4, 5], torch.complex64)
        expected = mine.clone()
        view(expected).copy_(rr.sum(view(stack), 0))
        all_reduce(view(mine), group=group)
        assert_same_bits(mine, expected)

    stack, mine = stack_and_mine(group, [3])
    with torch.inference_mode():
        frozen = mine.clone()
    for tensor in (nn.Parameter(mine), frozen):
        all_reduce(tensor, group=group)
        assert_same_bits(tensor, rr.sum(stack, 0))


def test_ops_dtypes_and_views(ranks):
    ranks.run(3, reduce_every_way)


def refuse(group):
    x = torch.ones(3)
    for tensor, op, error, message in [
        (x, "sum", TypeError, "ReduceOp"),
        (x, dist._make_nccl_premul_sum(0.5), ValueError, "PREMUL_SUM"),
        (x, ReduceOp.BAND, RuntimeError, "integer"),
        (x.long(), ReduceOp.AVG, RuntimeError, "floating"),
        (x[:1].expand(3), ReduceOp.SUM, RuntimeError, "share one memory location"),
        (x.to_sparse(), ReduceOp.SUM, NotImplementedError, "dense"),
    ]:
        with pytest.raises(error, match=message):
            all_reduce(tensor, op, group)
    outside = dist.GroupMember.NON_GROUP_MEMBER
    with pytest.warns(UserWarning, match="not a member"):
        all_reduce(x, group=outside)
    with pytest.raises(ValueError, match="not a member"):
        rr.distributed.shard_range(3, outside)
    assert x.tolist() == [1, 1, 1]


def test_bad_arguments(ranks):
    ranks.run(2, refuse)


@rr.use_backend("reference")
def reduce_in_the_background(group):
    stack, mine = stack_and_mine(group, [4, 9])
    first = dist.get_rank(group) == 0
    if not first:
        dist.barrier(group)
    works = [all_reduce(row, group=group, async_op=True) for row in mine[:3]]
    if first:  # the others have not begun
        assert not works[0].is_completed()
        with pytest.raises(RuntimeError, match="did not finish"):
            works[0].wait(timedelta(milliseconds=1))
        dist.barrier(group)
    assert_same_bits(
        rr.distributed.reduce_shards("sum", stack[:1], 0, group), stack[0] * 2 + stack[0]
    )
    all_reduce(mine[3], group=group)
    assert all(work.is_completed() and work.wait() for work in works)
    assert isinstance(works[1], dist.Work)
    assert_same_bits(works[1].get_future().wait()[0], rr.sum(stack[:, 1], 0))
    assert_same_bits(mine, rr.sum(stack, 0))


def test_async_calls_overlap_with_other_collectives(ranks):
    ranks.run(3, reduce_in_the_background)


@rr.use_backend("reference")
def train_with_the_hook(group):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 17), nn.Linear(17, 1))

    def gradients(model, batch):
        model.zero_grad()
        model(batch).square().mean().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    batches, mine = stack_and_mine(group, [8, 5])
    expected = rr.mean(torch.stack([gradients(build(), batch) for batch in batches]), 0)
    for megabytes in (1e-5, 1e-3, 25):
        model = nn.parallel.DistributedDataParallel(
            build(), process_group=group, bucket_cap_mb=megabytes
        )
        model.register_comm_hook(group, ddp_hook)
        for _ in range(2):  # the buckets are reordered after the first pass
            assert_same_bits(gradients(model, mine), expected, megabytes)


def test_ddp_gradients_do_not_depend_on_buckets(ranks):
    ranks.run(3, train_with_the_hook)

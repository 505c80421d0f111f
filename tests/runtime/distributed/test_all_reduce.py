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
from helpers import assert_same_bits, slow_except, values
from reduce_runtime.distributed import (
    _collectives,
    _peers,
    all_reduce,
    ddp_hook,
    reduce_scatter,
    use_in_fsdp,
)

needs_torch_2_9 = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="the override and FSDP2's hook need it"
)


def stack_and_mine(group, shape, dtype=torch.float32):
    stack = values((dist.get_world_size(group), *shape), dtype)
    return stack, stack[dist.get_rank(group)].clone()


@rr.use_backend("reference")
@mock.patch.multiple(_collectives, BUFFER_BYTES=1000, PART_BYTES=200)
@mock.patch.object(_peers, "GATHERED_BYTES", 100)
def reduce_in_messages(group):
    stack, mine = stack_and_mine(group, [1004])
    for message in mine.split([0, 1, 2, 5, 29, 251, 716]):
        assert all_reduce(message, group=group) is None
    assert_same_bits(mine, rr.sum(stack, 0))

    size, rank = dist.get_world_size(group), dist.get_rank(group)
    for width in (0, 1, 167):
        stack, mine = stack_and_mine(group, [size, width], torch.bfloat16)
        expected, output = rr.mean(stack, 0)[rank], mine.new_empty(width)
        for input in (mine, mine.view(-1), list(mine)):
            reduce_scatter(output.zero_(), input, ReduceOp.AVG, group)
            assert_same_bits(output, expected)
        assert_same_bits(mine, stack[rank])
        for output in (mine.new_empty(width, 2)[:, 1], mine[0]):  # strided; within the input
            reduce_scatter(output, mine, ReduceOp.AVG, group, async_op=True).wait()
            assert_same_bits(output, expected)
    uneven = [0, 301, 7, 1, 52, 2][:size]
    stack, mine = stack_and_mine(group, [sum(uneven)])
    reduce_scatter(output := torch.empty(uneven[rank]), mine.split(uneven), group=group)
    assert_same_bits(output, rr.sum(stack, 0).split(uneven)[rank])


@pytest.mark.parametrize("size", slow_except(range(1, 7), 1, 3))
def test_the_tree_over_ranks_whatever_the_message_size(ranks, size):
    ranks.run(size, reduce_in_messages)


def reduce_a_large_tensor(group):
    stack, mine = stack_and_mine(group, [_collectives.BUFFER_BYTES // 4 + 1001])
    all_reduce(mine, group=group)
    assert_same_bits(mine, (stack[0] + stack[1]) + stack[2])


@pytest.mark.slow
def test_several_buffers_on_the_cpu_backend(ranks):
    ranks.run(3, reduce_a_large_tensor)


@rr.use_backend("reference")
def reduce_every_way(group):
    def folded(join):
        return lambda stack, dim: functools.reduce(join, stack)

    for op, dtype, expected in [
        (ReduceOp.SUM, torch.bfloat16, rr.sum),
        (ReduceOp.SUM, torch.complex64, rr.sum),
        (ReduceOp.SUM, torch.complex128, rr.sum),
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
    for input, message in [(torch.ones(5), "a part for each of 2"), (torch.ones(6).half(), "16")]:
        with pytest.raises(RuntimeError, match=message):
            reduce_scatter(x, input, group=group)
    with pytest.raises(ValueError, match="call fully_shard first"):
        use_in_fsdp(nn.Linear(1, 1))
    outside = dist.GroupMember.NON_GROUP_MEMBER
    with pytest.warns(UserWarning, match="not a member"):
        all_reduce(x, group=outside)
    with pytest.raises(ValueError, match="not a member"):
        rr.distributed.shard_range(3, outside)
    assert x.tolist() == [1, 1, 1]


def test_bad_arguments(ranks):
    ranks.run(2, refuse)


@rr.use_backend("reference")
def disagree(group):
    x, odd = torch.ones(6, 2), dist.get_rank(group) == 1
    for call, message in [
        (lambda: all_reduce(x[:2], group=group), r"\(6, 2\), but rank 1 has .* \(2, 2\)"),
        (lambda: all_reduce(x[:0], group=group), r"\(0, 2\)"),
        (lambda: all_reduce(torch.ones(10**6), group=group), "1000000"),
        (lambda: all_reduce(x.view(2, 6), group=group), r"\(2, 6\)"),
        (lambda: all_reduce(x.int(), group=group), "int32"),
        (lambda: all_reduce(x, ReduceOp.MAX, group, async_op=True).wait(), "MAX"),
        (lambda: reduce_scatter(x[:2], x, group=group), r"called reduce_scatter\(\)"),
        (lambda: rr.distributed.reduce_shards("sum", x, 0, group), r"called reduce_shards\(\)"),
    ]:
        with pytest.raises(RuntimeError, match=f"the ranks disagree.*{message}"):
            call() if odd else all_reduce(x, group=group)
    all_reduce(x, group=group)
    assert x.eq(3).all()


def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    ranks.run(3, disagree)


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


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 17), nn.Linear(17, 1))


def gradients(model, batch):
    model.zero_grad()
    model(batch).square().mean().backward()
    grads = [parameter.grad for parameter in model.parameters()]
    return torch.cat([getattr(grad, "full_tensor", grad.detach)().flatten() for grad in grads])


@rr.use_backend("reference")
def train_with_the_hook(group):
    batches, mine = stack_and_mine(group, [8, 5])
    expected = rr.mean(torch.stack([gradients(build(), batch) for batch in batches]), 0)
    for megabytes in (1e-5, 1e-3, 25):
        model = nn.parallel.DistributedDataParallel(
            build(), process_group=group, bucket_cap_mb=megabytes
        )
        model.register_comm_hook(group, ddp_hook)
        for _ in range(2):  # the buckets are reordered after the first pass
            assert_same_bits(gradients(model, mine), expected, megabytes)


@rr.use_backend("reference")
def train_with_fsdp(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    mesh = DeviceMesh.from_group(group, "cpu")
    batches, mine = stack_and_mine(group, [8, 5])
    stack = torch.stack([gradients(build(), batch) for batch in batches])
    for wrapped, factor, expected in [
        ([], None, rr.mean(stack, 0)),
        ([0, 3], None, rr.mean(stack, 0)),
        ([], 5.0, rr.sum(stack * (1 / 5), 0)),
    ]:
        model = build()
        for module in [*(model[k] for k in wrapped), model]:
            fully_shard(module, mesh=mesh)
        if factor:
            model.set_gradient_divide_factor(factor)
        assert_same_bits(gradients(use_in_fsdp(model), mine), expected, wrapped)


@pytest.mark.slow
@needs_torch_2_9
def test_fsdp_gradients_do_not_depend_on_the_wrapping(ranks):
    ranks.run(3, train_with_fsdp)


@rr.use_backend("reference")
def call_torch_under_the_override(group):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    batches, batch = stack_and_mine(group, [8, 5])
    mean = rr.mean(torch.stack([gradients(build(), each) for each in batches]), 0)
    thirds = rr.sum(torch.stack([gradients(build(), each) * (1 / 3) for each in batches]), 0)
    stack, mine = stack_and_mine(group, [3, 40])
    total, rank = rr.sum(stack, 0), dist.get_rank(group)
    with rr.override(ops="collectives", strict=True) as handle:
        dist.all_reduce(whole := mine.clone(), group=group, async_op=True).wait()
        assert_same_bits(whole, total)
        dist.reduce_scatter(part := torch.empty(40), list(mine), group=group)
        assert_same_bits(part, total[rank])
        assert_same_bits(functional.all_reduce_coalesced(list(mine), "sum", group)[2] * 1, total[2])
        parts = functional.reduce_scatter_tensor_coalesced([mine], "sum", [0], group)
        assert_same_bits(parts[0][0] * 1, total[rank])
        ddp = nn.parallel.DistributedDataParallel(build(), process_group=group, bucket_cap_mb=1e-3)
        assert_same_bits(gradients(ddp, batch), thirds)
        fsdp = fully_shard(build(), mesh=DeviceMesh.from_group(group, "cpu"))
        assert_same_bits(gradients(fsdp, batch), mean)
        assert len(handle.served) == 5

        dist.all_reduce(count := torch.ones(1, dtype=torch.int64), group=group)
        assert count == 3
        with pytest.raises(dist.DistError, match="the ranks disagree"):
            dist.all_reduce(torch.ones(8 if rank else 4), group=group)


@needs_torch_2_9
def test_the_collectives_group_orders_torchs_own_calls(ranks):
    ranks.run(3, call_torch_under_the_override)


def test_ddp_gradients_do_not_depend_on_buckets(ranks):
    ranks.run(3, train_with_the_hook)

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime._planner import aligned_blocks
from reduce_runtime.distributed import merge, reduce_shards, shard_range
from reduce_runtime.distributed._exchange import rounds
from streams import CASES, TANGLE, case_id, one_shot

LENGTHS = {1: [9], 2: [0, 7], 3: [5, 1, 11], 4: [3, 0, 10, 6], 5: [1, 6, 2, 9, 0]}
LENGTHS[6] = [0, 3, 7, 0, 1, 10]


def shard_of(whole, group, dim=0):
    return whole.split(LENGTHS[dist.get_world_size(group)], dim)[dist.get_rank(group)]


@rr.use_backend("reference")
def reduce_cases(group, every):
    length = sum(LENGTHS[dist.get_world_size(group)])
    for case in CASES[::-every]:
        reduction, dtype, arguments = case
        whole = values((7, length, 3), dtype)
        result = reduce_shards(reduction, shard_of(whole, group, 1), (1, 2), group, **arguments)
        expected = one_shot(reduction, whole, (1, 2), **arguments)
        assert type(result) is type(expected)
        assert_same_bits(result, expected, case_id(case))
    for shape, dims in [((length,), None), ((length, 2), 0), ((length, 0), 0), ((length, 0), None)]:
        whole = values(shape, torch.int32)
        result = reduce_shards(TANGLE, shard_of(whole, group), dims, group, salt=2)
        assert_same_bits(result, rr.reduce(TANGLE, whole, dims, salt=2), shape)


@pytest.mark.parametrize("size", LENGTHS)
def test_every_rank_gets_the_unsharded_bits(ranks, size):
    ranks.run(size, reduce_cases, 1 if size == 3 else 9)


def reduce_on_the_cpu_backend(group):
    whole = values((17, 300_000))
    expected = rr.sum(whole, 0, backend="reference")
    assert_same_bits(reduce_shards("sum", shard_of(whole, group), 0, group), expected)


def test_large_outputs_on_the_cpu_backend(ranks):
    ranks.run(3, reduce_on_the_cpu_backend)


@rr.use_backend("reference")
def merge_streams(group):
    for length in (50, 4):  # of 4, some ranks have no chunk at all
        whole, mine = values((length, 5)), shard_range(length, group)
        accumulator = rr.Accumulator("var_mean", 0, mine.start)
        for start in mine[::3]:
            accumulator.update(whole[start : min(start + 3, mine.stop)])
        for _ in range(2):
            assert_same_bits(merge(accumulator, group), rr.var_mean(whole, 0))
        assert (accumulator.start, accumulator.stop) == (mine.start, mine.stop)
    return shard_range(9, group)


def test_merge_of_streams_dealt_by_shard_range(ranks):
    shares = ranks.run(6, merge_streams)
    assert [list(share) for share in shares] == [[0, 1], [2, 3], [4, 5], [6], [7], [8]]


@rr.use_backend("reference")
def count_traffic(group, length, outputs):
    shard = torch.ones(()).expand(len(shard_range(length, group)), outputs)
    with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as batches:
        assert reduce_shards("sum", shard, 0, group).eq(length).all()
    operations = [operation for call in batches.call_args_list for operation in call.args[0]]
    sent = sum(o.tensor.nbytes for o in operations if o.op is dist.isend)
    return sent, sum(o.tensor.nbytes for o in operations) - sent


def planned_traffic(rank, size, length, outputs):
    """The states that a rank sends and receives, for even shards."""
    sent = received = 0
    for peers in rounds(rank, size, outputs):
        blocks = {
            p.rank: len(aligned_blocks(p.team.start * length // size, p.team.stop * length // size))
            for p in peers
        }
        mine = next(len(peer.outputs) for peer in peers if peer.rank == rank)
        for peer in (peer for peer in peers if peer.rank != rank):
            sent += blocks[rank] * len(peer.outputs) + mine
            received += blocks[peer.rank] * mine + len(peer.outputs)
    return sent, received


def test_only_slices_of_states_travel(ranks):
    measured = ranks.run(6, count_traffic, 6 * 123, 600)
    planned = [planned_traffic(rank, 6, 6 * 123, 600) for rank in range(6)]
    assert measured == [(4 * sent, 4 * received) for sent, received in planned]


@pytest.mark.parametrize("size", [2, 96, 1021, 1024])
def test_traffic_does_not_grow_with_the_world(size):
    length, outputs = 10**9 + 7, 2**20
    for rank in (0, size // 3, size - 1):
        assert max(planned_traffic(rank, size, length, outputs)) < 2 * math.log2(length) * outputs


@pytest.mark.parametrize(("length", "most"), [(2**30, (2, 2)), (10**9 + 7, (30, 25))])
def test_the_documented_traffic_at_1024_ranks(length, most):
    traffic = [planned_traffic(rank, 1024, length, 2**20) for rank in range(1024)]
    assert tuple(math.ceil(max(way) / 2**20) for way in zip(*traffic, strict=True)) == most


@rr.use_backend("reference")
def disagree(group):
    rank = dist.get_rank(group)
    x = torch.ones(2, 3)
    other = rr.Reduction(name="sum", identity=0, combine=lambda a, b: a - b)
    odd_ones = [
        ({"reduction": "mean"}, "rank 0 has sum.* but rank 1 has mean"),
        ({"reduction": other}, "another definition"),
        ({"shard": x.double()}, "float32.*float64"),
        ({"shard": x[:0, :2]}, r"\(\*, 3\).*\(\*, 2\)"),
        ({"dims": 1}, r"dims=\(1,\)"),
        ({"keepdim": True}, "keepdim"),
        ({"dims": 5}, "out of range"),
        ({"reduction": "median"}, "median"),
        ({"shard": None}, "must be a Tensor"),
        ({"backend": "abacus"}, "abacus"),
    ]
    for change, message in odd_ones:
        arguments = {"reduction": "sum", "shard": x, "dims": 0, **(change if rank == 1 else {})}
        with pytest.raises(Exception if rank == 1 else RuntimeError, match=message):
            reduce_shards(**arguments, group=group)

    def stream(name="sum", start=2 * rank, chunk=x):
        accumulator = rr.Accumulator(name, 0, start)
        return accumulator if chunk is None else accumulator.update(chunk)

    for odd, message in [
        (stream("amax"), "amax"),
        (stream("amax", chunk=None), "amax"),
        (stream(chunk=x.half()), "float16"),
        (stream(start=3), "rank 0 stops at 2 and rank 1 starts at 3, which leaves a gap"),
        (stream(start=1), "an overlap"),
        (x, "expected an Accumulator"),
    ]:
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            merge(odd if rank == 1 else stream(), group)
    with pytest.raises(ValueError, match="rank 0 starts at 1"):
        merge(stream(start=2 * rank + 1), group)
    with pytest.raises(RuntimeError, match="no rank has had a chunk"):
        merge(stream(start=0, chunk=None), group)
    with pytest.raises(IndexError, match="size 0"):
        reduce_shards("amax", x[:0], 0, group)
    assert merge(stream(), group).tolist() == [6, 6, 6]


def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    ranks.run(3, disagree)


def pass_a_dtensor(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    whole = values((8, 3))
    local = whole.chunk(2)[dist.get_rank(group)]
    sharded = DTensor.from_local(local, DeviceMesh.from_group(group, "cpu"), [Shard(0)])
    with pytest.raises((TypeError, RuntimeError), match="reduce_shards"):
        rr.sum(sharded, 0)
    with pytest.raises(TypeError, match="to_local"):
        reduce_shards("sum", sharded, 0, group)
    with rr.use_backend("reference"):
        assert_same_bits(reduce_shards("sum", sharded.to_local(), 0, group), rr.sum(whole, 0))


def test_a_dtensor_is_pointed_to_reduce_shards(ranks):
    ranks.run(2, pass_a_dtensor)

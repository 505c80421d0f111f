from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reduce_runtime as rr
from helpers import assert_same_bits, slow_except, values
from reduce_runtime._runtime.planner import aligned_blocks
from reduce_runtime.distributed import matmul_shards, merge, reduce_shards, shard_range
from reduce_runtime.distributed._peers import Peers
from reduce_runtime.distributed._shards import even_share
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


@pytest.mark.parametrize("size", slow_except(LENGTHS, 3))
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


def states_sent(group, call):
    """How many elements of states a call sends, to this rank's own slice too."""
    with mock.patch.object(Peers, "all_to_all", autospec=True, side_effect=Peers.all_to_all) as spy:
        call()
    return sum(len(each.args[1]) for each in spy.call_args_list)


def block_counts(length, size):
    shares = [even_share(range(length), size, rank) for rank in range(size)]
    return [len(aligned_blocks(share.start, share.stop)) for share in shares]


@rr.use_backend("reference")
def count_traffic(group, length, outputs):
    shard = torch.ones(()).expand(len(shard_range(length, group)), outputs)
    return states_sent(group, lambda: reduce_shards("sum", shard, 0, group))


def test_only_the_states_of_blocks_travel(ranks):
    assert ranks.run(6, count_traffic, 738, 600) == [600 * n for n in block_counts(738, 6)]


@pytest.mark.parametrize(
    ("length", "size", "most", "total"),
    [(2**30, 1024, 1, 1024), (10**9 + 7, 1024, 31, 20_837)],
)
def test_the_documented_traffic(length, size, most, total):
    counts = block_counts(length, size)
    assert (max(counts), sum(counts)) == (most, total)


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


@rr.use_backend("reference")
def multiply_shards(group):
    rank, lengths = dist.get_rank(group), LENGTHS[dist.get_world_size(group)]
    for left, right, dtype, cuts in [
        ((2, 3, -1), (-1, 5), torch.bfloat16, lengths),
        ((4, -1), (2, -1, 1), torch.float32, [n * 7 for n in lengths]),
        ((-1,), (-1,), torch.complex64, lengths),
        ((2, -1), (-1, 3), torch.float32, [0] * (len(lengths) - 1) + [1]),
        ((2, -1), (-1, 3), torch.float32, [0] * len(lengths)),
        ((0, -1), (-1, 3), torch.float32, lengths),
    ]:
        dims = left.index(-1), right.index(-1)
        shapes = [[sum(cuts) if n < 0 else n for n in shape] for shape in (left, right)]
        wholes = [values(shape, dtype, seed).requires_grad_() for seed, shape in enumerate(shapes)]

        def mine(tensors, cuts=cuts, dims=dims):
            return [x.split(cuts, dim)[rank] for x, dim in zip(tensors, dims, strict=True)]

        shards, expected = mine(wholes), rr.matmul(*wholes)
        result, seed = matmul_shards(*shards, group), values(expected.shape, dtype)
        assert_same_bits(result, expected, shapes)
        gradients = mine(torch.autograd.grad(expected, wholes, seed))
        assert_same_bits(torch.autograd.grad(result, shards, seed), gradients, shapes)

    x = torch.ones(2, 3)
    for odd, message in [((x[:1], x.T), "the ranks disagree"), ((x, x), "cannot multiply")]:
        with pytest.raises(RuntimeError, match=message):
            matmul_shards(*odd if rank == 1 else (x, x.T), group)
    assert matmul_shards(x.numpy(), x.T.numpy(), group).tolist() == [[3 * len(lengths)] * 2] * 2
    whole = values((sum(lengths), 2))
    shard = shard_of(whole, group)
    result = reduce_shards("vecdot", (shard, shard[:, :1]), 0, group)
    assert_same_bits(result, rr.vecdot(whole, whole[:, :1], dim=0))


@pytest.mark.parametrize("size", [2, 3])
def test_a_product_of_shards_and_its_gradients_have_the_unsharded_bits(ranks, size):
    ranks.run(size, multiply_shards)


def count_states_of_a_product(group, each):
    a, b = torch.ones(4, each), torch.ones(each, 6)
    return states_sent(group, lambda: matmul_shards(a, b, group)) / 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "states"), [(4096, [1] * 8), (11_008, [4, 6, 4, 7, 6, 4, 7, 5])]
)
def test_the_documented_states_of_a_product_on_8_ranks(ranks, hidden, states):
    assert block_counts(hidden, 8) == states
    assert ranks.run(4, count_states_of_a_product, hidden // 8) == states[:4]

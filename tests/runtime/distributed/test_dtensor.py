import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime._record.comparison import Comparison
from reduce_runtime._record.file import Reader
from streams import CASES, case_id, one_shot

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="the override needs it")


def mesh_of(group):
    return DeviceMesh.from_group(group or dist.group.WORLD, "cpu")


def spread(whole, mesh, *placements):
    sharded = distribute_tensor(whole.detach(), mesh, placements, src_data_rank=None)
    return sharded.requires_grad_(whole.requires_grad)


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def gathered(results):
    return [
        x.full_tensor() + 0 if x.is_complex() else x.full_tensor().clone() for x in listed(results)
    ]


def check(function, wholes, shards, context=""):
    """The results, and the gradients of the first."""
    expected, actual = listed(function(*wholes)), listed(function(*shards))
    assert_same_bits(gathered(actual), expected, context)
    if expected[0].requires_grad:
        seed, mesh = values(expected[0].shape, expected[0].dtype), actual[0].device_mesh
        gradients = torch.autograd.grad(expected[0], wholes, seed)
        seed = spread(seed, mesh, *[Replicate()] * mesh.ndim)
        assert_same_bits(gathered(torch.autograd.grad(actual[0], shards, seed)), gradients, context)


@rr.use_backend("reference")
def reduce_every_way(group):
    mesh = mesh_of(group)
    for number, case in enumerate(CASES[2::3]):
        reduction, dtype, arguments = case
        whole = values((2, [7, 2, 6][number % 3], 3), dtype)  # uneven, empty and even shards
        whole.requires_grad_(dtype.is_floating_point or dtype.is_complex)

        def function(x, reduction=reduction, arguments=arguments):
            return one_shot(reduction, x, (1, 2), **arguments)

        with mock.patch.object(DTensor, "redistribute", side_effect=AssertionError("data moved")):
            results = listed(function(shard := spread(whole, mesh, Shard(1))))
            if results[0].requires_grad:
                results[0].backward(torch.ones_like(results[0]))
        check(function, [whole], [shard], case_id(case))

    wholes = [values((7, 4)).requires_grad_(), values((4,), seed=1).requires_grad_()]
    for function in [
        lambda x, w: rr.functional.layer_norm(x, (4,), w),
        lambda x, w: rr.cumsum(rr.vecdot(x, w), 0),
        lambda x, w: rr.map(lambda x, w: x * w * rr.scalar.index(), x, w),
        lambda x, w: torch.autograd.grad(rr.var(rr.matmul(x, w)), x, create_graph=True)[0],
    ]:
        check(function, wholes, [spread(x, mesh, Shard(0)) for x in wholes])


@pytest.mark.slow
def test_reductions_and_their_gradients_have_the_bits_of_the_whole(ranks):
    ranks.run(3, reduce_every_way)


@rr.use_backend("reference")
def place_every_way(group):
    mesh, whole = init_device_mesh("cpu", (2, 3)), values((5, 4, 7)).requires_grad_()
    mask = values((4, 7), torch.bool)
    for placements in [
        (Shard(0), Shard(1)),
        (Shard(1), Shard(1)),
        (Shard(-1), Shard(0)),
    ]:
        for function in [
            lambda x: rr.var(x, (1, 2)),
            lambda x: rr.max(x, 2),
            lambda x: rr.std(x, 1, where=mask),
            lambda x: rr.softmax(x, 1),
            lambda x: rr.map(lambda x: x * rr.scalar.index(), x),
        ]:
            check(function, [whole], [spread(whole, mesh, *placements)], placements)
    assert rr.sum(spread(whole, mesh, Shard(2), Shard(0)), 0).placements == (Shard(1), Replicate())
    leaf = spread(whole, mesh, Shard(1), Shard(2))  # its seed is sharded along a dim of size 1
    rr.sum(leaf, 0, keepdim=True).backward(spread(whole[:1], mesh, Shard(0), Shard(1)).detach())
    assert_same_bits(gathered(leaf.grad), [whole.detach()[:1].expand(5, 4, 7)])

    whole = whole.detach()
    for small in (whole[:1], whole[:0], whole[:, :0]):
        check(lambda x: rr.sum(x, 0), [small], [spread(small, mesh, Shard(0), Shard(1))])
    partial = DTensor.from_local(whole * (1.1 + dist.get_rank()), mesh, [Shard(0), Partial()])
    check(rr.var, [partial.full_tensor()], [partial])

    sharded = spread(whole, mesh, Shard(0), Shard(1))
    out = spread(torch.zeros(4, 7), mesh, Shard(1), Replicate())
    assert rr.sum(sharded, 0, out=out) is out
    assert_same_bits(gathered(out), [rr.sum(whole, 0)])
    for call, error, message in [
        (lambda: rr.sum(sharded, 1, out=out), RuntimeError, "resized"),
        (lambda: rr.sum(sharded, 0, out=torch.zeros(4, 7)), RuntimeError, "out must be one"),
        (lambda: rr.distributed.reduce_shards("sum", sharded), TypeError, "to_local"),
        (
            lambda: rr.sum(spread(whole[: 4 + dist.get_rank() % 2], mesh_of(None), Shard(0))),
            RuntimeError,
            "disagree",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.slow
def test_any_placement_on_a_mesh_of_two_dims(ranks):
    ranks.run(6, place_every_way)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 42), nn.ReLU(), nn.Linear(42, 2))


@rr.use_backend("reference")
def call_torch(group):
    mesh, whole = mesh_of(group), values((11, 3)).requires_grad_()
    with rr.override(ops="reductions", strict=True) as handle:
        for function in [
            torch.sum,
            torch.norm,
            lambda x: x.mean(0),
            lambda x: x.var(0),
            lambda x: x.argmax(0),
            lambda x: x.amax(1),
            lambda x: x.nanmean(),
            lambda x: nn.functional.mse_loss(x.detach(), x.detach() * 2),
        ]:
            check(function, [whole], [spread(whole, mesh, Shard(0))], function)
        assert handle.served["sum"] >= 2
        with pytest.raises(rr.BackendError, match="partial result"):
            nn.functional.mse_loss(x := spread(whole, mesh, Shard(0)), x.detach())

        norms = []
        for foreach in (True, False):
            plain, sharded = model(), fsdp.fully_shard(model(), mesh=mesh)
            for ours, theirs in zip(sharded.parameters(), plain.parameters(), strict=True):
                theirs.grad = values(theirs.shape)
                ours.grad = spread(theirs.grad.clone(), mesh, *ours.placements)
            norm, expected = (
                nn.utils.clip_grad_norm_(each.parameters(), 1.0, foreach=foreach)
                for each in (sharded, plain)
            )
            assert_same_bits(gathered(norm), [expected])
            assert_same_bits(gathered(sharded[0].weight.grad), [plain[0].weight.grad])
            norms.append(expected.item())
    return norms


def test_torchs_spellings_and_the_clipped_norm_do_not_depend_on_the_ranks(ranks):
    assert (
        len({norm for size in (1, 3) for norms in ranks.run(size, call_torch) for norm in norms})
        == 1
    )


@rr.use_backend("reference")
def run_tensor_parallel(group):
    with rr.override(ops="all", strict=True):
        for dtype in (torch.float32, torch.bfloat16):
            plain, x = model().to(dtype), torch.rand(2, 3, 5).to(dtype).requires_grad_()
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallel = parallelize_module(copy.deepcopy(plain), mesh_of(group), plan)
            expected, actual = plain(x), parallel(x)
            assert_same_bits(actual.clone(), expected)
            seed = torch.rand(expected.shape).to(dtype)
            wanted = torch.autograd.grad(expected, [x, *plain.parameters()], seed)
            dx, *rest = torch.autograd.grad(actual, [x, *parallel.parameters()], seed)
            assert_same_bits([dx.clone(), *gathered(rest)], wanted)
            with torch.inference_mode():
                assert_same_bits(parallel(x.detach()).clone(), expected)

        # The norm's input is a collective's pending result.
        plain, tokens = nn.Sequential(nn.Embedding(9, 12), nn.RMSNorm(12)), torch.arange(9)
        plan = {"0": RowwiseParallel(input_layouts=Replicate())}
        parallel = parallelize_module(copy.deepcopy(plain), mesh_of(group), plan)
        assert_same_bits(parallel(tokens).clone(), plain(tokens))


@pytest.mark.slow
def test_tensor_parallel_layers_have_the_unsharded_bits(ranks):
    ranks.run(3, run_tensor_parallel)


def digests_of_shards(group):
    mesh = mesh_of(group)
    for dtype in (torch.float32, torch.int64, torch.complex64):
        x = values((7, 5), dtype)
        for placement in (Shard(0), Shard(1), Replicate()):
            assert rr.digest(spread(x, mesh, placement)) == rr.digest(x)
    partial = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    assert rr.digest(partial) == rr.digest(torch.full([4], float(mesh.size())))


@pytest.mark.slow
def test_sharding_changes_no_digest(ranks):
    ranks.run(3, digests_of_shards)


def recorded_with_a_flipped_bit(group, folder):
    mesh, paths = mesh_of(group), []
    for flip in (0, 0, 1):
        with rr.override(), rr.record(folder / f"{len(paths)}.rec"):
            torch.manual_seed(0)
            model = fsdp.fully_shard(nn.Linear(4, 6), mesh=mesh)
            model.weight.detach().to_local().numpy().view("int32")[0, 0] ^= (
                flip * mesh.get_local_rank()
            )
            optimizer = torch.optim.SGD(model.parameters())
            model(torch.eye(4)).square().sum().backward()
            optimizer.step()
        paths.append(folder / f"{len(paths)}.rank{dist.get_rank()}.rec")
    same, other = (
        Comparison.from_readers([Reader(paths[0]), Reader(path)], "ab") for path in paths[1:]
    )
    return same.agrees, other.difference.at_fault, "\n".join(other.lines)


@pytest.mark.slow
def test_a_record_of_fsdp_blames_no_operator_for_another_ranks_shard(ranks, tmp_path):
    innocent, guilty = ranks.run(2, recorded_with_a_flipped_bit, tmp_path)
    assert innocent[:2] == guilty[:2] == (True, False), (innocent, guilty)
    assert "other ranks" in innocent[2] and "all_gather_inputs[0] differs" in guilty[2]

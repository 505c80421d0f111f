"""A DTensor draws its part of what one process draws for the whole."""

import contextlib
import functools
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import checkpoint

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from stand_ins import on_stand_in

pytestmark = [needs_override, pytest.mark.slow]


def seeded(x, seed=5):
    return torch.Generator(x.device).manual_seed(seed)


def in_inference_mode(x):
    with torch.inference_mode():
        return F.dropout(x, 0.3) + F.dropout1d(x, 0.3)


def by_row(x):
    with rr.seed_rows(range(len(x))):
        return torch.randn_like(x)


def with_gradient(function, x):
    y = function(x.requires_grad_())
    return y.detach() + torch.autograd.grad(y, x, y.detach())[0]


#: Each takes values between 0 and 1. With these no rank holds more than its shard.
BY_SHARD = {
    "uniform_": lambda x: x.uniform_(-1, 2),
    "normal_": lambda x: x.normal_(1, 2),
    "exponential_": lambda x: x.exponential_(),
    "geometric_": lambda x: x.geometric_(0.2),
    "log_normal_": lambda x: x.log_normal_(),
    "cauchy_": lambda x: x.cauchy_(),
    "bernoulli_": lambda x: x.bernoulli_(0.4),
    "rand_like": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.complex64),
    "dropout": lambda x: with_gradient(F.dropout, x),
    "dropout_": lambda x: F.dropout(x, 0.3, inplace=True),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
}
DRAWS = BY_SHARD | {
    "generator": lambda x: x.normal_(generator=seeded(x)),
    "some rows": lambda x: (x[1:3].normal_(), x)[1],
    "a view of a view": lambda x: (x.data.transpose(0, 2)[1][:, 1:].uniform_().mul_(3), x)[1],
    "transposed": lambda x: x.transpose(0, 2).normal_(),
    "trunc_normal_": lambda x: nn.init.trunc_normal_(x, a=-1, b=1),
    "narrow trunc_normal_": lambda x: nn.init.trunc_normal_(x, a=0, b=0.5),
    "dropout1d": lambda x: F.dropout1d(x),
    "inference": in_inference_mode,
    "seed_rows": by_row,
    "bernoulli": torch.bernoulli,
    "bernoulli of a number": lambda x: torch.bernoulli(x, 0.3),
    "bernoulli_ of a tensor": lambda x: x.bernoulli_(x),
    "bernoulli with out": lambda x: torch.bernoulli(x, out=torch.empty_like(x)),
    "normal": lambda x: torch.normal(x, x),
    "poisson": torch.poisson,
    "dirichlet": lambda x: torch._sample_dirichlet(x),
    "gamma": lambda x: with_gradient(torch._standard_gamma, x),
    "random_": lambda x: x.random_(1000),
    "randint_like": lambda x: torch.randint_like(x, 1000, dtype=torch.int64),
}


@contextlib.contextmanager
def strictly():
    with rr.use_backend("reference"), rr.override(strict=True) as handle:
        yield
    assert handle.reproducible, handle.report()


def mesh_of(group):
    return DeviceMesh.from_group(group or dist.group.WORLD, "cpu")


def chances(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 0.9 + 0.05


def check(function, whole, mesh, *placements, context=""):
    """Only the mesh's first rank has the seed. Each generator moves as it would for the whole."""
    torch.manual_seed(0)
    expected = function(whole.clone())
    torch.manual_seed(sum(mesh.get_coordinate()))
    before = torch.get_rng_state()
    actual = function(distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None))
    context, after = f"{context} {placements}", torch.get_rng_state()
    assert_same_bits(actual.full_tensor().clone(), expected, context)
    torch.set_rng_state(before)
    function(whole.clone())
    if "trunc" not in context or not any(mesh.get_coordinate()):  # its draws depend on the values
        assert torch.equal(after, torch.get_rng_state()), context
    return actual


def draw_every_way(group):
    mesh = mesh_of(group)
    with strictly():
        for name, function in DRAWS.items():
            placements = (
                Shard(1),
                Shard(0),
                Shard(2),
                Replicate(),
            )  # empty, uneven and even shards
            for placement in (
                placements if name in ("normal_", "dropout", "random_") else [Shard(1)]
            ):
                y = check(function, chances(7, 2, 6), mesh, placement, context=name)
                assert name not in BY_SHARD or y.placements == (placement,)
        for shape, placement in [((), Replicate()), ((1,), Shard(0)), ((0, 4), Shard(1))]:
            for name in ("normal_", "dropout", "random_"):
                check(DRAWS[name], chances(*shape), mesh, placement, context=name)
        for dim in (0, 1):
            check(lambda x: torch.multinomial(x, 2), chances(4, 5), mesh, Shard(dim))
        check(lambda x: F.rrelu(x - 0.5, training=True), chances(4, 5), mesh, Shard(1))
        for name in ("rand", "randn"):
            torch.manual_seed(0)
            x = getattr(dtensor, name)(
                4, 5, device_mesh=mesh, placements=[Shard(1)], requires_grad=True
            )
            torch.manual_seed(0)
            assert x.requires_grad and x.is_leaf
            assert_same_bits(x.detach().full_tensor(), getattr(torch, name)(4, 5))
        assert dtensor.ones(4, device_mesh=mesh).full_tensor().tolist() == [1] * 4


def test_every_operator_draws_its_part_of_the_whole(ranks):
    ranks.run(3, draw_every_way)


def draw_beside_modes(group):
    from torch.distributed.tensor.debug import CommDebugMode

    def selectively_checkpointed(x):
        saved = [torch.ops.aten.mm.default]
        contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
        return checkpoint.checkpoint(F.dropout, x, use_reentrant=False, context_fn=contexts)

    def watched(function, x):
        with CommDebugMode() as mode:
            y = function(x)
        assert all("broadcast" in str(name) for name in mode.get_comm_counts())
        return y

    def attention(x):
        zeros = torch.zeros_like(x)  # so each weight is 1/4, and the result shows the mask
        return F.scaled_dot_product_attention(zeros, zeros, x, dropout_p=0.5)

    mesh = mesh_of(group)
    with strictly():
        check(lambda x: with_gradient(selectively_checkpointed, x), chances(5, 4), mesh, Shard(1))
        for name, function in BY_SHARD.items():
            check(functools.partial(watched, function), chances(5, 4), mesh, Shard(1), context=name)
        check(attention, torch.eye(4).repeat(2, 2, 1, 1), mesh, Shard(1))


def test_only_a_key_travels_and_dispatch_modes_change_nothing(ranks):
    ranks.run(2, draw_beside_modes)


def write_through_views(group, mode):
    def write(x):
        x[1].zero_()
        x[2:].T[1].add_(5)
        x.split(3)[1].mul_(2)
        x.unsqueeze(0).narrow(1, 4, 1).fill_(7)
        x.chunk(2, 1)[1].neg_()
        x.data[1].sub_(4)
        torch.neg(x[3], out=x[3])
        return x

    with strictly(), getattr(torch, mode)():
        x = distribute_tensor(chances(5, 4), mesh_of(group), [Shard(0)])
        assert_same_bits(write(x).full_tensor(), write(chances(5, 4)))
        torch.save([x[0], x[0].detach()], file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()))


def write_to_copies(group):
    def stale(x):
        kept = x[:2]
        x.mul_(2)
        kept.add_(1)

    def twice(x):
        kept = x[:2]
        kept.mul_(2)[0].add_(1)

    for write, is_clean in [
        (lambda x: x[1].data.zero_(), False),
        (lambda x: torch.neg(x[1], out=x[1].detach()), False),
        (stale, False),
        (twice, True),
        (lambda x: x[:, 1].data.zero_(), True),
        (lambda x: x[1].detach().clone().zero_(), True),
    ]:
        x, whole = distribute_tensor(chances(5, 4), mesh_of(group), [Shard(0)]), chances(5, 4)
        with rr.override() as handle:
            write(x), write(whole)
        assert handle.reproducible == is_clean == torch.equal(x.full_tensor(), whole)
        assert is_clean != ("gathered copy" in handle.report())


def test_a_write_that_cannot_reach_the_shards_spoils_the_verdict(ranks):
    ranks.run(2, write_to_copies)


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_a_write_through_a_view_reaches_the_shards(ranks, mode):
    ranks.run(2, write_through_views, mode)


def model():
    return nn.Sequential(nn.Embedding(5, 7, 3), nn.Linear(7, 14), nn.Linear(14, 2), nn.Linear(2, 9))


def check_initial_weights(shard):
    def initialized(layers):
        for layer in layers:
            layer.reset_parameters()
        nn.init.trunc_normal_(layers[1].weight, std=2)
        return list(layers.parameters())

    torch.manual_seed(0)
    with torch.device("meta"):
        plain, sharded = model(), model()
        sharded = shard(sharded)
    state = torch.get_rng_state()
    initialized(sharded)  # on the meta device, which draws nothing
    assert torch.equal(state, torch.get_rng_state())
    expected, state = initialized(plain.to_empty(device="cpu")), torch.get_rng_state()
    torch.manual_seed(0)
    actual = initialized(sharded.to_empty(device="cpu"))
    assert_same_bits([x.detach().full_tensor() for x in actual], [x.detach() for x in expected])
    assert torch.equal(state, torch.get_rng_state())


def start_fsdp(group):
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_of(group)
    with strictly():
        check_initial_weights(lambda layers: fully_shard(layers, mesh=mesh))
    if mesh.size() == 2:  # without `reductions`, torch tests each shard alone in trunc_normal_
        with rr.use_backend("reference"), rr.override(ops="random"):
            check_initial_weights(lambda layers: fully_shard(layers, mesh=mesh))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_fsdp_starts_from_the_same_weights_at_any_world_size(ranks, size):
    ranks.run(size, start_fsdp)


def draw_on_a_grid(group):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.placement_types import _StridedShard

    def shard(layers):
        plan = {"1": ColwiseParallel(), "2": RowwiseParallel(), "3": ColwiseParallel()}
        return fully_shard(parallelize_module(layers, mesh["tp"], plan), mesh=mesh["dp"])

    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    with strictly():
        for placements in [
            (Shard(0), Shard(1)),
            (Shard(0), Shard(0)),
            (Replicate(), Shard(2)),
            (Shard(1), Replicate()),
            (_StridedShard(0, split_factor=2), Shard(0)),
            # An older torch cannot gather this one.
            *[(Replicate(), _StridedShard(0, split_factor=3))] * (torch.__version__ >= "2.13"),
        ]:
            for name in ("normal_", "dropout", "random_"):
                check(DRAWS[name], chances(14, 2, 3), mesh, *placements, context=name)
        check_initial_weights(shard)
        check_initial_weights(lambda layers: fully_shard(layers, mesh=mesh))
        stage = DeviceMesh("cpu", [2, 3])
        for name in ("normal_", "dropout", "random_", "bernoulli"):
            torch.manual_seed(0)
            expected, state = DRAWS[name](chances(5, 3)), torch.get_rng_state()
            torch.manual_seed(0)
            if stage.get_coordinate() or name != "dropout":
                actual = DRAWS[name](distribute_tensor(chances(5, 3), stage, [Shard(0)]))
                assert torch.equal(state, torch.get_rng_state()), name
            if stage.get_coordinate():
                assert_same_bits(actual.full_tensor(), expected, name)


def test_meshes_of_two_dims_strided_shards_and_ranks_outside_the_mesh(ranks):
    ranks.run(6, draw_on_a_grid)


def draw_wrongly(group):
    mesh = mesh_of(group)
    first = mesh.get_local_rank() == 0
    partial = DTensor.from_local(chances(4), mesh, [Partial()])
    odd = DTensor.from_local(chances(1 if first else 3), mesh, [Shard(0)], shape=(4,), stride=(1,))
    short = distribute_tensor(torch.tensor([2.0]), mesh, [Shard(0)])
    torch.manual_seed(0)
    with strictly():
        state = torch.get_rng_state()
        for call, message in [
            (lambda: short.normal_(0, -1), "std >= 0"),
            (lambda: torch.bernoulli(short), "p_in"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                call()
        assert torch.equal(state, torch.get_rng_state())
        actual = F.dropout(partial.detach().requires_grad_()).detach().full_tensor()
        torch.manual_seed(0)
        assert_same_bits(actual, F.dropout(partial.to_local() * 2))
        with torch.inference_mode():
            assert F.dropout(partial, training=False).placements == (Partial(),)
        with pytest.raises(RuntimeError, match="cannot be resized"):
            torch.rand(0, out=short)
    with rr.override():
        for x, why in [(partial, "Partial"), (odd, "not of the size")]:
            with pytest.raises(rr.BackendError, match=why):
                x.normal_()
    with rr.override(strict=False) as handle, pytest.warns(UserWarning, match="not of the size"):
        odd.normal_()
    assert not handle.reproducible


def test_errors_reach_every_rank_and_what_is_not_served_is_refused(ranks):
    ranks.run(2, draw_wrongly)


@on_stand_in("cuda")
def test_a_device_draws_the_same_without_torchs_tracker(device):
    """The group's collectives do nothing, so this process can play the second rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def draws(x, new):
        torch.empty_like(x, device="meta").normal_()
        return [x.clone().normal_(), F.dropout(x), x.clone().uniform_(generator=seeded(x)), new()]

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        where = {"device_mesh": DeviceMesh(device, [0, 1]), "placements": [Shard(1)]}
        with rr.override() as handle:
            torch.manual_seed(0)
            expected, after = draws(chances(5, 4), lambda: torch.randn(5, 4)), torch.rand(3)
            x = distribute_tensor(chances(5, 4), **where, src_data_rank=None)
            torch.manual_seed(0)
            actual = draws(x, functools.partial(dtensor.randn, 5, 4, **where))
            assert_same_bits([y.to_local().cpu() for y in actual], [y[:, 2:] for y in expected])
            assert_same_bits(torch.rand(3, device=device).cpu(), after)
    finally:
        dist.destroy_process_group()
    assert handle.reproducible and dtensor._random._rng_tracker is None

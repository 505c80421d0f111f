"""The paths for accelerators, on stand-ins.

torch's lazy device holds real data and has no backend. A gloo group that calls itself nccl takes
the collectives that a device group would.
"""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime.distributed import _collectives, _peers
from reduce_runtime.distributed._peers import Peers
from reduce_runtime.distributed._work import Work


def mix_devices(group):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    whole = values((12, 3))
    expected = rr.sum(whole, 0, backend="reference")
    accumulator = rr.Accumulator("sum").update(whole[:3])
    with pytest.warns(rr.FallbackWarning):
        accumulator.update(whole[3:5].to("lazy"))
    assert accumulator.result().device.type == "lazy"

    checkpoint = accumulator.state_dict()
    chunks = checkpoint["chunks"]
    chunks["samples"] = chunks["samples"].to("lazy")
    chunks["states"] = [[field.to("lazy") for field in state] for state in chunks["states"]]
    moved = rr.Accumulator("sum")
    moved.load_state_dict(checkpoint)
    assert moved.result().device.type == "lazy"
    for each in (accumulator, moved):
        result = each.update(whole[5:]).result()
        assert result.is_cpu
        assert_same_bits(result, expected)

    rank = dist.get_rank(group)
    shard = whole.split([5, 7])[rank].to(["cpu", "lazy"][rank])
    result = rr.distributed.reduce_shards("sum", shard, 0, group)
    assert result.device == shard.device
    assert_same_bits(result, expected)


def test_chunks_checkpoints_and_shards_on_a_device_without_a_backend(ranks):
    ranks.run(2, mix_devices)


@contextlib.contextmanager
def as_a_device_group():
    """Yields a list of the torch collectives that were called."""
    names, calls = ["all_gather_single", "all_gather_into_tensor", "all_to_all_single"], []

    def spy(name):
        real = getattr(dist, name)
        return lambda *arguments: (calls.append(name), real(*arguments))

    spies = {name: spy(name) for name in names if hasattr(dist, name)}
    with (
        mock.patch.multiple(dist, get_backend_config=lambda _: "cpu:nccl", **spies),
        mock.patch.object(Peers, "post", side_effect=AssertionError("point to point")),
        mock.patch.object(Peers, "in_background", side_effect=AssertionError("another thread")),
    ):
        yield calls


@rr.use_backend("reference")
@mock.patch.object(_peers, "GATHERED_BYTES", 100)
def call_a_device_group(group):
    size, rank, counts = dist.get_world_size(group), dist.get_rank(group), []
    with as_a_device_group() as calls:
        for length in (5, 60, 61):
            stack = values((size, length))
            rr.distributed.all_reduce(
                mine := stack[rank].clone(), group=group, async_op=True
            ).wait()
            assert_same_bits(mine, rr.sum(stack, 0))
            counts.append(len(calls))
        stack = values((size, size, 7))
        rr.distributed.reduce_scatter(mine := torch.empty(7), stack[rank], group=group)
        assert_same_bits(mine, rr.sum(stack, 0)[rank])
        counts.append(len(calls))
        whole = values((11, 3))
        shard = whole.split(3)[rank] if size == 5 and rank < 4 else whole[: 11 * (rank == 0)]
        assert_same_bits(rr.distributed.reduce_shards("sum", shard, 0, group), rr.sum(whole, 0))
        counts.append(len(calls))
        with pytest.raises(RuntimeError, match="the ranks disagree"):
            rr.distributed.all_reduce(torch.ones(8 if rank else 4), group=group)
    return counts


@pytest.mark.skipif(torch.__version__ < "2.11", reason="the stand-in cannot fill inference tensors")
@pytest.mark.parametrize("size", [2, 5])
def test_a_device_group_gets_a_constant_number_of_calls(ranks, size):
    assert ranks.run(size, call_a_device_group) == [[2, 5, 8, 10, 14]] * size


@contextlib.contextmanager
def coalescing_as_nccl_does():
    """Between the start and the end of coalescing, an all-gather is only noted."""
    noted, group = [], dist.ProcessGroup
    name = "all_gather_single" if hasattr(group, "all_gather_single") else "_allgather_base"
    real = getattr(group, name)

    def gather(self, rows, *arguments):
        if not noted:
            return real(self, rows, *arguments)
        rows.zero_()
        noted[0].append((self, rows, *arguments))

    def end(self, device):
        for call in noted.pop():
            real(*call).wait()

    methods = {"_start_coalescing": lambda *_: noted.append([]), "_end_coalescing": end}
    with as_a_device_group(), mock.patch.multiple(group, **methods, **{name: gather}):
        yield


@rr.use_backend("reference")
def coalesce(group):
    rank, stack = dist.get_rank(group), values((2, 2, 7))
    expected = rr.sum(stack, 0)
    with coalescing_as_nccl_does(), rr.override(ops="collectives", strict=True):
        for device in (torch.device("cpu"), None):
            first, second, part = *stack[rank].clone(), torch.zeros(7)
            with dist._coalescing_manager(group, device, async_ops=True) as manager:
                dist.all_reduce(first, group=group)
                dist.reduce_scatter(part, list(stack[rank]), group=group)
                dist.all_reduce(second, group=group)
                with pytest.raises(RuntimeError, match="move it out of that block"):
                    rr.distributed.all_reduce(torch.ones(3), group=group)
            manager.wait()
            assert_same_bits([first, second, part], [*expected, expected[rank]])


@needs_override
@pytest.mark.skipif(torch.__version__ < "2.11", reason="the stand-in cannot fill inference tensors")
def test_coalesced_collectives_read_only_what_has_arrived(ranks):
    ranks.run(2, coalesce)


def test_a_future_on_a_device_holds_the_tensor_and_is_what_wait_waits_for():
    tensor = SimpleNamespace(device=torch.device("cuda:1"))
    with mock.patch.object(torch.futures, "Future") as future:
        work = Work("all_reduce", None, [tensor])
    assert work.wait() and work.get_future() is future.return_value
    assert future.mock_calls == [
        mock.call(devices=[tensor.device]),
        mock.call().set_result([tensor]),
        mock.call().wait(),
    ]


@contextlib.contextmanager
def member_of(config):
    """As on CUDA, the current device is 3 on this thread and 0 on any other."""
    member = {"get_rank": lambda _: 0, "get_world_size": lambda _: 2}
    caller = threading.current_thread()
    module = SimpleNamespace(current_device=lambda: 3 * (threading.current_thread() is caller))
    with (
        mock.patch.multiple(dist, get_backend_config=lambda _: config, **member),
        mock.patch.object(torch, "get_device_module", lambda _: module),
    ):
        yield


@pytest.mark.parametrize(
    ("config", "bound", "device", "data", "summaries"),
    [
        ("cpu:gloo,cuda:gloo", None, "cuda:1", "cpu", "cpu"),
        ("cpu:gloo,cuda:nccl", None, "cuda:1", "cuda:1", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:2", "cpu", "cpu", "cpu"),
        ("cuda:nccl", None, "cpu", "cuda:3", "cuda:3"),
        ("cuda:nccl", None, "cuda:1", "cuda:1", "cuda:1"),
        ("cuda:nccl", "cuda:2", "cpu", "cuda:2", "cuda:2"),
        ("cuda:nccl", "cuda:2", "cuda:1", "cuda:2", "cuda:2"),
    ],
)
def test_all_is_sent_from_a_device_that_the_group_serves(config, bound, device, data, summaries):
    group, device = mock.Mock(bound_device_id=bound and torch.device(bound)), torch.device(device)
    with member_of(config):
        peers = Peers(group, device)
        assert (str(peers.wire(device)), str(peers.wire())) == (data, summaries)


def test_an_async_call_takes_the_device_of_the_calling_thread():
    group = mock.Mock(bound_device_id=None)
    with (
        member_of("cuda:nccl"),
        mock.patch.object(_collectives, "_flat", side_effect=InterruptedError) as copy,
        pytest.raises(InterruptedError),
    ):
        rr.distributed.all_reduce(torch.ones(3), group=group, async_op=True)
    assert copy.call_args.args[-1] == torch.device("cuda:3")

"""torch's lazy device holds real data and has no backend. It is set up only in a rank's process."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime.distributed._link import Link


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


@pytest.mark.parametrize(
    ("config", "device", "wire"),
    [
        ("cpu:gloo,cuda:gloo", "cuda:1", "cpu"),
        ("cpu:gloo,cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cuda:nccl", "cpu", "cuda:3"),
    ],
)
def test_data_is_sent_from_a_device_that_the_group_serves(config, device, wire):
    member = {"get_rank": lambda _: 0, "get_world_size": lambda _: 2}
    module = SimpleNamespace(current_device=lambda: 3)
    with (
        mock.patch.multiple(dist, get_backend_config=lambda _: config, **member),
        mock.patch.object(torch, "get_device_module", lambda _: module),
    ):
        assert Link(None).wire(torch.device(device)) == torch.device(wire)

"""The stand-in behaves as a card does, in each way on which other tests rely."""

import copy
import threading

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from stand_ins import on_stand_in


@on_stand_in("cuda")
def test_it_is_the_accelerator_and_has_its_own_autograd_thread(device):
    assert torch.accelerator.current_accelerator(check_available=True).type == device
    x, threads = torch.ones(3, device=device, requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    copy.deepcopy(x).mul(x).sum().backward()
    assert x.grad.device.type == device and x.grad.tolist() == [1, 1, 1]
    assert threads != [threading.get_ident()]


@on_stand_in("cuda")
def test_operands_on_two_devices_are_refused(device):
    x, host = torch.ones(2, 2, device=device), torch.ones(2, 2)
    for wrong in (lambda: x + host, lambda: x @ host, lambda: host[0, 0].add_(x[0, 0])):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    assert (x * host[0, 0])[torch.tensor([1])].device == x.device


@on_stand_in("cuda")
def test_its_generator_is_its_own(device):
    module = torch.get_device_module(device)
    with torch.random.fork_rng(device_type=device):
        torch.manual_seed(1)
        state, first = module.get_rng_state(), torch.rand(8, device=device)
        assert module.default_generators[0].get_offset() == 4
        assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(1).get_state())
        assert not torch.equal(first.cpu(), torch.rand(8))
        assert not torch.equal(first, torch.rand(8, device=device))
        with torch.random.fork_rng(device_type=device):
            module.set_rng_state(state)
            assert torch.equal(first, torch.rand(8, device=device))
        assert module.default_generators[0].get_offset() == 8
    own = torch.Generator(device).manual_seed(1)
    assert torch.equal(first, torch.rand(8, device=device, generator=own))
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(8, device=device, generator=torch.Generator())


@on_stand_in("cuda")
def test_waits_are_counted_and_cannot_be_captured(device):
    import stand_in

    x, host = torch.ones(4, device=device), torch.ones(4)
    pinned, mask = host.pin_memory(), x > 0
    synchronize = torch.get_device_module(device).synchronize
    for waiting in (
        x[0].item,
        x.nonzero,
        x.cpu,
        lambda: x.copy_(host),
        lambda: x[mask],
        synchronize,
    ):
        with stand_in.counting() as counts:
            waiting()
        assert counts.waits == 1
        with pytest.raises(RuntimeError, match="capturing"), stand_in.capturing():
            waiting()
    with stand_in.counting() as counts, stand_in.capturing():
        x.copy_(pinned, non_blocking=True).view(2, 2)[0].neg()[:1] = 0
    assert (counts.launches, counts.waits) == (3, 0)
    with pytest.raises(RuntimeError, match="capturing"), stand_in.capturing():
        x.copy_(host, non_blocking=True)


@on_stand_in("cuda")
def test_a_graph_computes_only_when_it_is_replayed(device):
    import stand_in

    x, factor = torch.ones(4, device=device), torch.tensor(2.0)
    rr.sum(x)
    with stand_in.capturing() as graph:
        assert torch.get_device_module(device).is_current_stream_capturing()
        y = rr.sum(x.mul_(factor)) + 1
    assert y.isnan() and x.tolist() == [1] * 4
    factor.fill_(100)
    for expected in (9, 17):
        graph.replay()
        assert y == expected


@on_stand_in("cuda")
def test_counting_without_computing_plans_floats_and_computes_integers(device):
    import stand_in

    with stand_in.counting(compute=False) as counts:
        x = torch.ones(2**18, 2**15, device=device)  # 32 GiB
        kept = (x * 2).narrow(0, 0, 2**10).clone()
        assert rr.sum(torch.arange(5, device=device)) == 10
        del x
    assert counts.scratch_bytes == 2**36 and kept.shape == (2**10, 2**15)
    for kernels in (1, 0):
        with stand_in.counting(compute=False) as counts:
            rr.prod(kept[:, :8], 1)
        assert (counts.launches, counts.kernels) == (1, kernels)


@on_stand_in("cuda")
def test_memory_runs_out_at_the_limit(device):
    import stand_in

    x = torch.ones(1000, device=device)
    with stand_in.memory_limit(6000):
        kept = x + 1
        for allocating in (lambda: torch.empty_like(x), lambda: x + 1):
            with pytest.raises(torch.OutOfMemoryError):
                allocating()
        del kept
        x + 1


@on_stand_in("cuda")
def test_only_inexact_operators_round_otherwise_until_a_test_asks(device):
    import stand_in

    def agrees(function):
        x = values((64,)).tanh()
        return torch.equal(function(x.to(device)).cpu(), function(x))

    exact = {
        "add": lambda x: x + 0.1,
        "div": lambda x: x.clone().div_(3),
        "conversion": torch.Tensor.half,
    }
    assert not agrees(torch.exp)
    for name in exact:
        with stand_in.misrounding(name):
            assert [other for other in exact if not agrees(exact[other])] == [name]


@on_stand_in("cuda", emulate=True)
def test_the_emulator_can_run_the_kernels(device):
    from reduce_runtime._runtime import registry

    x = values((2, 70_000))
    expected, cpu = rr.sum(x, 1), registry.find("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "prepare", None)
        assert_same_bits(rr.sum(x.to(device), 1), expected)

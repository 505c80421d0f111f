"""A device's generators give the CPU's numbers, as the stand-ins show."""

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from stand_ins import on_stand_in

pytestmark = needs_override


def draws(device, generator=None):
    """Integers take one or two words each, and a whole number of the generator's blocks."""
    options = {"device": device, "generator": generator}
    return [
        torch.randn(5, **options),
        torch.randint(10, (624,), **options),
        torch.rand(5, **options),
        torch.randint(2**40, (1248,), **options),
        torch.randperm(9, **options),
        torch.rand(5, **options),
    ]


@on_stand_in()
def test_a_generator_of_any_device_gives_the_same_numbers(device):
    with rr.override() as handle:
        ours, cpus = (torch.Generator(kind).manual_seed(2**40 + 3) for kind in (device, "cpu"))
        states, expected = [], []
        for _ in range(3):
            states.append(ours.get_state())
            expected.append(draws("cpu", cpus))
            assert_same_bits(draws(device, ours), expected[-1])
        for k in (1, 0, 2):
            assert_same_bits(
                draws(device, torch.Generator(device).set_state(states[k])), expected[k]
            )
        with pytest.raises(RuntimeError, match="device type for generator"):
            torch.rand(1, device=device, generator=cpus)
        with pytest.raises(RuntimeError, match="give it a new seed"):
            torch.rand(1, device=device, generator=ours.set_offset(2**62))
    assert handle.reproducible


@on_stand_in()
def test_the_default_generators_share_one_stream_however_they_are_restored(device):
    def program(device):
        def both():
            return [*draws(device), torch.rand(2)]

        def fork(**options):
            return torch.random.fork_rng(device_type=device, **options) if module else cpu_fork()

        def cpu_fork():
            return torch.random.fork_rng(devices=[])

        module = device != "cpu" and torch.get_device_module(device)
        torch.manual_seed(1)
        drawn = both()
        for options in ({}, {"devices": []}):
            for seed in (None, 1, 2):
                with fork(**options):
                    seed and torch.manual_seed(seed)
                    drawn += [torch.rand(1), *both()]
                drawn += both()
        state = torch.get_rng_state()
        drawn += both()
        torch.set_rng_state(state)
        drawn += both()
        torch.manual_seed(1)
        return drawn + draws(device, module.default_generators[0] if module else None)

    with rr.override() as handle:
        assert_same_bits(program(device), program("cpu"))
    assert handle.reproducible, handle.report()


@on_stand_in()
def test_a_device_with_a_seed_of_its_own_has_a_stream_of_its_own(device):
    with rr.override() as handle:
        torch.manual_seed(1)
        torch.get_device_module(device).manual_seed(2)
        state = torch.get_rng_state()
        assert_same_bits(draws(device), draws("cpu", torch.Generator().manual_seed(2)))
        assert torch.equal(torch.get_rng_state(), state)
    assert "a seed of its own" in handle.report()


@on_stand_in()
def test_restoring_only_a_devices_state_replays_its_numbers_or_raises(device):
    module = torch.get_device_module(device)
    with rr.override() as handle:
        torch.manual_seed(11)
        first, state, second = draws(device), module.get_rng_state(), draws(device)
        with torch.random.fork_rng(device_type=device):
            torch.rand(1)
        module.set_rng_state(state)
        assert_same_bits(draws(device), second)
        module.manual_seed(11)
        assert_same_bits(draws(device), first)
    assert "without the CPU's" in handle.report()
    with rr.override():
        torch.manual_seed(12)
        torch.rand(1)
        module.set_rng_state(torch.Generator(device).manual_seed(12).set_offset(400).get_state())
        with pytest.raises(RuntimeError, match="also restore"):
            torch.rand(1, device=device)


@on_stand_in()
def test_what_torch_drew_before_the_override_is_no_restored_state(device):
    torch.manual_seed(3)
    torch.rand(4, device=device)
    with rr.override():
        assert_same_bits(draws(device), draws("cpu", torch.Generator().manual_seed(3)))


@on_stand_in("cuda")
def test_a_graph_cannot_freeze_a_key(device):
    x = torch.ones(1, 2, 9, 8, device=device)
    for draw in (
        F.dropout,
        torch.rand_like,
        lambda x: torch.randint_like(x, 9),
        lambda x: x[0, 0].multinomial(1),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ):
        with rr.override():
            draw(x)
            refusal = pytest.raises(rr.BackendError, match="repeat its random numbers")
            with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
                draw(x)


@on_stand_in()
def test_a_copy_of_a_devices_default_state_replays_its_numbers_or_raises(device):
    module = torch.get_device_module(device)
    with rr.override() as handle:
        torch.manual_seed(13)
        torch.rand(1)
        for _ in range(2):
            copy = torch.Generator(device).set_state(module.get_rng_state())
            with pytest.raises(RuntimeError, match="set or copied"):
                draws(device, copy)
            assert_same_bits(draws(device), draws(device, copy))
    assert "without the CPU's" in handle.report()

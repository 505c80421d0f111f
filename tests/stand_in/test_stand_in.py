"""The stand-in behaves as a card does, in each way on which other tests rely."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import reduce_runtime as rr
from helpers import assert_same_bits, values
from stand_ins import DEVICES, on_stand_in


@on_stand_in()
def test_it_is_the_accelerator_and_has_its_own_autograd_thread(device):
    assert torch.accelerator.current_accelerator(check_available=True).type == device
    x, threads = torch.ones(3, device=device, requires_grad=True), []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    copy.deepcopy(x).mul(x).sum().backward()
    assert x.grad.device.type == device and x.grad.tolist() == [1, 1, 1]
    assert threads != [threading.get_ident()]


@on_stand_in()
def test_operands_on_two_devices_are_refused(device):
    x, host = torch.ones(2, 2, device=device), torch.ones(2, 2)
    for wrong in (lambda: x + host, lambda: x @ host, lambda: host[0, 0].add_(x[0, 0])):
        with pytest.raises(RuntimeError, match="same device"):
            wrong()
    assert (x * host[0, 0])[torch.tensor([1])].device == x.device


@on_stand_in()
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


@on_stand_in()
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
        x.copy_(pinned, non_blocking=True).view(2, 2)[0].neg().fill_(0)
    assert (counts.launches, counts.waits) == (3, 0)
    with pytest.raises(RuntimeError, match="capturing"), stand_in.capturing():
        x.copy_(host, non_blocking=True)


@on_stand_in()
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


@on_stand_in()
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


@on_stand_in()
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


@on_stand_in()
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


@on_stand_in(emulate=True)
def test_the_emulator_can_run_the_kernels(device):
    from reduce_runtime._runtime import registry

    x = values((2, 70_000))
    expected, cpu = rr.sum(x, 1), registry.find("cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "prepare", None)
        assert_same_bits(rr.sum(x.to(device), 1), expected)


def attention(*backends, mask=None, dtype=torch.float32):
    def attend(x, w):
        q, k = x.to(dtype).view(2, 2, 6, 8), w.to(dtype).view(2, 2, 4, 8)
        with sdpa_kernel(list(backends) if x.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                q, k, k, w[0, :4].to(dtype)[None] if mask else None
            )

    return attend


def recurrent(kind, packed=False, **options):
    def run(x, w):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            layer = kind(16, 8, **options).to(x.device)
        x = x.view(3, 4, 16) + w[:4] if "num_layers" in options else x + w[0]
        y = layer(pack_padded_sequence(x, [3, 2, 2, 1]) if packed else x)
        return torch.cat(
            [z.flatten() for z in tree_leaves(y) if z is not None and z.is_floating_point()]
        )

    return run


#: A function, and parts of the names of the operators that it reaches on CUDA, Ascend and MUSA.
PATHS = {
    "efficient": (
        attention(SDPBackend.EFFICIENT_ATTENTION, mask=True),
        "efficient npu::npu_scaled overrideable",
    ),
    "flash": (
        attention(SDPBackend.FLASH_ATTENTION, dtype=torch.half),
        "flash npu::npu_scaled overrideable",
    ),
    "cudnn": (
        attention(SDPBackend.CUDNN_ATTENTION, dtype=torch.half),
        "cudnn npu::npu_scaled overrideable",
    ),
    "lstm": (
        recurrent(nn.LSTM, num_layers=2, bidirectional=True),
        "_cudnn_rnn npu_lstm fused_lstm",
    ),
    "packed": (recurrent(nn.GRU, packed=True, num_layers=1), "_cudnn_rnn fused_gru fused_gru"),
    "lstm cell": (recurrent(nn.LSTMCell), "fused_lstm npu_lstm fused_lstm"),
    "convolution": (
        lambda x, w: F.conv1d(x.view(3, 4, 16), w.view(4, 4, 8)),
        "cudnn_conv convolution overrideable",
    ),
    "depthwise": (
        lambda x, w: F.conv1d(x[:8], w[:, None, :3], groups=8),
        "depthwise convolution overrideable",
    ),
    "batch norm": (
        lambda x, w: F.batch_norm(x.view(3, 16, 4), None, None, w[0], w[1], True),
        "cudnn_batch native_batch native_batch",
    ),
    "rms norm": (lambda x, w: F.rms_norm(x, [16], w[0]), "_fused_rms mean _fused_rms"),
    "matmul": (lambda x, w: x @ w.T, "mm npu_matmul mm"),
}


@on_stand_in()
def test_stock_layers_take_the_devices_paths_to_nearly_the_same_values(device):
    import stand_in

    def results(function, device):
        inputs = [values((n, 16), seed=n).tanh().to(device).requires_grad_() for n in (12, 8)]
        y = function(*inputs)
        return [x.cpu() for x in (y, *torch.autograd.grad(y, inputs, values(y.shape).tanh().to(y)))]

    for name, (function, operators) in PATHS.items():
        with stand_in.counting() as counts:
            ours, expected = results(function, device), results(function, "cpu")
        assert operators.split()[DEVICES.index(device)] in " ".join(counts.launched), name
        torch.testing.assert_close(ours, expected, rtol=0.01, atol=0.01, msg=name)
        assert not all(map(torch.equal, ours, expected)), name


@on_stand_in()
def test_autocast_has_the_devices_lists(device):
    x = torch.ones(2, 2, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        short = x @ x
        results = short, short.exp(), short.softmax(0), F.rms_norm(short, [2]), short.addcmul(x, x)
    assert [y.itemsize for y in results] == [2, 4, 4, 2 if device == "npu" else 4, 4]
    results[2].sum().backward()


@on_stand_in("npu")
def test_ascend_packs_its_masks_and_lacks_float64_and_some_addresses(device):
    import torch_npu

    x = torch.ones(8, 17, device=device, requires_grad=True)
    y, mask = torch.native_dropout(x, 0.5, True)
    assert (mask.shape, mask.dtype) == ((32,), torch.uint8)
    assert torch.equal(*torch.autograd.grad(y.sum(), x), y)
    with pytest.warns(match="float64"):
        assert x.double().dtype == torch.float32
    with pytest.raises(rr.BackendError, match="internal format 29"):
        rr.sum(torch_npu.npu_format_cast(x, 29), backend="ascend")

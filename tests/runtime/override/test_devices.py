"""Where torch takes another path on a device, a program still has the bits that it has on a CPU."""

import contextlib
import math
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.optim import swa_utils
from torch.utils._pytree import tree_leaves

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from reduce_runtime._override.dispatch import calling, rehearsal
from reduce_runtime._runtime import registry
from stand_ins import on_stand_in

pytestmark = needs_override


def uniform(*shape, device, dtype=torch.float32):
    return (torch.rand(shape) * 2 - 1).to(device, dtype)


def results_of(program, device):
    torch.manual_seed(0)
    with rr.override() as handle:
        results = tree_leaves(program(device))
    assert handle.reproducible, handle.report()
    return [x.detach().cpu() for x in results]


def assert_as_on_cpu(device, programs):
    with rr.override():  # the overrides within it start at once
        for name, program in programs.items():
            assert_same_bits(results_of(program, device), results_of(program, "cpu"), name)


def with_gradients(results, inputs):
    loss = sum((y * uniform(*y.shape, device=y.device, dtype=y.dtype)).sum() for y in results)
    return results, torch.autograd.grad(loss, inputs)


def mixed_precision(dtype, device):
    layer = nn.Linear(8, 8).to(device)
    norm, lstm, cell = (x.to(device) for x in (nn.LayerNorm(8), nn.LSTM(8, 8), nn.GRUCell(8, 8)))
    x = uniform(2, 4, 8, device=device).requires_grad_()
    with torch.autocast(device, dtype):
        y = layer(layer(x))
        results = [
            *(norm(y), y.softmax(-1), y.sum(1), y**2, y.norm(dim=1), F.rms_norm(y, (8,))),
            *(torch.einsum("bti,oi", y, layer.weight), F.scaled_dot_product_attention(y, x, x)),
            *(F.pad(y, (1, 1), "reflect"), F.interpolate(y, 11), lstm(y)[0], cell(y[0])),
            F.conv1d(y.mT, layer.weight[..., None], padding="same"),
            F.cross_entropy(y[0], torch.arange(4, device=device)),
            F.binary_cross_entropy(y.sigmoid(), x.detach().abs()),
            torch.view_as_real(torch.view_as_complex(y.view(2, 4, 4, 2))),
        ]
    return with_gradients(results, [x, *layer.parameters()])


@on_stand_in()
def test_autocast(device):
    dtypes = [torch.bfloat16, torch.float16]
    with rr.use_backend("reference"):  # which compiles nothing
        assert_as_on_cpu(device, {dtype: partial(mixed_precision, dtype) for dtype in dtypes})
    with rr.override() as handle, torch.autocast(device):
        assert "autocast with no dtype=" in handle.report()


OPTIMIZERS = {
    **{name: {} for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Rprop")},
    **{name: {"weight_decay": 0.1} for name in ("AdamW", "NAdam", "RAdam")},
    "Adam": {"amsgrad": True, "maximize": True},
    "RMSprop": {"centered": True, "momentum": 0.9},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


def optimize(name, options, device):
    dtypes = (torch.float32, torch.bfloat16)
    weights = [nn.Parameter(uniform(9, 8, device=device, dtype=dtype)) for dtype in dtypes]
    optimizer = getattr(torch.optim, name)(weights, lr=0.1, **OPTIMIZERS[name], **options)
    for _ in range(7):  # RAdam changes its formula at the sixth
        for weight in weights:
            weight.grad = uniform(9, 8, device=device, dtype=weight.dtype)
        optimizer.step()
    return weights


@on_stand_in("cuda", "npu")
def test_optimizers_have_the_bits_of_the_cpus_loop(device):
    with rr.override():
        for name in OPTIMIZERS:
            loop = results_of(partial(optimize, name, {"foreach": False}), "cpu")
            for options, place in [
                ({}, device),
                *[({"foreach": True}, x) for x in (device, "cpu")],
            ]:
                assert_same_bits(results_of(partial(optimize, name, options), place), loop, name)


@on_stand_in("cuda", "musa")
def test_capturable_optimizers(device):
    names = OPTIMIZERS.keys() - {"Adafactor", "Adagrad", "SGD"}
    assert_as_on_cpu(device, {x: partial(optimize, x, {"capturable": True}) for x in sorted(names)})


def clip(device):
    results = []
    for order in ([0, 1, 2] * 3, [2, 1, 0] * 3, [1, 0, 2] * 3):
        dtypes = [(torch.float32, torch.float16, torch.bfloat16)[k] for k in order]
        weights = [nn.Parameter(torch.zeros(5, device=device, dtype=x)) for x in dtypes]
        for _ in range(8):
            for weight in weights:
                weight.grad = uniform(5, device=device, dtype=weight.dtype)
            results.append(nn.utils.clip_grad_norm_(weights, 1.0))
        nn.utils.clip_grad_value_(weights, 0.11)
        results += [weight.grad for weight in weights]
    return results


def average(options, device):
    model = nn.Linear(8, 8).to(device)
    averaged = swa_utils.AveragedModel(model, **options)
    for _ in range(4):
        model.weight.data.copy_(uniform(8, 8, device=device))
        averaged.update_parameters(model)
    return averaged.module.weight


@on_stand_in()
def test_clipping_and_averaging(device):
    ema = {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)}
    programs = {"clip": clip, "SWA": partial(average, {}), "EMA": partial(average, ema)}
    assert_as_on_cpu(device, programs)


def recur(make, device):
    layer, x = make().to(device), uniform(4, 3, 5, device=device).requires_grad_()
    if isinstance(layer, nn.RNNCellBase):
        results = layer(x[1], layer(x[0]))
    else:
        layer.flatten_parameters()
        y, last = layer(pack_padded_sequence(x, [2, 4, 1], enforce_sorted=False))
        results = layer(x), y.data, pad_packed_sequence(y)[0], last
        with torch.inference_mode():
            assert_same_bits(layer(x)[0].cpu(), results[0][0].detach().cpu())
    return with_gradients(tree_leaves(results), [x, *layer.parameters()])


@on_stand_in()
def test_recurrent_layers_and_cells(device):
    layers = [
        partial(nn.LSTM, 5, 6, 2, bidirectional=True, proj_size=3),
        partial(nn.GRU, 5, 6, 2, bidirectional=True),
        partial(nn.RNN, 5, 6, bias=False),
        partial(nn.RNN, 5, 6, nonlinearity="relu", batch_first=True),
        *[partial(cell, 5, 6) for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)],
        partial(nn.RNNCell, 5, 6, nonlinearity="relu"),
    ]
    assert_as_on_cpu(device, {str(make): partial(recur, make) for make in layers})


@on_stand_in()
def test_dropouts_gradient_follows_its_mask(device):
    torch.manual_seed(0)
    with rr.override():
        for shape in [(8, 16), (3, 50)]:
            x = torch.ones(shape, device=device, requires_grad=True)
            y = F.dropout(x, 0.5)
            assert set(y.flatten().tolist()) == {0, 2}
            assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
        zeros, value = torch.zeros(1, 16, 16, device=device), torch.eye(16, device=device)[None]
        weights = F.scaled_dot_product_attention(zeros, zeros, value, dropout_p=0.5)
        assert set(weights.flatten().tolist()) == {0, 2 / 16}


@on_stand_in()
def test_attentions_second_derivative_has_one_order_for_a_shared_input(device):
    def derivative(device, p):
        torch.manual_seed(0)
        x, query = torch.randn(2, 2, 2, 4, 8, device=device).unbind()
        y = F.scaled_dot_product_attention(query, x.requires_grad_(), x, dropout_p=p)
        (first,) = torch.autograd.grad((y * y).sum(), x, create_graph=True)
        return torch.autograd.grad((first * first).sum(), x)

    with rr.override():
        for p in (0.0, 0.2):
            assert_same_bits(derivative(device, p), derivative("cpu", p))


@on_stand_in()
def test_the_gradient_of_an_extreme_has_the_cpus_zeros(device):
    def gradients(device, seed):
        x = torch.tensor([1.0, 3, 3, 0], device=device, requires_grad=True)
        extremes = x.max(), x.min(), torch._foreach_max([x, x])[0]
        return [torch.autograd.grad(y, x, y.new_full((), seed))[0] for y in extremes]

    with rr.override():
        for seed in (-1, math.inf):
            assert_same_bits(gradients(device, seed), gradients("cpu", seed))


@contextlib.contextmanager
def with_cudas_own_rules(device):
    """The stand-in runs the CPU's kernels. These follow CUDA's instead."""

    def threshold(x, bound, value):
        return torch.where(x <= x.new_full((), bound), value, x)

    def sort(x, *, stable, dim=-1, descending=False):
        keys = x.cpu().float().view(torch.int32)
        keys = torch.where(keys < 0, keys ^ 0x7FFFFFFF, keys) if x.is_floating_point() else x.cpu()
        indices = keys.sort(stable=True, dim=dim, descending=descending)[1].to(device)
        return x.gather(dim, indices), indices

    def nearest(x, size, scale=None):
        return x[..., ((torch.arange(size[0]) + 0.5) * (x.shape[-1] / size[0])).long()]

    kernels = {"threshold": threshold, "sort.stable": sort, "_upsample_nearest_exact1d": nearest}
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, kernel in kernels.items():
            library.impl(name, kernel, torch._C._dispatch_key_for_device(device))
        yield


def bounded(device):
    x = torch.tensor([0.1, 0.2], dtype=torch.bfloat16).to(device).requires_grad_()
    return with_gradients([F.threshold(x, 0.1, 5.0)], x)


def ordered(device):
    x = torch.tensor([1, -math.nan, 0.0, math.nan, -0.0, -2, 1]).to(device)
    return x.sort(stable=True), x.argsort(descending=True), x.topk(3), x.topk(6, largest=False)


def resized(device):
    x = uniform(1, 1, 2, device=device)
    return [F.interpolate(x, size, mode="nearest-exact") for size in range(3, 200, 2)]


@on_stand_in()
def test_cudas_own_bounds_orders_and_pixels_do_not_show(device):
    programs = {program.__name__: program for program in (bounded, ordered, resized)}
    with with_cudas_own_rules(device):
        for name, program in programs.items():
            stock = [tree_leaves((torch.manual_seed(0), program(x)))[1:] for x in (device, "cpu")]
            with pytest.raises(AssertionError):
                assert_same_bits([y.detach().cpu() for y in stock[0]], stock[1], name)
        assert_as_on_cpu(device, programs)


def assign_pool_and_divide(device):
    x = uniform(2, 3, 4, 4, device=device).requires_grad_()
    rows, values = x.view(6, 16), uniform(3, 16, device=device)
    results = [x / 3, x / torch.tensor(3.0), x.bfloat16() / torch.tensor(3.0), F.logsigmoid(x)]
    results.append(F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2))
    for places in ([4, 0, 2], [4, 0, 4]):
        index = torch.tensor(places, device=device)
        mask = torch.arange(16, device=device) % 6 == 0
        results += [
            rows.index_put((index,), values),
            rows.index_put((index.cpu(),), values),
            rows.index_put((index, mask), values[0, :3]),
            rows.index_copy(0, index, values),
            rows.scatter(0, index[:, None].expand(3, 16), values),
            rows.put(index, values[0, :3]),
        ]
    ranges = [torch.arange(9, -999, -7, device=device, dtype=torch.bfloat16)]
    return with_gradients(results, x), ranges, torch.arange(0, 1, 0.3, device=device)


@on_stand_in()
def test_what_is_exact_only_on_a_cpu_is_served_on_a_device(device):
    assert_as_on_cpu(device, {"all": assign_pool_and_divide})


def with_vendors_kernels(device):
    x = uniform(4, 6, device=device).requires_grad_()
    order = x.argsort()
    results = [x.gather(1, order), x.repeat_interleave(2, 0), F.silu(x), F.mish(x), F.celu(x)]
    results.append(F.cross_entropy(x, order[:, 0], reduction="none"))
    with torch.inference_mode():
        others = x.argsort(), x.isclose(x * 2), F.one_hot(order, 6)
    return with_gradients(results, x), others


@on_stand_in("npu", "musa")
def test_a_vendors_own_composites_and_derivatives_are_not_taken(device):
    assert_as_on_cpu(device, {"all": with_vendors_kernels})


@on_stand_in("npu")
def test_a_packed_lstm_suits_the_forward_method_of_torch_npu(device):
    """That method moves the batch sizes to the card, and merges the result's two leading dims."""
    lstm, x = (
        nn.LSTM(5, 6).to(device),
        pack_padded_sequence(uniform(2, 2, 5, device=device), [2, 1]),
    )
    states = [torch.zeros(1, 2, 6, device=device)] * 2
    with rr.override():
        weights, options = lstm.all_weights[0], (True, 1, 0.0, False, False)
        y = torch.lstm(x.data, x.batch_sizes.to(device), states, weights, *options)[0]
        assert_same_bits(y.flatten(0, 1).detach().cpu(), lstm(x)[0].data.detach().cpu())


@on_stand_in()
def test_a_new_length_or_number_runs_no_kernel_of_torchs_and_plans_nothing(device):
    import stand_in

    query, cache = uniform(1, 2, 1, 16, device=device), uniform(1, 2, 60, 16, device=device)
    x, backend = torch.ones(9, 8, device=device), registry.find(calling.backend_for(device))

    def attend(length):
        F.scaled_dot_product_attention(query, cache[:, :, :length], cache[:, :, :length])

    with rr.override():
        attend(40), x.addcdiv_(x, x, value=0.5), x.addcdiv_(x, x, value=0.25)
        with mock.patch.object(rehearsal, "rehearse", side_effect=AssertionError):
            attend(41), attend(50)
            with (
                mock.patch.object(backend, "prepare", side_effect=AssertionError),
                mock.patch.object(backend, "prepare_chain", side_effect=AssertionError),
                mock.patch.object(backend, "recipe", side_effect=AssertionError),
                stand_in.counting() as counts,
            ):
                x.addcdiv_(x, x, value=0.125)
    assert counts.launches <= 2 and counts.waits == 0 and x.unique().tolist() == [1.875]


@on_stand_in("cuda")
def test_first_calls_do_not_wait_and_leave_no_rehearsal_in_a_graph(device):
    import stand_in

    def forward(x):
        scaled = x * torch.arange(x.shape[-1], device=device, dtype=x.dtype)
        return F.layer_norm(F.gelu(scaled @ x.mT), x.shape[-2:-1]).softmax(-1)

    # No other test has these ranks, so each call is of a new kind.
    first, second = uniform(1, 1, 1, 3, 5, device=device), uniform(1, 1, 1, 1, 3, 5, device=device)
    with rr.override():
        forward(first.flatten(0, 2))  # the one test of the device's own arithmetic does wait
        with stand_in.counting() as eager:
            forward(first)
        with stand_in.counting() as captured, stand_in.capturing() as graph:
            y = forward(second)
        second.copy_(first)
        graph.replay()
        assert_same_bits(y[0].cpu(), forward(first).cpu())
    assert eager.waits == 0 and "aten::gelu" in eager.launched
    assert "aten::gelu" not in captured.launched


@on_stand_in()
@pytest.mark.parametrize("strict", [True, False])
def test_a_full_device_raises_torchs_error_and_the_call_is_served_later(device, strict):
    import stand_in

    x = uniform(3, 2**17 + strict, device=device)
    with rr.override(strict=strict) as handle:
        # The first has no memory for a rehearsal. The second has enough for torch's kernel.
        for free in (0, 2**16):
            with stand_in.memory_limit(free), pytest.raises(torch.OutOfMemoryError):
                x.topk(2)
        assert_same_bits([y.cpu() for y in x.topk(2)], list(x.cpu().topk(2)))
    assert handle.reproducible, handle.report()


@pytest.mark.parametrize(
    "error",
    [
        partial(torch.OutOfMemoryError, "NPU out of memory. Tried to allocate 2.00 GiB"),
        partial(RuntimeError, "MUSA error: out of memory"),
        partial(RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        partial(torch.empty, 2**58),
    ],
)
def test_no_allocators_failure_is_passed_on(error, on_the_reference):
    def fail(*args):
        raise error()

    with (
        rr.override(ops="reductions") as handle,
        mock.patch.object(registry.find("reference"), "prepare", fail),
        pytest.raises(RuntimeError, match=r"(?i)memory|alloc"),
    ):
        torch.ones(4567).sum()
    assert not handle.passed_on


@on_stand_in("cuda", "npu")
def test_gradients_from_the_host_and_the_device_add_up_in_the_cpus_order(device):
    def gradients(device):
        torch.manual_seed(0)
        x = uniform(64, device=device).requires_grad_()
        terms = lambda: [x.sin().cpu(), x.cpu().exp(), x.cos().cpu(), x.cpu().tanh()]  # noqa: E731
        return [torch.autograd.grad(sum(terms()).sum(), x)[0].cpu() for _ in range(100)]

    with rr.override():
        assert_same_bits(gradients(device), gradients("cpu"))


@on_stand_in("cuda", "npu")
def test_an_input_that_is_moved_once_keeps_the_bits_and_the_verdict(device):
    def program(device):
        x = uniform(16, 8, device="cpu").requires_grad_()
        moved, weights = x.to(device), uniform(3, 8, 8, device=device)
        with torch.autocast(device, dtype=torch.bfloat16):
            y = math.prod(moved @ weight for weight in weights)
        y.cpu()  # as for a log
        F.nll_loss(y.float(), torch.arange(16, device=device) % 8).backward()
        return x.grad

    assert_as_on_cpu(device, {"moved": program})


@on_stand_in("cuda", "npu")
def test_what_only_a_run_on_two_devices_does_spoils_the_verdict(device):
    def moved_twice():
        w = torch.ones(4, requires_grad=True)
        copies = w.to(device), w.to(device)
        (copies[0].sin() + copies[0].cos() + copies[1].exp()).sum().backward()

    def on_the_host(function, dtype):
        with torch.autocast(device, dtype=torch.bfloat16):
            function(torch.ones(4, 4, dtype=dtype))

    for program, reason in [
        (moved_twice, "move it only once"),
        (partial(on_the_host, lambda x: x @ x, torch.float32), "matmul got CPU tensors"),
        (partial(on_the_host, lambda x: x.softmax(1), torch.bfloat16), "softmax got CPU tensors"),
        (partial(on_the_host, torch.exp, torch.float32), None),
    ]:
        with rr.override() as handle:
            program()
        assert handle.reproducible == (reason is None)
        assert (reason or "") in handle.report()

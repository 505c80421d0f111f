"""Products, convolutions and pooling: their defining sums, torch's values, and their gradients."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import reduce_runtime as rr
from gradients import normal, with_gradients
from helpers import assert_same_bits, values
from reduce_runtime._ops.nn import windows
from reduce_runtime._ops.nn.matmul import addmm
from reduce_runtime._ops.nn.pooling import adaptive_avg_pool, avg_pool

avg_pool2d, adaptive_avg_pool2d = partial(avg_pool, 2), partial(adaptive_avg_pool, 2)

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_result_is_a_vecdot_in_any_layout(dtype):
    a, b = normal((5, 70), (70, 33), dtype=dtype)
    expected = rr.vecdot(a[:, None], b.T, backend="reference")
    assert_same_bits(rr.matmul(a, b), expected)
    assert_same_bits(rr.matmul(a.T.contiguous().T, b.T.contiguous().T), expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((3, 1), (1, 2)),
        ((3, 0), (0, 2)),
        ((0, 3), (3, 2)),
    ],
)
def test_broadcasting_and_gradients_are_torchs(shapes):
    inputs = normal(*shapes)
    assert_close(with_gradients(rr.matmul, inputs), with_gradients(torch.matmul, inputs))


def test_a_row_does_not_depend_on_its_batch():
    x, weight, bias = normal((8, 700), (300, 700), (300,), dtype=torch.float32)
    whole = rr.functional.linear(x, weight, bias)
    assert_same_bits(rr.functional.linear(x[3], weight, bias), whole[3])
    assert_same_bits(addmm(bias, x, weight.T), whole)


def test_a_bias_is_added_before_rounding():
    x, weight, bias = normal((8, 40), (30, 40), (30,), dtype=torch.bfloat16)
    sums = rr.matmul(x.float(), weight.T.float())
    assert_same_bits(rr.functional.linear(x, weight, bias), (sums + bias).bfloat16())
    scaled = addmm(bias, x, weight.T, alpha=0.3, beta=3)
    assert_same_bits(scaled, (0.3 * sums + 3 * bias.float()).bfloat16())
    assert_same_bits(addmm(bias * torch.nan, x, weight.T, beta=0), sums.bfloat16())


def test_out_may_be_an_operand():
    a, b = values((20, 20), torch.float32), values((20, 20), torch.float32, seed=1)
    expected = rr.matmul(a, b)
    assert rr.matmul(a, b, out=a) is a
    assert_same_bits(a, expected)


@pytest.fixture(params=[False, True], ids=["whole", "in slabs"])
def _slabs(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(windows, "_CPU_SLAB", 300)


@pytest.mark.usefixtures("_slabs")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (rr.matmul, [(2, 5, 7), (7, 3)]),
        (rr.functional.conv2d, [(2, 3, 5, 5), (4, 3, 2, 2)]),
        (rr.functional.scaled_dot_product_attention, [(2, 5, 4)] * 3),
    ],
)
@pytest.mark.usefixtures("on_the_reference")
def test_an_expanded_gradient_gives_the_bits_of_a_dense_one(function, shapes):
    inputs = [values(shape, seed=k).requires_grad_() for k, shape in enumerate(shapes)]
    y = function(*inputs)
    for seed in torch.tensor(0.3), values(y.shape[-1:]):
        seeds = seed.expand(y.shape), seed.expand(y.shape).contiguous()
        assert_same_bits(*(torch.autograd.grad(y, inputs, g, retain_graph=True) for g in seeds))


def test_a_convolution_is_the_tree_over_its_padded_window():
    x, weight = normal((3, 10, 9, 11), (20, 10, 3, 2), dtype=torch.float32)
    y, _, weight_gradient = with_gradients(rr.functional.conv2d, [x, weight], None, (2, 1), 1)
    columns = F.unfold(x, (3, 2), padding=1, stride=(2, 1))
    assert_same_bits(y.flatten(2), rr.matmul(weight.flatten(1), columns))
    seed = normal(y.shape, dtype=y.dtype)[0].transpose(0, 1).flatten(1)
    assert_same_bits(weight_gradient.flatten(1), rr.matmul(seed, columns.mT.flatten(0, 1)))
    last = rr.functional.conv2d(x.to(memory_format=torch.channels_last), weight, None, (2, 1), 1)
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert_same_bits(last, y)


@pytest.mark.usefixtures("_slabs")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "taps", "stride"),
    [((2, 35, 13, 10), (7, 7), 1), ((2, 35, 5, 6), (3, 5), 1), ((1, 35, 12, 11), (4, 2), 2)],
)
def test_a_depthwise_convolution_is_the_tree_over_its_window(shape, taps, stride, layout):
    x, weight, bias = normal(shape, (35, 1, *taps), (35,), dtype=torch.float32)
    options = stride, 2, 1, 35
    y = rr.functional.conv2d(x.to(memory_format=layout), weight, bias, *options)
    columns = F.unfold(x, taps, padding=2, stride=stride).unflatten(1, (35, -1))
    sums = rr.sum(columns * weight.view(35, -1, 1), 2, backend="reference")
    assert_same_bits(y.flatten(2), sums + bias[:, None])


@pytest.mark.usefixtures("_slabs")
def test_random_convolutions_and_their_gradients_are_torchs():
    rng = random.Random(0)
    for _ in range(25):
        rank, groups = rng.choice([1, 2]), rng.choice([1, 1, 2, 9])
        taps, stride, padding, dilation, side = (
            [rng.randint(*bounds) for _ in range(rank)]
            for bounds in [(1, 3), (1, 4), (0, 4), (1, 3), (7, 12)]
        )
        if rng.random() < 0.2:
            taps, stride, padding = [3] * rank, 1, rng.choice(["same", "valid"])
        batch, channels, outputs = rng.choice([(), (2,)]), rng.choice([1, 3]), groups * 2
        inputs = normal((*batch, groups * channels, *side), (outputs, channels, *taps), (outputs,))
        ours, theirs = (
            with_gradients(getattr(m, f"conv{rank}d"), inputs, stride, padding, dilation, groups)
            for m in (rr.functional, F)
        )
        assert_close(ours, theirs)


def test_pooling_and_its_gradient_are_torchs():
    rng = random.Random(0)
    for _ in range(25):
        x = normal((*rng.choice([(), (2,)]), 3, rng.randint(4, 9), rng.randint(4, 9)))
        taps, flags = rng.randint(1, 4), [rng.random() < 0.5 for _ in range(2)]
        arguments = (taps, rng.choice([None, 1, (2, 3)]), rng.randint(0, taps // 2), *flags)
        arguments += (rng.choice([None, None, 5]),)
        assert_close(*(with_gradients(f, x, *arguments) for f in (avg_pool2d, F.avg_pool2d)))
        size = (rng.randint(1, 11), rng.choice([None, 1, 3]))
        both = (adaptive_avg_pool2d, F.adaptive_avg_pool2d)
        assert_close(*(with_gradients(f, x, size) for f in both))


@pytest.mark.parametrize("side", [9, 129])
def test_adaptive_windows_with_indices_that_are_kept_or_made_for_each_call(side):
    for x in normal((1, side, side), (1, side, side)):
        last = rr.sum(x[:, side // 2 :, side // 2 :]) / (side // 2 + 1) ** 2
        assert_same_bits(adaptive_avg_pool2d(x, 2)[0, 1, 1], last)


def test_pooling_rounds_a_windows_sum_once():
    (x,) = normal((2, 3, 6, 6), dtype=torch.bfloat16)
    expected = rr.mean(x.unfold(2, 3, 3).unfold(3, 3, 3), (4, 5))
    assert_same_bits(avg_pool2d(x, 3), expected)
    assert_same_bits(adaptive_avg_pool2d(x, 2), expected)


LAYERS = {
    "linear": (rr.functional.linear, [(2, 3), (4, 3), (4,)]),
    "conv2d": (lambda *t: rr.functional.conv2d(*t, 2, 1), [(2, 2, 3, 3), (2, 2, 2, 2), (2,)]),
    "pooling": (lambda x: adaptive_avg_pool2d(avg_pool2d(x, 2, 1), 2), [(1, 2, 4, 4)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_forward_mode_and_second_derivatives(name):
    function, shapes = LAYERS[name]
    assert gradcheck(function, normal(*shapes), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, normal(*shapes), fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_compile_export_and_vmap_keep_the_bits(name):
    function, shapes = LAYERS[name]
    inputs = normal(*shapes)
    expected = with_gradients(function, inputs)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_same_bits(with_gradients(compiled, inputs), expected)

    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    assert_same_bits(torch.export.export(Layer(), tuple(inputs)).module()(*inputs), expected[0])
    gradients = torch.func.grad(lambda *t: rr.sum(function(*t)), tuple(range(len(inputs))))
    batch = torch.stack([inputs[0] * 2, inputs[0]])
    batched = torch.vmap(gradients, (0, *[None] * len(inputs[1:])))(batch, *inputs[1:])
    assert_same_bits([g[1] for g in batched], list(gradients(*inputs)))


def ones(*shape):
    return torch.ones(shape)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (rr.matmul, (ones(2, 1), ones(3, 2)), "rows of 1 elements by columns of 3"),
        (rr.matmul, (ones(2, 2, 3), ones(3, 3, 2)), "do not broadcast"),
        (rr.matmul, (ones(), ones(3)), "need a dim"),
        (rr.matmul, (ones(3), ones(3).double()), "one dtype"),
        (rr.functional.linear, (ones(3), ones(2, 3), ones(4, 2)), "larger than the product"),
        (rr.functional.conv1d, (ones(1, 3, 5), ones(2, 2, 3)), "input of 3 channels"),
        (rr.functional.conv1d, (ones(1, 2, 2), ones(2, 2, 3)), "window of .3. does not fit"),
        (rr.functional.conv1d, (ones(1, 2, 5), ones(2, 2, 3), None, 0), "stride must be"),
        (rr.functional.conv1d, (ones(1, 2, 5), ones(2, 2, 3), None, 2, "same"), "stride of 1"),
        (avg_pool2d, (ones(1, 4, 4), 2, 1, 2), "twice the padding"),
    ],
)
def test_bad_arguments_are_named(function, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        function(*arguments)

"""Volumes, grids and antialiasing under a strict override."""

import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import reduce_runtime as rr
from gradients import normal
from helpers import assert_same_bits, by_stock_torch, needs_override, values
from reduce_runtime._ops.nn import windows
from reduce_runtime._override.audit.ledger import with_serving

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
stock = partial(with_serving, True)


@pytest.fixture(autouse=True, scope="module")
def override():
    with rr.override():
        yield


def sample(x, grid, mode="bilinear", padding="zeros", aligned=False):
    return F.grid_sample(x, grid, mode, padding, aligned)


def antialiased(mode, **options):
    return partial(F.interpolate, mode=mode, antialias=True, **options)


def unpooled(x):
    return F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, output_size=x.shape)


def fractional(x):
    shifts = torch.tensor([0.125, 0.625, 0.875], dtype=x.dtype).expand(*x.shape[:2], 3)
    return F.fractional_max_pool3d(x, 2, (2, 3, 3), _random_samples=shifts)


VOLUME, IMAGE = (2, 4, 5, 6, 7), (2, 3, 9, 11)
SPREAD = {"stride": (2, 1, 2), "padding": (1, 0, 2), "dilation": (1, 2, 3), "groups": 2}
#: Each is a function, and the shapes of its inputs.
CALLS = {
    "conv3d": (partial(F.conv3d, **SPREAD), VOLUME, (6, 2, 3, 2, 2), (6,)),
    "same": (partial(F.conv3d, padding="same"), VOLUME, (3, 4, 3, 1, 5)),
    "transposed": (
        partial(F.conv_transpose3d, output_padding=(1, 1, 2), **SPREAD),
        *(VOLUME, (4, 3, 3, 2, 2), (6,)),
    ),
    "output padding": (
        partial(F.conv_transpose1d, output_padding=2, dilation=3),
        *((2, 3, 5), (3, 2, 2), (2,)),
    ),
    "avg_pool3d": (lambda x: F.avg_pool3d(x, (2, 3, 3), 2, 1, True, False), VOLUME),
    "adaptive": (lambda x: F.adaptive_avg_pool3d(x, (3, 8, 2)), VOLUME),
    "in tiles": (lambda x: F.adaptive_avg_pool3d(x, (1, 2, 7)), VOLUME),
    "unpool": (unpooled, VOLUME),
    "fractional": (fractional, VOLUME),
    **{
        f"{mode}, {padding}": (
            partial(sample, mode=mode, padding=padding, aligned=k % 2 == 0),
            *(IMAGE, (2, 8, 9, 2)),
        )
        for k, (mode, padding) in enumerate(
            itertools.product(["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"])
        )
    },
    "narrow": (partial(sample, mode="bicubic", padding="reflection"), (2, 2, 1, 2), (2, 8, 9, 2)),
    "trilinear": (partial(sample, padding="reflection"), VOLUME, (2, 3, 4, 5, 3)),
    "bilinear": (antialiased("bilinear", size=(4, 15)), IMAGE),
    "bicubic": (antialiased("bicubic", scale_factor=0.4), IMAGE),
    "corners": (antialiased("bicubic", size=(9, 4), align_corners=True), IMAGE),
}  # fmt: skip
if hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
    CALLS["lanczos"] = antialiased("lanczos", size=(12, 5)), IMAGE


def results(function, inputs, dtype=torch.float32):
    """The result and the gradients. Every sample gets the same gradient from above."""
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    y = function(*inputs)
    seed = (torch.arange(y[0].numel()) * 37 % 17 - 8).view(y.shape[1:]).to(dtype)
    return y, *torch.autograd.grad(y, inputs, seed.expand_as(y))


@pytest.mark.parametrize("name", CALLS)
def test_it_is_as_accurate_as_torch_and_ignores_the_batch(name, monkeypatch):
    function, *shapes = CALLS[name]
    inputs = stock(lambda: normal(*shapes, dtype=torch.float32))
    ours = results(function, inputs)
    theirs, true = (stock(results, function, inputs, d) for d in (torch.float32, torch.float64))
    for a, b, exact in zip(ours, theirs, true, strict=True):
        bound = max(2 * (b - exact).abs().max(), 4 * 2**-23 * exact.abs().max())
        assert a.shape == b.shape and (a - exact).abs().max() <= bound
    batched = 2 if getattr(function, "func", None) is sample else 1
    alone = results(function, [x[1:] for x in inputs[:batched]] + [*inputs[batched:]])
    for a, b in zip(alone[: batched + 1], ours, strict=False):
        assert_same_bits(a.detach(), b[1:].detach())
    monkeypatch.setattr(windows, "_CPU_SLAB", 300)
    with torch.no_grad():
        assert_same_bits(function(*inputs), ours[0].detach())


@pytest.mark.parametrize(("dtype", "last"), [(torch.float32, 1), (torch.bfloat16, math.nan)])
@pytest.mark.parametrize("indices", [[0, 3, 9, 14], [5, 5, 5, 5]])
def test_a_max_pools_gradient_is_a_sum_whether_or_not_indices_repeat(indices, dtype, last):
    grad, indices = torch.tensor([[[-0.0, 2.0**24], [1, last]]], dtype=dtype), torch.tensor(indices)
    window = [2, 2], [2, 2], [0, 0], [1, 1], False
    backward = torch.ops.aten.max_pool2d_with_indices_backward
    sums = backward(grad, grad.new_zeros(1, 4, 4), *window, indices.view(1, 2, 2))
    assert_same_bits(sums.flatten(), rr.reduce_by("sum", grad.flatten(), indices, 16))


def test_a_convolution_is_the_tree_over_its_window():
    x, w = normal((3, 2, 3, 4), (1, 3, 2, 3, 4), dtype=torch.float32)
    assert F.conv3d(x, w).item() == rr.sum(x * w).item()
    with FlopCounterMode(display=False) as counter:
        F.conv3d(x, w)
    assert counter.get_total_flops() == 2 * w.numel()


def test_a_unet_trains_with_the_same_bits_in_both_layouts():
    def gradients(layout):
        torch.manual_seed(0)
        first = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.InstanceNorm3d(4, affine=True))
        below = nn.Sequential(
            *(nn.MaxPool3d(2), nn.Conv3d(4, 4, 1), nn.BatchNorm3d(4), nn.Dropout3d(0.2)),
            *(nn.AvgPool3d(2), nn.Upsample(scale_factor=2, mode="trilinear")),
            *(nn.ConvTranspose3d(4, 2, 2, 2), nn.GroupNorm(1, 2), nn.ReLU()),
        )
        model = nn.ModuleList([first, below, nn.Conv3d(6, 3, 1)]).to(memory_format=layout)
        x = first(torch.randn(2, 2, 4, 4, 8).contiguous(memory_format=layout))
        scores = model[2](torch.cat([x, below(x)], 1))
        F.cross_entropy(scores, torch.randint(3, (2, 4, 4, 8))).backward()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    assert_same_bits(gradients(torch.channels_last_3d), gradients(torch.contiguous_format))


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_coordinates_that_are_nan_or_huge(mode):
    (x,) = normal((1, 2, 3, 4), dtype=torch.float32)
    wild = [math.nan, 3e38, -math.inf, 2.0**20 + 0.5]
    tame = {"zeros": [-1, 9, -9, 9], "border": [-1, 9, -9, 9], "reflection": [-1, 0, 0, 0.5]}
    for padding, same in tame.items():
        function = partial(sample, mode=mode, padding=padding)
        grids = [torch.tensor([[[[at, 0.25] for at in row]]]) for row in (wild, same)]
        ours, expected = (results(function, [x, grid]) for grid in grids)
        assert ours[0].equal(expected[0]) and ours[1].equal(expected[1])
        assert ours[2].isfinite().all() and ours[2][0, 0, 0, 0] == 0


def test_cudnns_spellings_have_the_same_bits():
    x, theta = normal(IMAGE, (2, 2, 3), dtype=torch.float32)
    grid = torch.cudnn_affine_grid_generator(theta, *IMAGE)
    assert grid.equal(F.affine_grid(theta, IMAGE, True))
    assert torch.cudnn_grid_sampler(x, grid).equal(sample(x, grid, aligned=True))


def test_bytes_are_rounded_after_each_pass():
    y = x = (torch.arange(math.prod(IMAGE)) % 7 // 4 * 255).byte().view(IMAGE)
    for size in ((IMAGE[2], 20), (5, 20)):
        y = antialiased("bicubic", size=size)(y.float()).round().clamp(0, 255).byte()
    assert antialiased("bicubic", size=(5, 20))(x).equal(y)


def test_antialiasing_keeps_nan_within_its_windows():
    x = torch.ones(1, 1, 20, 20)
    x[..., 0, 0] = math.nan
    resize = antialiased("bilinear", size=7)
    assert_close(resize(x), stock(resize, x), equal_nan=True)


def test_unpooling_keeps_the_last_value_for_an_element():
    x, indices = torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[[4, 1, 4]]])
    assert F.max_unpool1d(x, indices, 2).tolist() == [[[0, 2, 0, 0, 3, 0]]]


def test_wrong_calls_name_their_cause():
    x, one = torch.ones(1, 2, 3, 3, 3), torch.ones(1, 1, 1)
    for match, call in {
        "index 2 is out": lambda: F.max_unpool1d(one, torch.tensor([[[2]]]), 2),
        "window|[Kk]ernel": lambda: F.conv3d(x, torch.ones(1, 2, 4, 1, 1)),
        "fit a side": lambda: F.avg_pool3d(x, 4, 1, 1),
        "do not fit": lambda: F.fractional_max_pool3d(x, 2, 2),
        "output_padding": lambda: F.conv_transpose1d(one, one, output_padding=2, dilation=2),
        "last dimension": lambda: sample(x, torch.ones(1, 1, 1, 1, 2)),
        "unknown mode": lambda: torch.grid_sampler(one[None], torch.ones(1, 1, 1, 2), 3, 0, False),
    }.items():
        with pytest.raises(RuntimeError, match=match):
            call()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resized_bytes_are_close_to_torchs_at_sharp_edges(mode):
    image = values((1, 3, 31, 23), torch.bool).byte() * 255
    expected = by_stock_torch(F.interpolate)(image, (9, 40), mode=mode, antialias=True)
    with rr.use_backend("reference"), rr.override():
        resized = F.interpolate(image, (9, 40), mode=mode, antialias=True)
    assert (resized.int() - expected).abs().max() <= 2


def test_a_few_points_have_their_bits_among_many():
    x, grid = values((2, 3, 9, 9)), values((2, 1, 40, 2)).tanh() * 1.2
    with rr.use_backend("reference"), rr.override():
        few, many = (F.grid_sample(x, at, align_corners=False) for at in (grid[:, :, :9], grid))
    assert_same_bits(few, many[..., :9])

"""`interpolate` under the override."""

import itertools
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime._ops.nn import windows
from reduce_runtime._override.routes import resampling

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]

#: A plane, and how it is resized. torch's kernels disagree with each other on each.
DISPUTED = [
    ((2,), {"size": 82}),
    ((224,), {"size": 192}),
    ((2,), {"size": 41}),
    ((40,), {"scale_factor": 2.01}),
    ((40, 40), {"scale_factor": 2.01}),
    ((9, 9), {"scale_factor": 2.1}),
    ((70, 70), {"scale_factor": 1.01}),
    ((2, 14), {"size": (141, 46)}),
    ((4, 5, 3), {"scale_factor": (2.01, 1.2, 2.3)}),
]
LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def override():
    return rr.override(ops="all", strict=True)


def numbered(plane):
    return torch.arange(math.prod(plane)).float().view(1, 1, *plane)


def drawn_resizings(count, largest):
    rng = random.Random(0)
    for _ in range(count):
        dims = rng.randint(1, 3)
        plane = [rng.randint(4, largest[dims - 1]) for _ in range(dims)]
        factors = [rng.choice([1.0, 2.0, 0.5, 1.01, 2.01, rng.uniform(0.3, 3)]) for _ in plane]
        sizes = [rng.randint(1, 3 * n) for n in plane]
        yield plane, rng.choice([{"scale_factor": factors}, {"size": sizes}])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_has_the_indices_of_the_contiguous_float32_kernel(mode):
    if mode == "nearest-exact" and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this kernel of torch's may lack the fused multiply-add")
    cases = [*DISPUTED, *drawn_resizings(300, (900, 90, 9))]
    expected = [F.interpolate(numbered(plane), mode=mode, **how) for plane, how in cases]
    with override():
        for (plane, how), wanted in zip(cases, expected, strict=True):
            assert_same_bits(F.interpolate(numbered(plane), mode=mode, **how), wanted, (plane, how))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_one_map_serves_every_layout_and_dtype_forward_and_backward(mode):
    dtypes = [torch.float32, torch.float64, torch.bfloat16, torch.uint8]
    with override():
        for (plane, how), dtype in itertools.product(DISPUTED, dtypes):
            origins = F.interpolate(numbered(plane), mode=mode, **how)[0, 0].long()
            x = values((1, 5, *plane), dtype)
            for laid_out in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
                y = F.interpolate(
                    laid_out.requires_grad_(dtype.is_floating_point), mode=mode, **how
                )
                assert_same_bits(y, x.flatten(2)[:, :, origins], (plane, how, dtype))
                if y.requires_grad:
                    copies = origins.flatten().bincount(minlength=math.prod(plane)).to(dtype)
                    (gradient,) = torch.autograd.grad(y, laid_out, torch.ones_like(y))
                    assert_same_bits(gradient[0, 4].flatten(), copies, (plane, how, dtype))


def test_the_scatter_group_alone_counts_the_copies_that_it_made():
    x = torch.tensor([[[0.0, 1.0]]], requires_grad=True)
    with rr.override(ops="scatter", strict=True) as handle:
        y = F.interpolate(x, size=82)
        y.backward(torch.ones_like(y))
        out = torch.ops.aten.upsample_nearest1d(x.detach().double(), [82], out=y.detach().double())
    assert x.grad.flatten().tolist() == [42, 40] and y.sum() == out.sum() == 40
    assert handle.served["upsample_nearest1d"] == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.uint8])
def test_linear_and_cubic_are_close_to_the_kernel(dtype):
    cases = []
    for k, (plane, how) in enumerate(drawn_resizings(60, (50, 9, 5))):
        modes = [LINEAR[len(plane)], *["bicubic"] * (len(plane) == 2)]
        if dtype.is_floating_point or len(plane) == 2:
            x = values((2, 3, *plane), dtype, seed=k)
            cases += [(x, {"mode": m, "align_corners": k % 3 == 0, **how}) for m in modes]
    expected = [F.interpolate(x if dtype == torch.uint8 else x.double(), **how) for x, how in cases]
    # torch's bytes are rounded after each dim.
    slack = {torch.float32: 1e-3, torch.float64: 1e-10, torch.bfloat16: 0.5, torch.uint8: 2}[dtype]
    with override():
        results = [F.interpolate(x, **how) for x, how in cases]
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert_close(result.double(), wanted.double(), rtol=0, atol=slack)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_linear_copies_a_dim_that_keeps_its_size(dims):
    x = numbered([4] * dims)
    x[..., 1], x[..., 3] = math.nan, -math.inf
    with override():
        y = F.interpolate(x.requires_grad_(), scale_factor=1.2, mode=LINEAR[dims])
        (gradient,) = torch.autograd.grad(y, x, numbered([4] * dims))
    assert_same_bits((y, gradient), (x, numbered([4] * dims)))
    assert y.data_ptr() != x.data_ptr()


def test_linear_blends_infinities_and_the_largest_numbers_as_the_kernel_does():
    edges = [math.inf, -math.inf, math.nan, 3e38, -3e38, 1.0]
    x = torch.tensor(list(itertools.product(edges, repeat=2)))[None]
    expected = F.interpolate(x, size=8, mode="linear")
    with override():
        result = F.interpolate(x, size=8, mode="linear")
    assert_close(result, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("mode", "shape", "size", "last"),
    [
        ("linear", (2, 3, 9), (20,), False),
        ("bilinear", (2, 9, 5, 6), (11, 9), True),
        ("bilinear", (2, 9, 5, 6), (5, 13), False),
        ("bilinear", (1, 3, 20, 17), (4, 3), True),
        ("bicubic", (1, 18, 4, 5), (9, 5), False),
        ("bicubic", (1, 2, 21, 9), (3, 7), False),
        ("trilinear", (1, 2, 3, 14, 4), (5, 3, 7), False),
    ],
)
def test_a_cpu_mixes_side_by_side_with_the_bits_of_the_corners(
    mode, shape, size, last, monkeypatch
):
    monkeypatch.setattr(windows, "_CPU_SLAB", 300)
    x, seed, other = values(shape), values((*shape[:2], *size), seed=1), values(shape, seed=2)
    x = x.to(memory_format=torch.channels_last) if last else x

    def derivatives():
        """The input has a second use, whose gradient comes before those of the corners."""
        y = F.interpolate(x.requires_grad_(), size, mode=mode)
        both = [y, x * other], x, [seed.requires_grad_(), other]
        (first,) = torch.autograd.grad(*both, retain_graph=True)
        (recorded,) = torch.autograd.grad(*both, create_graph=True)
        pull = partial(torch.autograd.grad, y, x, retain_graph=True)
        return (
            y,
            first,
            recorded,
            *torch.vmap(pull)(seed[None]),
            *torch.autograd.grad(recorded, seed, other),
        )

    with override():
        quick = derivatives()
        monkeypatch.setattr(resampling, "_goes_by_sides", lambda x: False)
        plain = derivatives()
    assert_same_bits(quick, plain)
    assert quick[0].stride() == plain[0].stride()

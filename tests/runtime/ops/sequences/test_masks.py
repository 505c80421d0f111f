import itertools
import math
import random
from functools import partial

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values

FLOATS = [torch.float32, torch.bfloat16, torch.float64]
COMPLEX = [torch.cfloat, torch.cdouble]
INTEGERS = [torch.bool, torch.int8, torch.uint8, torch.uint16, torch.int64, torch.uint64]
CASES = [
    *((name, dtype) for name in ("sum", "logsumexp") for dtype in (*FLOATS, *INTEGERS)),
    *((name, dtype) for name in ("amax", "amin") for dtype in (*FLOATS, *INTEGERS)),
    *(("mean", dtype) for dtype in FLOATS),
    *((name, dtype) for name in ("sum", "mean", "logsumexp") for dtype in COMPLEX),
]


def of_nothing(name, dtype):
    if name in ("sum", "mean", "logsumexp"):
        return getattr(rr, name)(torch.empty(0, dtype=dtype), backend="reference")
    if dtype in FLOATS:
        return torch.tensor(math.inf if name == "amin" else -math.inf, dtype=dtype)
    limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.tensor(limits[name == "amin"], dtype=dtype)


def selected_alone(name, x, dims, mask):
    kept = [dim for dim in range(x.dim()) if dim not in dims]
    shape = [x.shape[dim] for dim in kept]
    rows, masks = (
        tensor.permute(*kept, *dims).reshape(math.prod(shape), math.prod(x.shape[d] for d in dims))
        for tensor in (x, mask.expand(x.shape))
    )
    results = torch.empty(len(rows), dtype=of_nothing(name, x.dtype).dtype)
    for at, (row, chosen) in enumerate(zip(rows, masks, strict=True)):
        alone = torch.tensor(list(itertools.compress(row.tolist(), chosen)), dtype=row.dtype)
        function = getattr(rr, name)
        results[at] = (
            function(alone, backend="reference") if len(alone) else of_nothing(name, x.dtype)
        )
    return results.view(shape)


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_the_bits_are_those_of_the_selected_elements_alone(name, dtype):
    rng = random.Random(f"{name}{dtype}")
    for seed in range(12):
        shape = rng.choices([0, 1, 2, 3, 7], [1, 3, 6, 6, 9], k=rng.randint(1, 3))
        dims = sorted(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
        x = values(shape[::-1], dtype, seed).permute(*reversed(range(len(shape))))
        sizes = [size if rng.random() < 0.7 else 1 for size in shape[rng.random() < 0.2 :]]
        mask = values(sizes, torch.bool, seed + 1)
        if dtype.is_floating_point or dtype.is_complex:
            x = x.masked_fill(~mask, rng.choice([math.nan, math.inf])).conj()
        got = getattr(rr, name)(x, dims, where=mask, backend="reference")
        assert_same_bits(got, selected_alone(name, x, dims, mask), f"{shape} {dims} {sizes}")


@pytest.mark.parametrize("name", ["sum", "mean", "amax", "logsumexp"])
def test_padding_changes_nothing_on_the_default_backend(name):
    function, tokens = getattr(rr, name), values((301, 5))
    places = [torch.arange(301), torch.arange(699, 1000), torch.arange(301) * 3 + 1]
    batch, mask = torch.full((3, 1000, 5), math.nan), torch.zeros(3, 1000, 1, dtype=torch.bool)
    for row, at in enumerate(places):
        batch[row, at], mask[row, at] = tokens, True
    want = function(tokens, 0, backend="reference")
    assert_same_bits(function(batch, 1, where=mask), want.expand(3, 5))
    assert_same_bits(function(batch[:1], 1, where=mask[:1]), want[None])


@pytest.mark.parametrize(
    ("name", "dtype"), [case for case in CASES if case[1] in (torch.float32, torch.cfloat)], ids=str
)
def test_special_values_do_not_feel_the_padding(name, dtype):
    specials = torch.tensor([0.0, -0.0, -1, math.inf, -math.inf, math.nan, -3e38, 1e-45])
    x = torch.cartesian_prod(specials, specials, specials)
    if dtype.is_complex:
        x = torch.complex(x, x.roll(1, 1))
    padded = torch.ones(len(x), 11, dtype=dtype)
    padded[:, 1::4] = x
    with rr.use_backend("reference"):
        function = getattr(rr, name)
        assert_same_bits(function(padded, 1, where=torch.arange(11) % 4 == 1), function(x, 1))


@pytest.mark.parametrize(("dims", "keepdim"), [((2,), False), ((0, 2), False), ((0,), True)])
def test_a_large_input_is_packed_in_slabs(dims, keepdim, monkeypatch):
    x, mask = values((5, 7, 19)), values((5, 7, 19), torch.bool)
    mask[:, :3] = torch.arange(19) < 11  # some slabs need no packing
    monkeypatch.setattr("reduce_runtime._runtime.defaults.masks._SLAB", 300)
    got = rr.mean(x, dims, keepdim, where=mask, backend="reference")
    assert_same_bits(got.squeeze(), selected_alone("mean", x, dims, mask))


def test_dtype_keepdim_and_out_go_with_a_mask():
    x, mask = values((4, 9), torch.int32), torch.arange(9) % 2 == 1
    out = torch.empty(0, dtype=torch.float64)
    with rr.use_backend("reference"):
        assert rr.mean(x, 1, True, dtype=torch.float64, where=mask, out=out) is out
        assert_same_bits(out, rr.mean(x[:, mask], 1, True, dtype=torch.float64))
        assert rr.sum(torch.tensor(3.0), where=torch.tensor(False)).item() == 0


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (True, TypeError, "where must be a Tensor, not bool"),
        (torch.ones(3, dtype=torch.int64), RuntimeError, "bool tensor, got torch.int64"),
        (torch.ones(2, dtype=torch.bool), RuntimeError, r"\(2,\), which does not broadcast"),
        (torch.ones(1, 2, 3, dtype=torch.bool), RuntimeError, "does not broadcast"),
        (torch.ones(3, dtype=torch.bool, device="meta"), RuntimeError, "where is on meta"),
    ],
)
def test_a_wrong_mask_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        rr.sum(torch.ones(2, 3), where=mask)


EVERY_REDUCTION = {
    **{name: getattr(rr, name) for name in ("prod", "nansum", "nanmean", "aminmax", "any", "all")},
    **{name: getattr(rr, name) for name in ("count_nonzero", "var", "std", "var_mean", "std_mean")},
    **{f"norm {p}": partial(rr.vector_norm, ord=p) for p in (0, 1, 2, 3, -math.inf)},
    "vecdot": lambda x, **options: rr.vecdot(x, x, **options),
}


@pytest.mark.parametrize("name", EVERY_REDUCTION)
def test_every_reduction_and_its_gradient_see_only_what_is_selected(name):
    def run(x, **mask):
        x = x.clone().requires_grad_()
        results = EVERY_REDUCTION[name](x, dim=1, backend="reference", **mask)
        results = results if isinstance(results, tuple) else (results,)
        flows = results[0].requires_grad
        return results, torch.autograd.grad(results, x, results)[0] if flows else x.detach() * 0

    alone, mask = values((2, 300)).tanh() + 0.5, torch.arange(400) % 4 != 1
    padded = torch.full((2, 400), math.nan).masked_scatter(mask, alone)
    (results, gradient), (expected, own) = run(padded, where=mask), run(alone)
    assert_same_bits([*results, gradient[:, mask]], [*expected, own])
    assert not results[0].requires_grad or not gradient[:, ~mask].any()


def test_indices_count_in_the_input():
    x, mask = (
        torch.tensor([[9, 1, 7, 3]] * 2, dtype=torch.int8),
        torch.tensor([[0, 1, 1, 1], [0] * 4]).bool(),
    )
    assert [y.tolist() for y in rr.max(x, 1, where=mask)] == [[7, -128], [2, -1]]
    assert rr.argmin(x, 1, where=mask).tolist() == [1, -1] and rr.max(x, where=mask) == 7


def test_dtype_converts_before_a_variance_a_logsumexp_or_a_vecdot():
    x = values((3, 50), torch.int8)
    for function in (
        rr.var,
        rr.std_mean,
        rr.logsumexp,
        lambda x, **k: rr.vecdot(x, x.flip(0), **k),
    ):
        for given in (x, x.bfloat16()):
            wide = partial(function, dim=1, backend="reference")
            assert_same_bits(wide(given, dtype=torch.float64), wide(given.double()))
        with pytest.raises(RuntimeError, match="floating or complex dtype"):
            function(x.float(), dtype=torch.int64)

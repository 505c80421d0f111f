"""Generated calls give the results and errors of torch, but for the differences in docs/api.md."""

import math
import random
import warnings

import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, slow_except

TOTALS = ["sum", "mean", "prod", "nansum", "nanmean"]
EXTREMES = ["amax", "amin", "aminmax", "max", "min", "argmax", "argmin"]
MOMENTS = ["var", "std", "var_mean", "std_mean"]
LINALG = ["vector_norm", "vecdot"]
NAMES = [*TOTALS, *EXTREMES, *MOMENTS, *LINALG, "any", "all", "count_nonzero", "logsumexp"]
ONE_DIM_IN_TORCH = {"prod", "aminmax", "max", "min", "argmax", "argmin", "vecdot"}

INEXACT = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble]
DTYPES = [*INEXACT, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def draw_tensor(rng, shape, dtype, special):
    """Values that every dtype holds and few sums round, in a view of any order."""
    pool = [0, 1, 1, 2] if dtype in (torch.bool, torch.uint8) else [-2, -1, 0, 1, 1, 2]
    if dtype.is_complex:
        pool = [1, 0, 1 + 1j, -1j, 2 - 1j]
    elif dtype.is_floating_point and special:
        pool += [math.nan, math.inf, -math.inf]
    order = rng.sample(range(len(shape)), len(shape))
    flat = torch.tensor(rng.choices(pool, k=math.prod(shape))).to(dtype)
    x = flat.view([shape[dim] for dim in order]).permute(sorted(order, key=order.__getitem__))
    return x.conj() if rng.random() < 0.3 else x


def draw_dim(rng, name, rank):
    def one():
        bound = max(rank, 1) + (rng.random() < 0.1)
        return rng.randrange(-bound, bound)

    if rng.random() < 0.04:
        return rng.choice([1.0, "0", True, (0.0,)])
    if name in ONE_DIM_IN_TORCH or rng.random() < 0.5:
        return one()
    count = rng.randrange(name == "logsumexp", 3)
    return rng.choice([tuple, list])(one() for _ in range(count))


def draw_call(rng, name):
    """Tensors, keyword arguments, and the dtypes of `out`."""
    shape = rng.choices([0, 1, 2, 3], [1, 3, 6, 4], k=rng.randrange(4))
    dtype = rng.choice(rng.choice([INEXACT, DTYPES]))
    kwargs, out = {}, None
    if rng.random() < 0.8 or name == "logsumexp":
        kwargs[rng.choice(["dim", "dim", "axis"])] = draw_dim(rng, name, len(shape))
        if name not in ("count_nonzero", "vecdot") and rng.random() < 0.6:
            kwargs["keepdim"] = rng.choices([True, False, None, 1], [20, 8, 1, 1])[0]
        if name not in ("count_nonzero", "var_mean", "std_mean") and rng.random() < 0.35:
            out = [rng.choice([dtype, dtype, torch.int64, rng.choice(DTYPES)])]
            out += {"aminmax": out, "max": [torch.int64], "min": [torch.int64]}.get(name, [])
    if name in (*TOTALS, "vector_norm") and rng.random() < 0.3:
        kwargs["dtype"] = rng.choice([*DTYPES, float, "float32"])
    if name in MOMENTS:
        corrections = [{"correction": c} for c in (0, 1, 2, 0.5, -1, None, "1")]
        kwargs |= rng.choice([{}, {"unbiased": False}, {"unbiased": True}, *corrections])
    if name == "vector_norm":
        kwargs["ord"] = rng.choice([0, 1, 2, 2.0, 3, 0.5, -1, -2.5, math.inf, -math.inf, "fro"])
    # What a NaN or infinity converts to in an integer is the device's choice in torch.
    special = rng.random() < 0.3 and "dtype" not in kwargs and (not out or out[0] == dtype)
    tensors = [draw_tensor(rng, shape, dtype, special)]
    if name == "vecdot":
        other = dtype if rng.random() < 0.9 else rng.choice(DTYPES)
        sizes = [rng.choice([n, n, n, n, 1, 4]) for n in shape[rng.randrange(2) :]]
        tensors.append(draw_tensor(rng, sizes, other, special))
    return tensors, kwargs, out


def outcome(function, tensors, kwargs, out):
    """The exception, or the result and whether it warned of too few degrees of freedom."""
    if out:
        empty = tuple(torch.empty(0, dtype=dtype) for dtype in out)
        kwargs = {**kwargs, "out": empty if len(empty) > 1 else empty[0]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*tensors, **kwargs)
        except Exception as error:
            return error, False
    return result, any("degrees of freedom" in str(warning.message) for warning in caught)


def differs_on_purpose(name, tensors, kwargs, out):
    dtype = tensors[0].dtype
    taken = kwargs.get("dtype", out[0] if out else dtype)
    to_complex = dtype.is_complex or getattr(taken, "is_complex", False)
    if name in ("nansum", "nanmean"):  # complex, and integers by way of out, on the CPU too
        return to_complex or (name == "nansum" and out and out[0] not in INEXACT)
    if name in ("argmax", "argmin"):
        return dtype == torch.bool
    if name in EXTREMES:  # complex is refused even with no elements
        return dtype.is_complex and not tensors[0].numel()
    if name in ("var", "std") and out and out[0] != dtype and dtype in INEXACT[:2]:
        return True  # torch refuses it for a single output only
    if name == "vecdot":  # two vectors broadcast, and have their dim checked
        return all(x.dim() == 1 for x in tensors)
    if out and dtype.is_complex and name in ("var", "std"):
        return out[0] not in (torch.float32, torch.float64)
    return name == "logsumexp" and out and dtype.is_complex and not out[0].is_complex


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch accepts other corner cases")
@pytest.mark.parametrize("name", slow_except(NAMES, "sum", "max", "var", "vector_norm"))
def test_generated_calls_behave_as_torch(name):
    rng, results, errors = random.Random(name), 0, 0
    theirs = getattr(torch.linalg if name in LINALG else torch, name)
    for _ in range(500):
        tensors, kwargs, out = call = draw_call(rng, name)
        if differs_on_purpose(name, *call):
            continue
        want, should_warn = outcome(theirs, *call)
        got, warned = outcome(getattr(rr, name), tensors, {**kwargs, "backend": "reference"}, out)
        context = f"{name}{call}\ntorch: {want!r}\nours: {got!r}"
        if isinstance(want, Exception):
            errors += 1
            assert isinstance(got, Exception), context
            # Where a call has two mistakes, either may be found first.
            if not (out or "dtype" in kwargs or tensors[0].dtype not in INEXACT[:4] or tensors[1:]):
                assert isinstance(got, type(want)), context
            assert str(got).startswith(f"{name}()") or "size of tensor" in str(got), context
            continue
        results += 1
        assert not isinstance(got, Exception), context
        assert warned == should_warn, context
        assert type(got).__name__ == type(want).__name__.removesuffix("_out"), context
        if name in ("var_mean", "std_mean") and not tensors[0].isfinite().all():
            want = want[0], torch.mean(*tensors, **_without_correction(kwargs))
        if name in MOMENTS and warned and tensors[0].is_complex():
            continue  # torch divides each part by zero, and so may add NaN to inf
        narrow = {tensors[0].dtype, *(out or ())} & {torch.float16, torch.bfloat16}
        tolerance = 2e-2 if narrow or kwargs.get("dtype") in INEXACT[:2] else 1e-5
        torch.testing.assert_close(
            got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=context
        )
    assert results > 100 and errors > 20


def _without_correction(kwargs):
    return {key: value for key, value in kwargs.items() if key not in ("correction", "unbiased")}


X = torch.tensor([[3.0, -1.0, 4.0], [1.0, 5.0, -9.0]])


@pytest.mark.parametrize(
    "form",
    [
        "m.sum(x, 1, True)",
        "m.sum(input=x, axis=0, keepdims=True)",
        "m.sum(x, torch.Size([0]), dtype=int)",
        "m.sum(x, np.int64(1))",
        "m.sum(x, (torch.tensor(1),))",
        "m.var(x, False)",
        "m.var(x, 1, False)",
        "m.std(x, 1, True, True)",
        "m.std_mean(x, None, False, True)",
        "m.var(x, 1, correction=torch.tensor(2))",
        "m.var(x, 1, correction=np.float32(0.5))",
        "m.max(x, 1, True).indices",
        "m.min(x, dim=0).values",
        "m.aminmax(x, dim=0).max",
        "m.max(x, x.flip(0))",
        "m.min(x.int(), other=x[0].double())",
        "m.max(x.half(), torch.tensor(2.0))",
        "m.max(x, torch.tensor(1))",
        "m.max(x, torch.tensor(1), False)",
        "m.max(x, dim=torch.tensor(1))",
        "m.min(x, x[0], out=torch.empty(0))",
        "m.max(x, out=torch.empty((), dtype=torch.float64))",
        "m.min(x.int(), out=torch.empty((), dtype=torch.int64))",
        "linalg.vector_norm(x, 1, 0, True)",
        "linalg.vector_norm(x=x, ord=torch.tensor(3))",
        "linalg.vecdot(x=x, y=x[0])",
    ],
)
def test_call_form(form):
    names = {"x": X, "torch": torch, "np": np}
    with rr.use_backend("reference"):
        got = eval(form, {**names, "m": rr, "linalg": rr})
    torch.testing.assert_close(got, eval(form, {**names, "m": torch, "linalg": torch.linalg}))


@pytest.mark.parametrize("name", sorted(ONE_DIM_IN_TORCH - {"vecdot"}))
def test_several_dims_act_as_one_in_row_major_order(name):
    x = torch.randint(-2, 3, (3, 2, 4), generator=torch.Generator().manual_seed(0))
    want = getattr(torch, name)(x.transpose(0, 1).flatten(1), dim=1)
    assert_same_bits(getattr(rr, name)(x, (2, 0), backend="reference"), want)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_integers(dtype):
    top = torch.iinfo(dtype).max
    numbers = [top // 2, top, 3, top // 2 + 1, top, 3]
    x = torch.tensor(numbers, dtype=dtype)
    with rr.use_backend("reference"):
        assert [result.item() for result in rr.aminmax(x)] == [3, top]
        assert [result.item() for result in (*rr.max(x, 0), *rr.min(x, 0))] == [top, 1, 3, 2]
        assert [f(x).item() for f in (rr.amax, rr.max, rr.amin, rr.min)] == [top, top, 3, 3]
        assert (rr.argmax(x).item(), rr.argmin(x).item()) == (1, 2)
        assert rr.amax(x).dtype == dtype and rr.sum(x).dtype == torch.int64
        assert rr.sum(x).item() % 2**64 == sum(numbers) % 2**64
        assert rr.sum(x, dtype=dtype).item() == sum(numbers) % (top + 1)
        assert rr.mean(x, dtype=torch.float64).item() == pytest.approx(sum(numbers) / 6)


def test_calls_that_torch_refuses_on_the_cpu():
    z = torch.tensor([complex(math.nan, 1), 1 + 2j, complex(1, math.nan), 3 + 4j])
    with rr.use_backend("reference"):
        assert (rr.nansum(z).item(), rr.nanmean(z).item()) == (4 + 6j, 2 + 3j)
        assert rr.argmax(torch.tensor([False, True, True])).item() == 1
        assert rr.vecdot(X[0], torch.tensor([2.0])).item() == 12
        assert rr.vecdot(X, X, dim=(0, 1)).item() == 133
        assert rr.max(X, keepdim=True).tolist() == [[5]]
        assert rr.count_nonzero(X, 1, True).tolist() == [[3], [3]]
        assert_same_bits(rr.logsumexp(X), rr.logsumexp(X, (0, 1)))


def test_elementwise_extremes_have_the_bits_of_amax():
    a, b = torch.tensor([0.0, -0.0, -math.nan]), torch.tensor([-0.0, 0.0, 1.0])
    assert_same_bits(rr.max(a, b, backend="reference"), torch.tensor([0.0, 0.0, math.nan]))
    assert_same_bits(rr.min(a, b, backend="reference"), torch.tensor([-0.0, -0.0, math.nan]))

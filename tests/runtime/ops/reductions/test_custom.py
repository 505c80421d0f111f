import math
from typing import NamedTuple

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime.scalar import Complex, TraceError, maximum, minimum, where

TOP_TWO = rr.Reduction(
    identity=(-math.inf, -math.inf),
    lift=lambda x: (x, -math.inf),
    combine=lambda a, b: (maximum(a[0], b[0]), maximum(minimum(a[0], b[0]), maximum(a[1], b[1]))),
    order_free=True,
)
WEIGHTED_MEAN = rr.Reduction(
    identity=(0, 0),
    lift=lambda x, weight: (x * weight, weight),
    combine=lambda a, b: (a[0] + b[0], a[1] + b[1]),
    finish=lambda state: state[0] / state[1],
)


class Affine(NamedTuple):
    scale: object
    shift: object


COMPOSE = rr.Reduction(
    identity=Affine(1, 0),
    lift=Affine,
    combine=lambda a, b: Affine(b.scale * a.scale, b.scale * a.shift + b.shift),
)


def run(input=None, **definition):
    definition = {"identity": 0, "combine": lambda a, b: a + b, **definition}
    input = torch.tensor([1.0, -2.0, 4.0]) if input is None else input
    return rr.reduce(rr.Reduction(**definition), input, backend="reference")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
class TestDocumented:
    def test_two_largest(self, backend):
        x = values((6, 1001)).round()
        assert_same_bits(rr.reduce(TOP_TWO, x, 1, backend=backend), x.topk(2).values.unbind(1))
        assert rr.reduce(TOP_TWO, x[0, :1], backend=backend)[1].item() == -math.inf

    def test_weighted_mean(self, backend):
        x, weight = values((6, 1001)), values((1001,), seed=1).abs()
        want = rr.vecdot(x, weight, backend="reference") / rr.sum(weight, backend="reference")
        assert_same_bits(rr.reduce(WEIGHTED_MEAN, (x, weight), dim=-1, backend=backend), want)

    def test_affine_maps_compose_in_order(self, backend):
        scale, shift = values((333, 2), torch.int64) | 1, values((333, 2), torch.int64, seed=1)
        want = torch.ones(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
        for a, b in zip(scale, shift, strict=True):
            want = a * want[0], a * want[1] + b
        assert_same_bits(rr.reduce(COMPOSE, (scale, shift), 0, backend=backend), want)
        nothing = rr.reduce(COMPOSE, (scale[:0], shift[:0]), backend=backend)
        assert [result.item() for result in nothing] == [1, 0]


def test_index_counts_and_parameters_arrive_by_name():
    last_above = rr.Reduction(
        identity=-1,
        lift=lambda x, limit, index: where(x > limit, index, -1),
        combine=maximum,
        finish=lambda state, count: (state, count),
        params=("limit",),
    )
    x = torch.tensor([5.0, 1, 3, 0, 2])
    for limit, position in [(2.5, 2), (torch.tensor(4), 0), (9, -1)]:
        results = rr.reduce(last_above, x, limit=limit, backend="reference")
        assert [result.item() for result in results] == [position, 5]
    assert run(x, combine=lambda a, b, nb, na: (a * na + b * nb) / (na + nb)) == pytest.approx(2.2)


def test_compute_and_result_types():
    x = torch.tensor([2.0**24, 1, 1])
    assert_same_bits(run(x), torch.tensor(2.0**24))
    assert_same_bits(run(x, dtype=torch.float64), torch.tensor(2.0**24 + 2))
    assert run(x.bfloat16(), result_dtype=torch.float64).dtype == torch.float64
    assert run(x.int(), dtype=torch.float32).dtype == torch.float32
    mixed = [torch.tensor([65535], dtype=torch.uint16), torch.tensor([-2], dtype=torch.int8)]
    assert_same_bits(run(mixed, lift=lambda x, y: x * y), torch.tensor(-131070))


def test_a_lone_python_float_has_the_compute_type():
    x = torch.tensor([1.0, -1.0], dtype=torch.float64)
    assert run(x, lift=lambda x: where(x > 0, 0.1, 0.0)).item() == 0.1
    assert run(x, lift=lambda x: (x > 0) * 0.1).item() == 0.1


def test_complex_values():
    z = torch.tensor([1 + 2j, -3 + 1j])
    assert run(z, lift=lambda z: where(z.real > 0, 2 - z * 1j, z.imag)).item() == 5 - 1j
    assert run(z.real, lift=lambda x: Complex(x, x * x) / 2).item() == -1 + 5j
    assert run(z, lift=lambda z: z == 1 + 2j, combine=lambda a, b: a | b).item() is True


def leak():
    seen = []
    return {"lift": lambda x: seen.append(x) or x, "combine": lambda a, b: a + seen[0]}


@pytest.mark.parametrize(
    ("definition", "advice"),
    [
        ({"combine": lambda a, b: a if a > b else b}, r"write rr\.scalar\.where"),
        ({"combine": lambda a, b: max(a, b)}, r"rr\.scalar\.maximum"),
        ({"combine": max}, "use those of rr.scalar"),
        ({"lift": lambda x: Complex(x, x) or x}, r"write rr\.scalar\.where"),
        ({"lift": lambda x: math.exp(x)}, "functions of rr.scalar in place of math's"),
        ({"lift": lambda x: torch.exp(x)}, "torch's exp cannot be traced"),
        ({"lift": lambda x: x * torch.ones(())}, "a Python number"),
        ({"lift": lambda x: x**3}, r"rr\.scalar\.pow"),
        ({"lift": lambda x: 2**x}, r"rr\.scalar\.pow"),
        ({"lift": lambda x, index: index % 2}, r"x & \(n - 1\)"),
        ({"lift": lambda x, index: index / 2}, r"x\.to\(torch\.float32\)"),
        ({"lift": lambda x, index: index * 0.5}, "0.5 does not fit"),
        ({"lift": lambda x: x > 0 & x}, "parentheses"),
        ({"lift": lambda x: where(x, 1, 0)}, "must be a comparison"),
        ({"lift": lambda x: x.to(torch.half)}, "cannot be torch.float16"),
        ({"lift": lambda x: x / Complex(x, x)}, "only a real divisor"),
        ({"lift": lambda x: x > 0}, "bool from lift but i32 from combine.*convert it in lift"),
        ({"combine": lambda a, b: (a + b).to(torch.float64)}, "f32 from lift but f64 from combine"),
        ({"combine": lambda a, b: (a, b)}, r"1 field\(s\) but combine gives 2"),
        ({"combine": lambda a, b: None}, "combine must return a traced value"),
        ({"combine": lambda a, b, n: a}, "by name any of na, nb"),
        ({"lift": lambda x, y: x * y}, r"function of 1 value\(s\)"),
        ({"lift": lambda x: ((x, x), x)}, "flat tuple"),
        ({"lift": lambda x: ()}, "at least one field"),
        ({"identity": (0, 0)}, "the identity gives 2"),
        ({"identity": torch.zeros(())}, "identity must be Python numbers"),
        ({"identity": 1j}, "a real field"),
        ({"dtype": torch.half}, "cannot compute in torch.float16"),
        ({"dtype": torch.float64, "input": torch.tensor([1j])}, "drop their imaginary parts"),
        ({"result_dtype": torch.float8_e5m2}, "a result cannot be"),
        ({"result_dtype": torch.cfloat}, "for a result of torch.complex64"),
        ({"result_dtype": (None, None)}, "finish returned 1 results"),
        (leak(), "carry it in the state"),
    ],
)
def test_what_cannot_be_traced_says_what_to_write(definition, advice):
    with pytest.raises(TraceError, match=advice):
        run(**definition)


@pytest.mark.parametrize(
    ("definition", "error", "message"),
    [
        ({"lift": lambda x: x.exp()}, AttributeError, "functions of rr.scalar"),
        ({"combine": "+"}, TypeError, "combine must be a function"),
        ({"dtype": float}, TypeError, "dtype must be a torch.dtype"),
        ({"result_dtype": [torch.float32]}, TypeError, "result_dtype must be"),
        ({"order_free": "no"}, TypeError, "order_free must be"),
        ({"name": None}, TypeError, "name must be a string"),
        ({"params": "p"}, TypeError, "tuple of names"),
        ({"params": ("count",)}, ValueError, "'count' cannot name a parameter"),
        ({"params": ("dim",)}, ValueError, "'dim' cannot name a parameter"),
        ({"params": ("p", "p")}, ValueError, "distinct"),
        ({"params": ("p",)}, TypeError, "parameter 'p' is missing"),
        ({"input": []}, TypeError, "a Tensor or a sequence of them"),
        ({"input": [1.0, 2.0]}, TypeError, "must be a Tensor, not float"),
        ({"input": [torch.ones(2), torch.ones(3)]}, RuntimeError, "must match"),
    ],
)
def test_a_wrong_argument_is_named(definition, error, message):
    with pytest.raises(error, match=message):
        run(**definition)


def test_wrong_calls_of_reduce():
    scaled = rr.Reduction(identity=0, lift=lambda x, k: x * k, combine=maximum, params=("k",))
    x = torch.tensor([3])
    with pytest.raises(TypeError, match=r"must be an rr\.Reduction, not str"):
        rr.reduce("sum", x)
    with pytest.raises(TypeError, match="k must be a number"):
        rr.reduce(scaled, x, k="2")
    with pytest.raises(TypeError, match="unexpected keyword argument 'j'"):
        rr.reduce(scaled, x, k=2, j=2)
    for inexact in (0.5, 2.0**53, 2**63, math.nan):
        with pytest.raises(ValueError, match="must be a whole number"):
            rr.reduce(scaled, x, k=inexact)
    assert rr.reduce(scaled, x, k=-2, backend="reference").item() == -6

"""What the tests of streams and of shards reduce, and the one-shot calls that they must match."""

import torch

import reduce_runtime as rr

#: Neither commutative nor associative, and it reads every position, count and parameter.
TANGLE = rr.Reduction(
    name="tangle",
    identity=(7, False),
    lift=lambda x, index, salt: (x * 31 + index + salt, x > 0),
    combine=lambda a, b, na, nb, salt: (a[0] * 3 + b[0] * 5 + na * 7 - nb * salt, a[1] ^ b[1]),
    finish=lambda state, count: (state[0] + count, state[1]),
    params=("salt",),
)


def scaled_square(x, scale):
    return x * x * scale


def plus(a, b):
    return a + b


#: Of module-level functions, so it pickles. A stored pickle names them.
ENERGY = rr.Reduction(
    name="energy", identity=0, lift=scaled_square, combine=plus, params=("scale",)
)

#: (reduction, dtype, keyword arguments), with every reduction of one input.
CASES = [
    *(
        (name, torch.float32, {})
        for name in (
            *("sum", "mean", "prod", "nansum", "nanmean", "amax", "amin", "aminmax", "max", "min"),
            *("argmax", "argmin", "any", "all", "count_nonzero", "var", "std", "var_mean"),
            *("std_mean", "logsumexp", "vector_norm"),
        )
    ),
    *(("vector_norm", torch.float64, {"ord": ord}) for ord in (0, 1, 3, -1.5, float("inf"))),
    ("var", torch.bfloat16, {"correction": 0}),
    ("std", torch.float64, {"unbiased": False, "keepdim": True}),
    ("var_mean", torch.complex64, {"correction": 2.5}),
    ("prod", torch.complex128, {}),
    ("mean", torch.float16, {"keepdim": True}),
    ("mean", torch.int32, {"dtype": torch.float64}),
    ("sum", torch.float32, {"dtype": torch.bfloat16}),
    ("sum", torch.uint8, {}),
    ("max", torch.bool, {"keepdim": True}),
    ("argmin", torch.int16, {}),
    ("logsumexp", torch.int8, {}),
    (TANGLE, torch.int32, {"salt": 11}),
]


def case_id(case):
    reduction, dtype, arguments = case
    return "-".join(map(str, [getattr(reduction, "name", reduction), dtype, *arguments.values()]))


def one_shot(reduction, whole, dims, **arguments):
    if isinstance(reduction, str):
        return getattr(rr, reduction)(whole, dims=dims, **arguments)
    return rr.reduce(reduction, whole, dims, **arguments)


def resumed(case, whole, checkpoint):
    """The result for `whole`, given a checkpoint of its rows 3 to 14."""
    reduction, _, arguments = case
    middle = rr.Accumulator(reduction, **arguments)
    middle.load_state_dict(checkpoint)
    assert (middle.start, middle.stop) == (3, 14)
    first = rr.Accumulator(reduction, **arguments).update(whole[:3])
    return first.merge(middle.update(whole[14:])).result()

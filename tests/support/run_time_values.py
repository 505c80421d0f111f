"""Programs that show their parameters and their offset inputs."""

import math

import torch

from reduce_runtime._compiler.program import Program
from reduce_runtime.plugin import LOAD_TYPES, Type, scalar
from reduce_runtime.scalar._dtypes import stored
from reduce_runtime.scalar._ir import encode
from reduce_runtime.scalar._trace import trace

I64, F32 = torch.int64, torch.float32
PARAMS = (Type.I64, Type.F32, Type.I32, Type.BOOL)
# Triton would specialise on 1 and on multiples of 16, and choose a type by the size.
NUMBERS = [
    (1, -0.0, 1, True),
    (16, math.nan, -(2**31), False),
    (2**63 - 1, -math.inf, 2**31 - 1, True),
    (-(2**63), 1e-45, -1, False),
    (2**53 + 1, 0.0, 0, True),
]
VALUES = [tuple(map(encode, numbers, PARAMS)) for numbers in NUMBERS]


def program(inputs, outputs, params, lift, combine=None, finish=None, **traits):
    """Its functions take flat arguments. By default combine and finish keep the first state."""
    lift = trace([*(LOAD_TYPES[dtype] for dtype in inputs), Type.INDEX, *params], lift)
    state, fields = lift.result_types, len(lift.results)

    def first(*arguments):
        return arguments[:fields]

    def finished(*arguments):
        return list(map(stored, (finish or first)(*arguments), outputs))

    combine = trace([*state, *state, Type.I64, Type.I64, *params], combine or first)
    finish = trace([*state, Type.I64, *params], finished)
    return Program("test", inputs, outputs, params, lift, combine, finish, (0,) * fields, **traits)


#: Lift, combine and finish each show the parameters.
SALTED = program(
    (I64,),
    (I64, F32),
    PARAMS,
    lambda x, index, whole, real, small, flag: [x ^ whole],
    lambda a, b, na, nb, whole, real, small, flag: [a * 3 + b + small.to(I64)],
    lambda a, count, whole, real, small, flag: [scalar.where(flag, a + whole, ~a), real],
)
SHIFTED = program((I64, I64), (I64,), (Type.I64,), lambda x, y, index, by: [x - y + by])
MIXED = program(
    (I64, F32, I64),
    (I64, F32),
    (),
    lambda i, x, j, index: [i * 1000003 + j, x + x],
    offset_inputs=(0, 2),
)
ALONE = program((I64,), (I64,), (), lambda i, index: [i], offset_inputs=(0,))
NOTHING = torch.full((1,), 99)

"""Maps and contractions, shared by the tests of the two vendors' kernels."""

import torch

from helpers import values
from reduce_runtime.plugin import Reduction, program_for, scalar

PRODUCT = Reduction(identity=0, lift=lambda a, b: a * b, combine=lambda a, b: a + b)
MATMUL = program_for(PRODUCT, torch.float32, torch.float32)
#: Three inputs and two outputs of different widths, and a combine that shows any slip.
TANGLE = program_for(
    Reduction(
        identity=(0, 0),
        lift=lambda a, b, c, index: (a * 7919 + b * 31 + index.to(torch.int32), c * 5 + a),
        combine=lambda a, b, na, nb: (a[0] * 1003 + b[0] + nb.to(torch.int32), a[1] * 3 - b[1]),
        dtype=torch.int32,
        result_dtype=(torch.int32, torch.int16),
    ),
    *(torch.int32, torch.int16, torch.int8),
)
#: As a map, the last step of a norm.
AFFINE = program_for(
    Reduction(
        identity=0, lift=lambda x, a, b: scalar.maximum(x * a, b), combine=lambda a, b: a + b
    ),
    *[torch.float32] * 3,
)


def operands(program, *shapes):
    """Inputs of these shapes, broadcast together."""
    pairs = enumerate(zip(shapes, program.inputs, strict=True))
    return torch.broadcast_tensors(*(values(shape, dtype, k) for k, (shape, dtype) in pairs))


def relaid(rng, x):
    """The same values with the dims in another order in memory, perhaps padded and misaligned."""
    own = x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
    order = list(range(x.dim()))
    if rng.random() < 0.5:
        rng.shuffle(order)
    pad = rng.choice([0, 0, 0, 1, 4])
    *outer, inner = own.permute(order).shape
    memory = torch.zeros((*outer, inner + pad), dtype=x.dtype)[..., pad:]
    return memory.permute([order.index(dim) for dim in range(x.dim())]).copy_(own).expand_as(x)


def random_map(rng, program):
    shape = [rng.choice([1, 2, 3, 8, 17, 40]) for _ in range(rng.randint(0, 2))]
    shape.append(rng.choice([1, 3, 4, 16, 33, 64, 300]))
    shapes = [[n if rng.random() < 0.7 else 1 for n in shape] for _ in program.inputs]
    return [relaid(rng, x) for x in operands(program, *shapes)]


def random_contraction(rng, program):
    """Inputs, dims and a range. A third input is like the left one, the right, neither or both."""
    batch, (m, n) = rng.choice([1, 1, 2]), rng.choices([2, 5, 8, 16, 33, 70], k=2)
    reduced = rng.choice([[1], [7], [32], [45], [130], [3, 5], [4, 16]])
    left, right = (batch, m, 1, *reduced), (rng.choice([1, batch]), 1, n, *reduced)
    third = rng.choice([left, right, (1, m, n, *reduced), (*reduced,), (n, *[1] * len(reduced))])
    inputs = operands(program, *[left, right, third][: len(program.inputs)])
    length = inputs[0][0, 0, 0].numel()
    start = rng.randrange(length) if rng.random() < 0.2 else 0
    dims = list(range(3, 3 + len(reduced)))
    return [relaid(rng, x) for x in inputs], dims, {"start": start, "index_base": 2**33 + 5}

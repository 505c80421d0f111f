"""Rows with slices of their own, against a plain launch of each row's elements."""

import itertools
import random

import pytest
import torch

import reduce_runtime as rr
from cuda_launches import launch_of
from helpers import assert_same_bits, values
from reduce_runtime._runtime import registry
from reduce_runtime._runtime.execute import prepare_chain
from reduce_runtime.plugin import Chain, Launch, Link, Slices, program_for

PRODUCT = rr.Reduction(identity=0, lift=lambda a, b: a * b, combine=lambda a, b: a + b)
LEANING = rr.Reduction(identity=0, lift=lambda a, b: a * b, combine=lambda a, b: a * 0.75 - b)


def draw_case(seed, lengths):
    """Two inputs that broadcast in any way, a dim, and bounds that vary along some other dims."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, dim = [draw.choice([1, 2, 3]), draw.choice([1, 2, 4]), draw.choice([1, 3, 17])], seed % 4
    shape.insert(dim, size := draw.choice(lengths))

    def some(chance, along):
        return [
            along if d == dim else n if draw.random() < chance else 1 for d, n in enumerate(shape)
        ]

    inputs = [values(some(0.6, size), seed=seed + k).expand(shape) for k in range(2)]
    rows = some(0.4, 1)
    starts = torch.randint(size, rows, generator=generator)
    bounds = [starts, (torch.rand(rows, generator=generator) * (size - starts)).long() + 1]
    if draw.random() < 0.5:
        hidden = torch.rand([*rows[:dim], *rows[dim + 1 :], size], generator=generator) < 0.2
        bounds.append(hidden.argsort(stable=True).movedim(-1, dim))
    return inputs, dim, bounds


def check(backend, reduction, chained, inputs, dim, bounds):
    """In a chain, a map multiplies each slice of the first input by its row's result."""
    program, shape = program_for(reduction, *[torch.float32] * 2), inputs[0].shape
    first, (total,) = launch_of(program, inputs, [dim])
    slices = Slices(tuple(x.expand(shape).stride() for x in bounds), int(bounds[1].max()))
    chain, outputs = Chain.of(first, slices), [total]
    if chained:
        outputs.append(torch.full(shape, 77.0))
        second = Launch.over(
            program, [inputs[0], total.unsqueeze(dim).expand(shape)], outputs[1:], ()
        )
        links = (*chain.links, Link(second, (0, chain.inputs), (chain.inputs + 1,)))
        chain = Chain(chain.shape, chain.dims, links, chain.inputs, 2, (), slices)
    prepare_chain(chain, backend)([*inputs, *bounds], outputs)

    a, b, starts, lengths, *order = (x.expand(shape).movedim(dim, -1) for x in (*inputs, *bounds))
    for row in itertools.product(*map(range, total.shape)):
        at = torch.arange(lengths[row][0]) + starts[row][0]
        at = order[0][row][at] if order else at
        expected = rr.reduce(reduction, (a[row][at], b[row][at]), 0, backend="reference")
        assert_same_bits(total[row], expected, row)
        if chained:
            line = torch.full(a[row].shape, 77.0).index_put_([at], a[row][at] * expected)
            assert_same_bits(outputs[1].movedim(dim, -1)[row], line, row)


@pytest.mark.parametrize(
    ("backend", "seeds", "lengths"),
    [
        ("reference", 16, [1, 5, 40]),
        ("cpu", 4, [5, 40, 300]),
        pytest.param("cpu", 120, [1, 2, 5, 40, 300, 5000], marks=pytest.mark.slow),
        pytest.param("cuda-sim", 24, [1, 5, 13, 40, 300], marks=pytest.mark.slow),
    ],
)
def test_a_slice_has_the_bits_of_its_elements_alone(backend, seeds, lengths):
    if not next(b for b in registry.backends() if b.name == backend).available:
        pytest.skip(f"no {backend}")
    for seed in range(seeds):
        reduction = LEANING if seed % 5 == 4 else PRODUCT
        check(backend, reduction, seed % 3 == 2, *draw_case(seed, lengths))


def test_the_default_gathers_overlapping_slices_a_slab_at_a_time(monkeypatch):
    monkeypatch.setattr("reduce_runtime._runtime.defaults.slices._SLAB", 50)
    x, starts = values((1, 30, 3)).expand(20, 30, 3), torch.arange(20).view(20, 1, 1)
    check("reference", PRODUCT, True, [x, x], 1, [starts, starts % 11 + 1])

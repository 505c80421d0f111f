"""Shared by all tests."""

import functools

import pytest
import torch

from reduce_runtime._override.audit.ledger import GROUPS, with_serving
from reduce_runtime.plugin import BITS_DTYPES

HAS_OVERRIDE = hasattr(torch.library, "get_kernel")
needs_override = pytest.mark.skipif(
    not HAS_OVERRIDE, reason="this torch is too old for the override"
)


ALL_BUT_RANDOM = [group for group in GROUPS if group != "random"]


def by_stock_torch(function):
    """For what makes a test's inputs, which must be the same within an override and outside."""
    return functools.wraps(function)(functools.partial(with_serving, True, function))


def slow_except(cases, *quick):
    """Parameters of a test, all marked slow but for `quick`. A tuple holds several arguments."""
    cases = list(cases)
    assert all(case in cases for case in quick), f"not all of {quick} are cases"
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def bits(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor.view(BITS_DTYPES[tensor.element_size()])


def assert_same_bits(actual, expected, context=""):
    """For two tensors, or two tuples of them."""
    if isinstance(expected, torch.Tensor):
        actual, expected = (actual,), (expected,)
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), context
        assert torch.equal(bits(got), bits(want)), f"{context}\n{got}\n{want}"


@by_stock_torch
def values(shape, dtype=torch.float32, seed=0):
    """Seeded values whose float sums depend on the order."""
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(-(2**63), 2**63 - 1, shape, generator=generator).to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    scale = 2.0 ** torch.randint(-6, 6, shape, generator=generator)
    return (torch.randn(shape, dtype=wide, generator=generator) * scale).to(dtype)

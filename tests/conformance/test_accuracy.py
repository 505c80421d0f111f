"""The check of truth, which must notice a wrong definition that every backend would share."""

import math

import pytest
import torch

from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.run import accuracy
from reduce_conformance.run.guarded_call import Trial
from reduce_runtime._catalogue import REDUCTIONS

NAMES = [name for name in OPERATIONS if name.partition(".")[0] in REDUCTIONS]
NAMES = [name for name in NAMES if not name.endswith(("repeated", "dense"))]


def spoiled(x):
    if x.is_floating_point() or x.is_complex():
        return x * (1 + 4000 * torch.finfo(x.dtype).eps)
    return ~x


@pytest.mark.parametrize("name", NAMES)
def test_each_output_of_each_reduction_is_held_to_the_truth(name):
    for dtype in {torch.float32, torch.float64, torch.complex64} & {*OPERATIONS[name].dtypes}:
        if (name, dtype) == ("logsumexp", torch.complex64):
            continue
        trial = Trial.from_case(Case(name, dtype, "3xr9", "near-one"))
        right = trial.expected()
        assert accuracy.error(trial, right) <= 1
        for at, output in enumerate(right):
            assert accuracy.error(trial, (*right[:at], spoiled(output), *right[at + 1 :])) > 1


def test_the_error_is_a_share_of_the_contracts_bound():
    trial = Trial("sum", [torch.tensor([1.0, 2.0, -2.0, 3.0])], (0,))
    bound = (2 + 2) * 2.0**-24 * 8
    assert accuracy.error(trial, [torch.tensor(4 + bound / 4)]) == 0.25
    assert accuracy.error(trial, [torch.tensor(math.nan)]) == math.inf


def test_constant_input_must_have_no_variance_at_all():
    trial = Trial("var", [torch.full((9,), 0.1, dtype=torch.float64)], (0,))
    assert accuracy.error(trial, [torch.tensor(0.0, dtype=torch.float64)]) == 0
    assert accuracy.error(trial, [torch.tensor(1e-300, dtype=torch.float64)]) == math.inf


def test_no_bound_applies_where_a_sum_may_overflow():
    trial = Trial("sum", [torch.tensor([3e38, 3e38, -3e38])], (0,))
    assert accuracy.error(trial, trial.expected()) is None


def test_a_mean_is_held_to_its_bound_at_any_size():
    trial = Trial("mean", [torch.tensor([3e38, 3e38])], (0,))
    assert accuracy.error(trial, trial.expected()) == 0
    assert accuracy.error(trial, [torch.tensor(math.inf)]) == math.inf

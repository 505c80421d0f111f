"""The cases of operations that are made of several launches."""

import functools

import pytest
import torch

from helpers import HAS_OVERRIDE
from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case, for_each
from reduce_conformance.cases.operations import COMPOSED
from reduce_conformance.reference import ReferenceBackend
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Target, Trial
from reduce_runtime._catalogue import REDUCTIONS
from reduce_runtime._runtime import registry
from reduce_runtime.plugin import Backend


def usual(operation):
    return Case(
        operation.name, operation.dtypes[0], operation.samples.split()[0], operation.values[0]
    )


@pytest.mark.slow
def test_the_digests_pin_what_torch_computes():
    cases = [usual(x) for x in COMPOSED if x.native and (HAS_OVERRIDE or not x.overrides)]
    for case, expected in for_each(cases, lambda case: Trial.from_case(case).expected()).items():
        trial = Trial.from_case(case)
        for ours, theirs in zip(expected, trial.run(Target(None, "cpu"), expected), strict=True):
            share = 8 * torch.finfo(ours.dtype).eps + 1e-4 if ours.is_floating_point() else 0
            bound = share * theirs.nan_to_num(0, 0, 0).abs().max().item()
            assert ours.allclose(theirs, 0, bound, equal_nan=True), case.id


@pytest.mark.parametrize("method", [name for name in vars(Backend) if name.startswith("prepare_")])
def test_quick_holds_each_optional_method_to_its_default(method, monkeypatch):
    def prepare(self, *arguments):
        """Right but for the first byte of its first output."""
        right = getattr(ReferenceBackend(), method)(*arguments)

        def wrong(inputs, outputs, *more):
            right(inputs, outputs, *more)
            outputs[0].detach().as_strided([1], [1]).view(torch.uint8)[0] += 1

        return wrong

    faulty = type("Faulty", (ReferenceBackend,), {"name": method, method: prepare})()
    installed = (*registry.backends(), faulty)
    monkeypatch.setattr(registry, "_installed", functools.cache(lambda: installed))
    cases = [c for c in corpus.cases(quick=True) if c.reduction not in REDUCTIONS]
    assert any("bits" in checks.check(case, Target(method, "cpu")).failed for case in cases)

import pytest
import torch

from ascend_helpers import ATLAS_A2
from reduce_backends.ascend.sim import ModelBackend
from reduce_backends.ascend.tiling import Chip
from reduce_conformance.cases import corpus
from reduce_conformance.run.guarded_call import Trial
from reduce_runtime._runtime import registry
from reduce_runtime.cli import main


@pytest.mark.slow
def test_the_quick_corpus():
    required = [f"--require={dtype}" for dtype in ("float32", "float16", "bfloat16", "int32")]
    assert main(["conform", "--quick", "--backend", "ascend-sim", "--jobs", "1", *required]) == 0


@pytest.mark.parametrize(("chip", "drift"), [(ATLAS_A2, "up"), (Chip(1, 48 * 1024), "down")])
@pytest.mark.slow
def test_the_quick_corpus_on_other_chips(chip, drift, monkeypatch):
    backend = ModelBackend(chip, drift)
    backend.name = f"ascend-sim-{chip.cores}"
    installed = (*registry.backends(), backend)
    monkeypatch.setattr(registry, "_installed", lambda: installed)
    cases = [case for case in corpus.cases(True, limits=chip.limits) if case.dtype != torch.float64]
    assert len(cases) > 100
    for case in cases:
        Trial.from_case(case).check(backend.name)

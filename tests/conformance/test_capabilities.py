"""A backend is held to `takes_params` and `computes_offsets` if it declares them."""

import functools
import time
from dataclasses import replace

import pytest
import torch

from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.reference import ReferenceBackend, offsets
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Target
from reduce_runtime._runtime import registry

SOUND = ReferenceBackend()
QUICK = corpus.select(corpus.cases(quick=True), ["params", "offsets"])


@pytest.fixture
def failures(monkeypatch):
    """The checks that each operation fails, on the reference with some members replaced."""

    def run(cases=QUICK, threads=False, **members):
        backend = type("Faulty", (ReferenceBackend,), {"name": "faulty", **members})()
        installed = (*registry.backends(), backend)
        monkeypatch.setattr(registry, "_installed", functools.cache(lambda: installed))
        cases = [replace(case, stateful=case.stateful and threads) for case in cases]
        results = [(case, checks.check(case, Target("faulty", "cpu"))) for case in cases]
        assert results and all(result.outcome != "unsupported" for _, result in results)
        return {case.operation: set(result.failed) for case, result in results if result.failed}

    return run


def test_a_backend_that_declares_neither_is_asked_for_neither(failures):
    def prepare(self, launch):
        assert not launch.program.offset_inputs
        return lambda inputs, outputs: SOUND.prepare(launch)(inputs, outputs)

    assert not failures(prepare=prepare, takes_params=False, computes_offsets=False)


@pytest.mark.parametrize(
    ("method", "arguments", "caught_by"),
    [
        ("prepare", 2, "launch chain scan groups mask"),
        ("prepare_chain", 2, "chain"),
        ("prepare_scan", 4, "scan"),
        ("prepare_groups", 2, "groups mask"),
    ],
)
def test_a_kernel_that_ignores_params_is_caught(failures, method, arguments, caught_by):
    def prepare(self, *work):
        return lambda *args: getattr(SOUND, method)(*work)(*args[:arguments])

    expected = {f"params.{kind}": {"bits"} for kind in caught_by.split()}
    assert failures(**{method: prepare}) == expected


def test_a_kernel_that_keeps_the_last_params_is_caught(failures):
    def prepare(self, launch):
        last = list(launch.params)

        def kernel(inputs, outputs, *params):
            last[:] = params or last
            SOUND.prepare(launch)(inputs, outputs, *last)

        return kernel

    assert failures(prepare=prepare)["params.launch"] == {"bits"}


def test_a_kernel_whose_threads_share_their_params_is_caught(failures):
    def prepare(self, launch):
        shared = []

        def kernel(inputs, outputs, *params):
            shared[:] = params
            time.sleep(1e-3)
            SOUND.prepare(launch)(inputs, outputs, *shared)

        return kernel

    cases = [case for case in QUICK if case.stateful]
    assert failures(cases, threads=True, prepare=prepare) == {"params.launch": {"concurrency"}}


def test_integer_params_that_pass_through_a_float_are_caught(failures):
    def prepare(self, launch):
        kernel = SOUND.prepare(launch)
        return lambda inputs, outputs, *params: kernel(
            inputs, outputs, *map(int, map(float, params))
        )

    case = Case("params.launch", torch.int64, "3xr37", "moderate")
    assert case in corpus.cases()
    assert failures([case], prepare=prepare) == {"params.launch": {"bits"}}


@pytest.mark.parametrize(
    "wrong",
    [
        lambda shape, strides, passed: passed.flatten()[:1].expand(shape),
        lambda shape, strides, passed: torch.arange(torch.Size(shape).numel()).view(shape),
        lambda shape, strides, passed: offsets(shape, strides).int().long(),
    ],
    ids=["read from memory", "strides ignored", "32 bits"],
)
def test_wrong_offsets_are_caught(failures, wrong):
    def prepare(self, launch):
        stored = replace(launch, program=replace(launch.program, offset_inputs=()))

        def kernel(inputs, outputs, *params):
            inputs = list(inputs)
            for k in launch.program.offset_inputs:
                inputs[k] = wrong(launch.shape, launch.input_strides[k], inputs[k])
            SOUND.prepare(stored)(inputs, outputs, *params)

        return kernel

    assert failures(prepare=prepare) == {"offsets.map": {"bits"}, "offsets.chain": {"bits"}}


def test_an_offset_is_the_indices_times_the_strides():
    assert offsets((2, 1, 3), (2**40, 9, 2)).tolist() == [
        [[0, 2, 4]],
        [[2**40, 2**40 + 2, 2**40 + 4]],
    ]
    assert offsets((), ()).tolist() == 0

import contextlib
from dataclasses import replace

import pytest
import torch

import reduce_runtime as rr
from helpers import needs_override
from reduce_runtime._bench import suites
from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import Bench, WrongResult
from reduce_runtime._bench.schemas import overloads
from reduce_runtime._bench.suites.operators import WITHOUT_PEER
from reduce_runtime._catalogue import OURS, REDUCTIONS
from reduce_runtime._override.audit.ledger import GROUPS
from reduce_runtime._override.routes import routes_of
from reduce_runtime.cli import main

TINY = ["--elements", "3000", "--rounds", "1"]
SUITES = suites.find()


def bench(**settings):
    return Bench(torch.device("cpu"), None, [], rounds=1, **settings)


def test_bench_stops_at_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(OURS, "sum", lambda x, dim, right=rr.sum: right(x, dim) + x.numel())
    assert main(["bench", "--suite", "sum", *TINY]) == 1
    assert "differs from the reference" in capsys.readouterr().out


def test_a_wrong_gradient_is_not_timed():
    case = Case("double", torch.float32, "", lambda x: x + x, {"torch": lambda x: 2 * x}, [(9,)])
    assert bench().run(replace(case, backward=True)).ratio() > 0
    with pytest.raises(WrongResult):
        bench().run(replace(case, ours=lambda x: x + x.detach(), backward=True))


@pytest.mark.parametrize("together", [False, True])
def test_the_context_surrounds_our_calls_alone(together):
    inside, seen = [], set()

    @contextlib.contextmanager
    def context():
        inside.append(1)
        yield
        inside.pop()

    def call(name):
        return lambda x: seen.add((name, len(inside))) or x

    peers = {"torch": call("torch")}
    case = Case("", torch.float32, "", call("ours"), peers, [(1,)], context=context)
    bench().run(replace(case, together=together))
    assert seen == {("ours", 1), ("torch", 0)}


def test_cases_that_are_timed_together_share_their_context_and_are_each_checked():
    entries = []

    def context():
        entries.append(1)
        return contextlib.nullcontext()

    case = Case("", torch.float32, "", torch.neg, {"torch": torch.neg}, context=context)
    cases = [replace(case, shapes=[(size,)], together=True) for size in range(1, 6)]
    assert [result.case for result in bench().run_all(cases)] == cases
    assert len(entries) == 2  # to check them, and for the one round
    with pytest.raises(WrongResult, match="second"):
        list(bench().run_all([cases[0], replace(cases[1], operation="second", ours=torch.exp)]))


@needs_override
def test_every_served_operator_has_a_case():
    """A case calls the operator that it is named after. An `out=` form shares its route."""
    timed = {case.operation for case in SUITES["operators"].cases(bench())}
    families = {name.partition(".")[0] for name in timed}
    for name in filter(overloads, routes_of(set(GROUPS) - {"collectives"}).keys() - timed):
        family, _, overload = name.partition(".")
        if WITHOUT_PEER.fullmatch(name):
            assert name.startswith("_use_") or not any(x.has_kernel("CPU") for x in overloads(name))
        else:
            assert overload.endswith("out") or family.endswith("_"), name
            assert family.removesuffix("_") in families, name


@needs_override
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_torch_takes_the_arguments_of_every_operators_case():
    runner = bench()
    for case in SUITES["operators"].cases(runner):
        if not case.backward and not case.operation.startswith("fused"):
            assert case.peers["torch"](*next(runner.inputs(case))).isfinite().all(), str(case)


def test_list_and_match(capsys):
    assert main(["bench", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SUITES)
    assert main(["bench", "--list", "--suite", "sum", "--match", "int32", "--match", "rows"]) == 0
    assert capsys.readouterr().out == "sum, int32, long rows\nsum, int32, short rows\n"


def test_every_reduction_is_benchmarked_against_the_same_function():
    cases = [
        c for name in ("sum", "family", "rest") for c in SUITES[name].cases(bench(elements=3000))
    ]
    one_each = {case.operation: case for case in cases if case.dtype == torch.float32}
    assert one_each.keys() == REDUCTIONS.keys()
    for case in one_each.values():
        with rr.use_backend("reference"):
            results = case.results([torch.rand(shape) + 0.5 for shape in case.shapes])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_slow_case_misses_its_target():
    fast, slow = list(SUITES["sum"].cases(bench()))[:2]
    results = [Result(fast, {"ours": 1, "torch": 18}), Result(slow, {"ours": 2, "torch": 1})]
    mean, worst = SUITES["sum"].judge("cpu", results)
    assert (mean.met, mean.measured) == (True, pytest.approx(3))
    assert (worst.met, worst.measured, worst.case) == (False, 0.5, str(slow))


@pytest.mark.parametrize(
    ("name", "backend"), [(name, backend) for name in SUITES for backend in SUITES[name].targets]
)
def test_every_suite_meets_its_targets_when_fast_and_not_when_slow(name, backend):
    cases = list(SUITES[name].cases(bench()))

    def met(seconds):
        peers = [dict.fromkeys([*case.peers, "read", "copy"], 1) for case in cases]
        results = [Result(c, {"ours": seconds(c), **p}) for c, p in zip(cases, peers, strict=True)]
        return {verdict.met for verdict in SUITES[name].judge(backend, results)}

    assert met(lambda case: 1e-18) == {True}
    assert False in met(lambda case: 1e3 * (1 + case.bytes) ** 2)


@needs_override
@pytest.mark.slow
def test_random_draws_are_timed_only_if_they_are_distributed_as_torchs():
    cases = {c.operation: c for c in SUITES["random"].cases(bench()) if c.dtype == torch.float32}
    small = {name: replace(case, shapes=[(128, 500)]) for name, case in cases.items()}
    assert len(list(SUITES["random"].judge("cpu", list(map(bench().run, small.values()))))) == 4
    with pytest.raises(WrongResult):
        bench().run(replace(small["randn"], ours=lambda x: torch.randn_like(x) * 1.1))


@needs_override
def test_the_small_calls_run():
    results = [bench().run(case) for case in SUITES["small"].cases(bench())]
    assert len(list(SUITES["small"].judge("cpu", results))) == 4

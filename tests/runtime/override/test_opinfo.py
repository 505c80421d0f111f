"""A seeded slice of `opinfo_sweep`, faults that it must find, and the list of exact operators."""

import random

import pytest
import torch

import reduce_runtime as rr
from helpers import HAS_OVERRIDE, needs_override

if HAS_OVERRIDE:
    import opinfo_sweep as sweep

pytestmark = [needs_override, pytest.mark.filterwarnings("ignore::UserWarning")]
#: torch.nn.functional's names for what aten calls otherwise.
OTHER_NAMES = {"cross_entropy", "logsigmoid", "nll_loss", "instance_norm", "embedding", "einsum"}
OTHER_NAMES |= {"max_pool2d", "interpolate", "pad", "unfold", "gather", "index_select", "celu"}


def named(names):
    """The OpInfos of some of aten's operators."""
    return [
        op
        for op in sweep.operators().values()
        if op.name.removeprefix("nn.functional.").replace(".", "_") in names
    ]


def served():
    from reduce_runtime._override.audit.ledger import GROUPS
    from reduce_runtime._override.routes import routes_of

    return named({key.split(".")[0] for key in routes_of(GROUPS)} | OTHER_NAMES)


def some_samples(op, most):
    torch.manual_seed(0)
    found = sweep.samples(op, torch.float32)
    found = [case for case in found if all(x.numel() > 1 for x in case.tensors[:1])] or found
    return found[len(found) // (most + 1) :: len(found) // most + 1]


def one_machine():
    return dict([next(iter(sweep.MACHINES.items()))])


@pytest.mark.slow
def test_a_slice_of_the_sweep():
    names = random.Random(0).sample(sorted(sweep.operators()), 100)
    with sweep.Sweep(one_machine()) as running:
        faults = [fault for name in names for fault in running.operator(name, most=4)]
    assert not faults, "\n".join(map(str, faults))
    assert len(running.let_through) > 50
    assert all(running.counts[f"checks of {check}"] > 20 for check in sweep.CHECKS)


@pytest.mark.slow
def test_a_sample_of_each_served_operator_agrees_with_torch():
    cases = [case for op in served() for case in some_samples(op, 1)]
    with sweep.Sweep({}, checks=sweep.CLOSENESS) as running:
        faults = [fault for case in cases for fault in running.check(case)]
    assert not faults, "\n".join(map(str, faults))
    assert len(running.handle.served) > 100
    assert not running.declined


@pytest.mark.slow
def test_the_sweep_finds_what_moves_in_torchs_own_kernels():
    expected = {
        "sum": {"layout", "machine"},
        "mul": {"alone"},  # bfloat16 times int64
        "nn.functional.relu6": {"layout"},  # its gradient at NaN
    }
    with sweep.Sweep(one_machine(), options={"ops": "collectives", "strict": False}) as running:
        for name, checks in expected.items():
            assert checks <= {fault.check for fault in running.operator(name)}, name


@pytest.mark.slow
def test_the_sweep_finds_faults_planted_in_routes(monkeypatch):
    from reduce_runtime._override import routes
    from reduce_runtime._override.routes.route import Route

    planted = {
        "values": ("sin", lambda x: x.sin() * 1.01),
        "gradients": ("cos", lambda x: x.cos() + (x - x.detach()) * 0.01),
        "edits": ("atan", lambda x: x.atan().view(x.shape)),
        "no_grad": ("tanh", lambda x: x.tanh() * (1 + 2**-23 * x.requires_grad)),
    }
    for name, function in planted.values():
        monkeypatch.setitem(routes._TABLES["elementwise"], name, Route(function, True))
    with sweep.Sweep({}) as running:
        for check, (name, _) in planted.items():
            (case, *_) = sweep.stock(some_samples, sweep.operators()[name], 1)
            assert check in {fault.check for fault in running.check(case)}


@pytest.mark.slow
def test_wrong_calls_get_torchs_errors():
    def errors():
        for op, wrong in calls:
            try:
                op(wrong.input, *wrong.args, **wrong.kwargs)
                yield op.name, None
            except Exception as error:
                yield op.name, type(error), str(error)

    chosen = [op for op in served() if op.error_inputs_func]
    calls = [(op, wrong.sample_input) for op in chosen for wrong in op.error_inputs("cpu")]
    expected = list(errors())
    with rr.use_backend("reference"), rr.override(ops="all", strict=False):
        assert list(errors()) == expected
    assert len(calls) > 100


@pytest.mark.slow
def test_after_good_calls_a_strict_override_raises_torchs_types():
    def run(op, sample):
        return sweep.attempt(lambda: op(sample.input, *sample.args, **sample.kwargs))

    chosen = [op for op in served() if op.error_inputs_func]
    wrong = [(op, x.sample_input) for op in chosen for x in op.error_inputs("cpu")]
    good = [case.without_grad() for op in chosen for case in some_samples(op, 3)]
    expected = [run(*call) for call in wrong]
    with rr.use_backend("reference"), rr.override():
        for case in good:
            sweep.attempt(sweep.call, case)
        raised = [run(*call) for call in wrong]
    assert not [
        (op.name, theirs, ours)
        for (op, _), theirs, ours in zip(wrong, expected, raised, strict=True)
        if not isinstance(ours, type(theirs)) or sweep.is_refusal(ours)
    ]


def is_exact(case):
    """Whether float64 gives what float32 does: a copy, a choice, or one rounding."""
    narrow, wide = (sweep.run(case.map(to)).results for to in (torch.clone, sweep.widened))
    return not sweep.moved(narrow, [y.to(x.dtype) for x, y in zip(narrow, wide, strict=True)])


@pytest.mark.slow
def test_the_listed_operators_are_exact():
    from reduce_runtime._override.audit import exact

    # Memory that was never written, and results that depend on the dtype by definition.
    untestable = ("empty", "resize", "nextafter", "nan_to_num", "view_as_", "as_strided")
    listed = [x for x in (*exact.ALWAYS, *exact.SOMETIMES) if not any(y in x for y in untestable)]
    cases = [case.without_grad() for op in named(listed) for case in some_samples(op, 3)]
    options = {"ops": "collectives", "strict": False, "audit": True}
    with sweep.Sweep({}, options=options) as running:
        cases = [case for case in cases if not running.watched(case)[1]]
    assert not {case.name for case in cases if not is_exact(case)}
    assert len({case.name for case in cases}) > 80
    assert not all(map(is_exact, some_samples(sweep.operators()["addcmul"], 9)))


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the table is for torch 2.13")
def test_the_manual_lists_what_stays_outside():
    import census

    table = census.table(quick=True)
    assert census.TABLE.search(census.PAGE.read_text())[0] == table, "run tests/support/census.py"
    assert int(table.split()[3]) >= 590

"""The corpus holds what it promises."""

import math

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits
from reduce_conformance import reference
from reduce_conformance.cases import corpus, layouts
from reduce_conformance.cases.case import Case
from reduce_conformance.cases.operations import OPERATIONS
from reduce_conformance.cases.values import RECIPES, SPECIAL_ROWS, generate
from reduce_conformance.run.guarded_call import Target, Trial
from reduce_runtime._catalogue import DTYPES, FLOATS, REDUCTIONS
from reduce_runtime._ops.core.reduction_op import REDUCTIONS as BUILT_IN
from reduce_runtime.plugin import CONVERSIONS, Limits, Op, Type

FULL, QUICK = corpus.cases(), corpus.cases(quick=True)


def test_an_id_describes_its_case_and_quick_is_part_of_full():
    assert [Case.parse(case.id) for case in FULL] == FULL
    assert set(QUICK) < set(FULL)


def test_every_reduction_meets_every_dtype_that_it_takes():
    assert REDUCTIONS.keys() == BUILT_IN.keys()
    covered = {(case.operation, case.dtype) for case in FULL}
    for name in REDUCTIONS:
        for dtype in DTYPES:
            if (name, dtype) not in covered:
                with pytest.raises(RuntimeError):
                    Trial.from_case(Case(name, dtype, "r2")).expected()
    assert {case.operation for case in QUICK if case.dtype == torch.float32} >= REDUCTIONS.keys()


def test_quick_has_every_pattern_and_view():
    plans = set()
    for case in QUICK:
        x = torch.empty_strided(case.shape, layouts.LAYOUTS[case.layout](case.shape))
        if case.operation == "sum":
            plans.add(rr.plan(x, case.dims).pattern)
    assert plans >= {"AR", "RA", "ARA", "RAR", "ARAR", "RARAR"}
    assert {case.layout for case in QUICK} == layouts.LAYOUTS.keys() - {"far"}


def test_every_scalar_operation_and_conversion_has_a_case(monkeypatch):
    functions, evaluate = set(), reference.evaluate
    monkeypatch.setattr(reference, "evaluate", lambda f, *x: functions.add(f) or evaluate(f, *x))
    for case in corpus.select(FULL, ["scalar", "convert"]):
        Trial.from_case(case).expected()
    Trial.from_case(Case("custom.tree", torch.float32, "r2")).expected()
    found = {
        (node.op, f.nodes[node.args[-1]].type, node.type)
        for f in functions
        for node in f.nodes
        if node.args
    }
    assert {(a, b) for op, a, b in found if op is Op.CONVERT} == CONVERSIONS
    floats, integers = {Type.F32, Type.F64}, {Type.I32, Type.I64}
    operands = dict.fromkeys((Op.DIV, Op.SQRT, Op.NEG, Op.ABS), floats)
    operands |= dict.fromkeys((Op.AND, Op.OR, Op.XOR, Op.NOT), integers | {Type.BOOL})
    operands |= dict.fromkeys((Op.SHL, Op.SHR), integers)
    for op in set(Op) - {Op.ARG, Op.CONST}:
        assert {a for other, a, _ in found if other is op} >= operands.get(op, floats | integers)


def test_a_backends_limits_add_both_sides_of_each():
    limits = Limits(width=108, tile_bytes=48_000, alignment=1, boundaries=(777,))
    added = set(corpus.cases(limits=limits)) - set(FULL)
    sizes = {size for case in added for size in case.shape}
    assert sizes >= {107, 108, 109, 776, 777, 778, 11_999, 12_000, 12_001}


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_are_all_there(dtype):
    x = generate("special", dtype, SPECIAL_ROWS, 77, 0).double()
    tiny = (x != 0) & (x.abs() < torch.finfo(dtype).tiny)
    for rows in (x.isnan(), x == math.inf, x == -math.inf, (x == 0) & x.signbit(), tiny):
        assert rows.all(1).any() or rows is tiny
        assert (rows.any(1) & ~rows.all(1)).any()
    for recipe in RECIPES.keys() - {"special", "edges", "last"}:
        assert generate(recipe, dtype, 3, 1000, 0).isfinite().all()


@pytest.mark.parametrize("layout", sorted(layouts.LAYOUTS.keys() - {"far"}))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_a_layout_holds_the_values_between_guards(layout, dtype):
    (values,) = Case("sum", dtype, "2x3xr4x5", layout=layout).inputs()
    placed = layouts.place(values, layout, 0xFF, torch.device("cpu"))
    assert_same_bits(placed.tensor, values)
    assert placed.tensor.data_ptr() % 32 or layout != "unaligned"
    assert placed.stray_write(writable=False) is None
    placed.tensor[0, 0, 0, 0] = 0
    assert placed.stray_write(writable=True) is None
    assert placed.stray_write(writable=False) is not None
    placed.tensor.as_strided((), (), placed.tensor.storage_offset() - 1).zero_()
    assert placed.stray_write(writable=True) == -dtype.itemsize


@pytest.mark.parametrize("name", ["argmax", "sum", "nanmean"])
def test_the_shortcut_for_repeated_inputs_is_the_references_result(name):
    operation = OPERATIONS[f"{name}.repeated"]
    trial = Trial.from_case(Case(operation.name, operation.dtypes[0], "r7"))
    repeated = trial.inputs[0].repeat_interleave(2**16)
    assert_same_bits(trial.expected()[0], getattr(rr, name)(repeated, backend="reference"))


def test_the_shortcut_for_a_far_draw_is_what_the_whole_draw_gives():
    trial = Trial.from_case(Case("random.far", torch.uint8, "r19"))
    assert_same_bits(trial.run(Target("cpu", "cpu"), trial.expected()), trial.expected())


def test_the_reference_leaves_its_input_resizable():
    x = torch.ones(5)
    assert rr.sum(x, backend="reference") == 5
    assert x.untyped_storage().resizable()

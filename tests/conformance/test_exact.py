"""The row `exact` covers the override's list of exact operators."""

import math
import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import HAS_OVERRIDE

if not HAS_OVERRIDE:
    pytest.skip("only the override has the list", allow_module_level=True)

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.cases import corpus
from reduce_conformance.cases.operations import exact as row
from reduce_conformance.cases.values import generate
from reduce_conformance.report.results import Result, Run
from reduce_conformance.run import checks
from reduce_conformance.run.guarded_call import Target
from reduce_runtime._catalogue import FLOATS
from reduce_runtime._override.audit import exact
from stand_ins import on_stand_in

WITHOUT_A_CASE = {
    "a view, or a copy by `clone` or `_to_copy`": """
        alias as_strided detach diagonal expand expand_as narrow permute select slice slice_inverse
        split split_with_sizes unsafe_split unsafe_split_with_sizes squeeze unsqueeze t transpose
        unbind unfold view view_as view_as_complex view_as_real reshape reshape_as flatten unflatten
        chunk movedim contiguous to type_as _unsafe_view _reshape_alias _conj _neg_view _fw_primal
        _make_dual lift lift_fresh values _values indices _indices crow_indices col_indices
        ccol_indices row_indices resolve_conj resolve_neg set resize resize_as _resize_output
        _reshape_copy _lazy_clone
    """,
    "it leaves its result's values undefined": """
        empty empty_like empty_strided empty_permuted new_empty new_empty_strided
    """,
    "`fill` or `zero` of an empty tensor": """
        zeros zeros_like ones ones_like full_like new_zeros new_ones new_full _efficientzerotensor
        _new_zeros_with_same_feature_meta
    """,
    "another name for operators that have cases, or a part of one": """
        _copy_from _copy_from_and_resize item _stack native_channel_shuffle conj_physical
        _unsafe_index _unsafe_masked_index _pack_padded_sequence _is_all_true _is_any_true
        fsdp::all_gather_copy_in fsdp::split_with_sizes fsdp::chunk_cat fsdp::copy
        _cudnn_rnn_flatten_weight
    """,
    "it joins, copies or resizes the indices and values of a sparse tensor": """
        _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors sparse_coo_tensor
        sparse_compressed_tensor _sparse_compressed_tensor_with_dims _coalesced sparse_resize
        sparse_resize_and_clear resize_as_sparse copy_sparse_to_sparse _sparse_broadcast_to
    """,
    "it reads no floating value": """
        is_same_size is_set_to is_pinned is_coalesced _nnz sparse_dim dense_dim record_stream
        _has_same_storage_numel _assert_async _assert_tensor_metadata _fused_sdp_choice _pin_memory
    """,
    "it moves bytes between ranks": """
        c10d::broadcast c10d::allgather c10d::_allgather_base c10d::allgather_coalesced
        c10d::allgather_into_tensor_coalesced c10d::gather c10d::scatter c10d::alltoall
        c10d::alltoall_base c10d::send c10d::recv c10d::recv_any_source c10d::barrier
        c10d::monitored_barrier _dtensor::shard_dim_alltoall
    """,
}
CALLS = {label: call for table in row.TABLES.values() for label, call in table.items()}
CASES = corpus.select(corpus.cases(), ["exact"])


def test_each_exact_operator_has_a_case_or_a_reason_for_none():
    excused = set(" ".join(WITHOUT_A_CASE.values()).split())
    assert {label.split()[0] for label in CALLS} == {*exact.ALWAYS, *exact.SOMETIMES} - excused
    assert excused <= exact.ALWAYS


@pytest.mark.slow
def test_each_call_reaches_its_operator_in_a_form_that_the_override_trusts():
    # The routes of these two take the NaNs out of the signs, and then trust torch's kernel.
    rules = exact.SOMETIMES | dict.fromkeys(["signbit", "copysign"], lambda *a: a[-1].equal(a[-1]))

    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            family = operator.name().removeprefix("aten::").partition(".")[0].removesuffix("_")
            if rules.get(family, lambda *a, **k: True)(*args, **kwargs or {}):
                trusted.add(family.removeprefix("_foreach_"))
            return operator(*args, **kwargs or {})

    x, y = (generate("edges", torch.float16, 40, 1, k)[:, 0] for k in (0, 1))
    operands = type("Operands", (), {"x": x, "y": y, **row._operands(x, y)})
    for label, call in CALLS.items():
        trusted = set()
        with Seen():
            call(operands)
        assert label.split()[0] in trusted, label


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_values_have_every_edge_and_ties(dtype):
    edges, halfway = (c.inputs() for c in CASES if (c.operation, c.dtype) == ("exact.move", dtype))
    x, words = edges[0].double(), torch.from_numpy(bits.words(edges[0]).astype("uint64"))
    negative = words.view(torch.int64) >> (8 * dtype.itemsize - 1) != 0
    for kind in (x.isnan(), x.isinf(), x == 0, (x != 0) & (x.abs() < torch.finfo(dtype).tiny)):
        assert (kind & negative).any()
        assert (kind & ~negative).any()
    x, y = (z.double() for z in halfway)
    assert {0.5, 1.5, 2.5} <= set(x.abs().flatten().tolist())
    half_a_step = torch.finfo(dtype).eps / 4 * 2.0 ** x.frexp().exponent
    assert (y.abs() == half_a_step).any()
    assert math.gcd(len(x), 64) == 1


def test_the_cpu_has_the_recorded_digests():
    for case in corpus.select(CASES, ids=["*/bfloat16/*/edges/*"]):
        assert checks.check(case, Target("cpu", "cpu")).failed == {}


def test_the_row_does_not_pass_a_backend_that_declined_everything():
    torchs, declined = Result(CASES[0].id, "pass"), Result("sum/float32/r1", "unsupported")
    assert Run("some", "hardware", "cpu", {}, [torchs]).problem is None
    assert "nothing was checked" in Run("some", "hardware", "cpu", {}, [torchs, declined]).problem


@on_stand_in()
def test_a_sound_device_passes(device):
    backend = next(b for b in rr.backends() if (b.device_type, b.kind) == (device, "hardware"))
    for case in corpus.select(CASES, ids=["*/edges/*", "*/float32/*"]):
        result = checks.check(case, Target(backend.name, device))
        lacks = case.dtype not in backend.dtypes
        assert result.outcome == ("unsupported" if lacks else "pass"), result


@on_stand_in("cuda")
@pytest.mark.parametrize(
    ("faults", "operation", "named"),
    [
        (["div", "reciprocal"], "arithmetic", r"div\[.*also wrong: reciprocal, div in place$"),
        (["conversion"], "convert", r"_to_copy to bfloat16\[.*copy foreach$"),
        (["gather"], "move", r"gather\[[^;]*;[^;]*differ$"),
    ],
)
def test_a_planted_fault_is_named(device, faults, operation, named):
    import stand_in

    case = corpus.select(CASES, ids=[f"exact.{operation}/float32/*"])[0]
    with stand_in.misrounding(*faults):
        failed = checks.check(case, Target("cuda", device)).failed
    assert re.match(named, failed["bits"]), failed

"""What a record must know of an operator: which arguments it reads, and which it writes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from reduce_runtime._override.audit import exact
from reduce_runtime._override.operators import IMPLICIT, Operator, names
from reduce_runtime._record.values import fills_storage

#: Their results hold no values yet.
EMPTY = names("""
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided empty_quantized
    _empty_affine_quantized _empty_per_channel_affine_quantized
""")
#: torch calls it on each tensor that it has made of Python's or NumPy's data.
FROM_OUTSIDE = "lift_fresh"
#: They leave part of what they write to as it was, which may be memory that was never written.
PARTLY_WRITING = names("""
    index_put_ _index_put_impl_ put_ scatter_ index_copy_ index_fill_ masked_fill_ masked_scatter_
    fsdp::all_gather_copy_in
""")
#: These arguments say where and how a result is stored, or only hold a random key.
PLACEMENT = names("device layout pin_memory memory_format non_blocking generator")

_MOVES = names("_to_copy copy clone _pin_memory")
#: They read only the shape and dtype of their first argument.
_IGNORE_FIRST = names("""
    copy fill zero zeros_like ones_like full_like new_zeros new_ones new_full rand_like randn_like
    randint_like _foreach_copy _foreach_zero uniform normal_ bernoulli_ random exponential
    geometric log_normal cauchy _new_zeros_with_same_feature_meta
""")
#: They read memory by its layout.
_BY_LAYOUT = names("as_strided_copy as_strided_scatter _reshape_alias_copy")
#: torch's kernels leave all but the first result partly unwritten, or give a device's own there.
_ONLY_FIRST = names("""
    _embedding_bag _embedding_bag_forward_only _ctc_loss _cudnn_ctc_loss log_sigmoid_forward
    mkldnn_rnn_layer _cudnn_rnn cudnn_batch_norm nll_loss_forward nll_loss2d_forward
""")
_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor")


class Kind(NamedTuple):
    label: str
    #: Its name within `torch.ops`.
    path: str
    family: str = ""
    writes: frozenset[str] = frozenset()
    ignores: frozenset[str] = frozenset()
    #: How many of the tensors that it returns are results, if not all.
    results: int | None = None
    #: Its results depend on its inputs' values alone.
    judged: bool = True
    collective: bool = False
    draws: bool = False


def kind_of(operator: Operator) -> Kind:
    arguments, family = operator.arguments, operator.family
    writes, ignores = set(operator.written), set(operator.outs)
    if family == "fsdp::all_gather_copy_in":  # its schema does not tell
        writes.add("all_gather_output")
    if family.startswith("fsdp::"):  # they only copy
        ignores |= writes
    if family == "rrelu_with_noise":  # which only training writes
        writes, ignores = writes - {"noise"}, ignores | {"noise"}
    if not _IGNORE_FIRST.isdisjoint((family, operator.name)):
        ignores.add(arguments[0].name)
    if collective := operator.namespace in _COLLECTIVES:  # its tensors may be in flight
        writes = ignores = set(operator.types)
    return Kind(
        operator.label,
        f"{operator.namespace}.{operator.name}.{operator.overload or 'default'}",
        family,
        frozenset(writes),
        frozenset(ignores),
        1 if family in _ONLY_FIRST else None,
        not (collective or family in _BY_LAYOUT),
        collective,
        torch.Tag.nondeterministic_seeded in operator.tags,
    )


def computes(operator: Operator) -> bool:
    """Whether it may give a tensor new values itself, as an extension's composite may."""
    if operator.namespace != "aten":
        return operator.namespace not in ("reduce_runtime", "profiler", "prim", "prims")
    idle = operator.has_kernel(IMPLICIT) or operator.family in exact.WITHOUT_NEW_VALUES
    return not idle or operator.name == FROM_OUTSIDE


def moved(kind: Kind, given: dict[str, Any]) -> Tensor | None:
    """The input, if the result is that again in other memory."""
    if kind.family not in _MOVES or not isinstance(given["self"], Tensor):
        return None
    x, source = given["self"], given.get("src")
    if kind.family != "copy":
        return x if given.get("dtype") in (None, x.dtype) else None
    alike = isinstance(source, Tensor) and (source.dtype, source.shape) == (x.dtype, x.shape)
    return source if alike and fills_storage(x) else None

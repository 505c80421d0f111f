"""Counting the calls on floating tensors that are neither served nor known to be exact."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from reduce_runtime._override.audit import exact, ledger
from reduce_runtime._override.audit.ledger import RANDOM, thread
from reduce_runtime._override.dispatch import rehearsal, subnormals
from reduce_runtime._override.operators import IMPLICIT, Kernel, Operator, names, tensors_in

_RANDOM = names(
    """
    rand rand_like randn randn_like randint randint_like randperm random uniform normal
    normal_functional bernoulli binomial cauchy exponential geometric log_normal multinomial poisson
    native_dropout _fused_dropout _standard_gamma _sample_dirichlet dropout alpha_dropout
    feature_dropout feature_alpha_dropout
    """
)
#: From a CPU generator these are the same on every processor. The rest use its math library or MKL.
_PORTABLE = names("rand rand_like randint randint_like randperm random uniform")
#: Only headings for the report, searched in an operator's name. The first that matches names it.
_KINDS = {
    "optimizer": r"^_fused_(adam|sgd|adagrad)",
    "attention": r"attention|transformer_encoder",
    "convolution": r"convolution|conv(\dd|_tbc|_transpose|_depthwise|_dilated)",
    "matmul": r"m[mv](_|$)|matmul|linear_combination|_trilinear$|"
    r"^(mkldnn_)?linear|rnn|lstm|gru",
    "softmax": r"softmax|cross_entropy_loss",
    "fused norm": r"(batch|layer|group|rms|weight)_?norm|renorm|powsum",
    "cumsum": r"cum(sum|prod|max|min)",
    "scatter": r"^scatter|^index_(add|reduce|copy)|^_index_put_impl|^put_?$|"
    r"embedding_(bag|dense)|segment_reduce|bincount|hist(c|ogram)|(unfold|pad\dd)_backward|"
    r"col2im|^_coalesce$",
    "pooling": r"pool|upsample|grid_sampler",
    "distance": r"cdist|pdist|euclidean_dist",
    "loss": r"loss|kl_div|cross_entropy",
    "linear algebra": r"^_?linalg_(?!vec)|cholesky|solve|geqrf|ormqr|^_fft_",
    "collective": r"^(all_?)?reduce(_|$)|^_reduce_scatter",
    "ties": r"sort|topk|kthvalue|median|^mode|unique",
}
#: On integers these still compute in floats, saturate on some processors, or pick among ties or
#: among the values for one index.
_INEXACT_ON_INTEGERS = re.compile(
    r"(_aa|::(l(in|og)space|_int_mm|mode|kthvalue|_index_put_impl|put|index_copy|scatter)_?)\b|"
    r"median\.dim"
)
_UNKNOWN = "it is not known to give the same bits on every device"


def _family(operator: Operator) -> str:
    return operator.family.removeprefix("_foreach_")


def is_always_exact(operator: Operator) -> bool:
    family = _family(operator)
    return (
        family in exact.ALWAYS
        or (family.removesuffix("_copy") in exact.ALWAYS and family != "index_copy")
        or operator.namespace in ("reduce_runtime", "profiler")
        or family == "npu::get_npu_format"  # our Ascend backend asks it before each launch
    )


@functools.lru_cache(maxsize=512)
def kind_of(operator: Operator) -> str:
    if operator.family in _RANDOM:
        return RANDOM
    for kind, pattern in _KINDS.items():
        if re.search(pattern, operator.name):
            return kind
    tags = operator.tags
    if torch.Tag.pointwise in tags or operator.name.startswith("_foreach_"):
        return "elementwise"
    return "reduction" if getattr(torch.Tag, "reduction", None) in tags else "other"


def only_calls_others(operator: Operator) -> bool:
    """Whether its kernel for any device computes nothing itself.

    An extension's composite may well do so, since that is what a kernel with no device becomes.
    """
    if operator.namespace != "aten":
        return operator.namespace in exact.WRAPPING_NAMESPACES
    if operator.has_kernel(IMPLICIT):
        return not operator.name.startswith("fbgemm_")
    return operator.family in exact.WRAPPERS or operator.name.startswith("_foreach_")


def has_floats(*values: Any) -> bool:
    return any(
        (x.is_floating_point() or x.is_complex() or x.is_quantized) and not x.is_meta
        for x in tensors_in(values)
    )


def may_round(operator: Operator, *values: Any) -> bool:
    """Whether these arguments or results make it more than integer work, which is exact.

    Nothing is known of what an extension's operator does with its integers.
    """
    known = operator.namespace in ("aten", "c10d", *exact.WRAPPING_NAMESPACES)
    if known and not _INEXACT_ON_INTEGERS.search(operator.qualified):
        return has_floats(*values)
    return any(not x.is_meta for x in tensors_in(values))


def auditor(
    operator: Operator, above_autograd: bool, torch_kernel: Kernel, otherwise: Kernel
) -> Kernel:
    is_exact = exact.SOMETIMES.get(operator.family)
    wraps = not above_autograd and only_calls_others(operator)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if not subnormals.thread.tiny:
            subnormals.keep()
        if (
            thread.serving
            or thread.audited
            or (is_exact is not None and is_exact(*args, **kwargs))
            # An operator is composite only on a device that has no kernel for it.
            or (wraps and not operator.has_device_kernel(keyset))
        ):
            return torch_kernel(keyset, *args, **kwargs)
        kind, floating = kind_of(operator), may_round(operator, args, kwargs)
        kind = "other" if kind == RANDOM and ledger.serves_random() else kind
        if floating and kind != RANDOM and ledger.refuses(operator.label, outside=True):
            rehearsal.check_unserved(operator, args, kwargs)
            ledger.refuse(operator.label, _UNKNOWN)
        thread.audited = True
        try:
            result = torch_kernel(keyset, *args, **kwargs)
        finally:
            thread.audited = False
        if kind == RANDOM:
            _count_draw(operator, args, kwargs, tensors_in(result)[0])
        elif floating or may_round(operator, result):
            ledger.count_outside(kind, operator.label, _UNKNOWN)
        return result

    return kernel


def _count_draw(operator: Operator, args: Any, kwargs: dict[str, Any], drawn: torch.Tensor) -> None:
    if drawn.is_meta:
        return
    # Scaling to other bounds is a fused multiply-add on some processors.
    scaled = operator.family == "uniform" and args[1:] not in ((), (0,), (0, 1))
    portable = drawn.is_cpu and operator.family in _PORTABLE and not scaled
    ledger.count_outside(RANDOM, operator.label, varies=not portable)
    if drawn.is_cpu:
        ledger.count_draw(kwargs.get("generator") or torch.default_generator)

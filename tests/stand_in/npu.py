"""An Ascend 910B, after the lists of operators and derivatives in torch_npu and op-plugin."""

import functools
import warnings

import numpy as np
import torch
from torch.utils import _pytree as pytree

from stand_in import fused, operators, vendor

CHIP = {"name": "Ascend910B4", "major": None, "minor": None, "vector_core_num": 40}
#: Composites on the CPU and CUDA, to which it gives kernels.
_OWN = """
    _convolution abs abs_ add.Scalar add_.Scalar celu constant_pad_nd convolution div.Scalar
    div_.Scalar embedding index_put index_put_ isclose isfinite logsumexp mean mul.Scalar
    mul_.Scalar mv nan_to_num norm.Scalar repeat rsub.Scalar sort stack sub.Scalar sub_.Scalar sum
    binary_cross_entropy_with_logits
"""
#: These have derivatives of its own, each of which is one operator that torch lacks.
_WITH_DERIVATIVES = """
    binary_cross_entropy_with_logits cdist gather kl_div l1_loss matmul renorm
    repeat_interleave.self_int repeat_interleave.self_Tensor
"""
#: These compute at the autograd key already, so no key below it sees the call.
_ABOVE_AUTOGRAD = """
    argsort argsort.stable gru.input lstm.data lstm.input lstm_cell mish_backward one_hot
    scaled_dot_product_attention silu_backward
"""
#: Their kernels, above autograd and below it, make the calls that torch's own would.
_THROUGH_OTHERS = [torch.ops.aten.adaptive_avg_pool2d.default, torch.ops.aten.softmax.int]
_NOT_AUTOCAST = r"_?upsample.*|linalg_vecdot|rms_norm|vdot"
#: Values of aclFormat, by a tensor's rank.
_FORMATS, _ND = {4: 0, 5: 30}, 2

_npu, _aten = torch.library.Library("npu", "DEF"), operators.library


def install():
    opaque = [*_WITH_DERIVATIVES.split(), *_ABOVE_AUTOGRAD.split()]
    own = [*_OWN.split(), *opaque]
    package = vendor.install("npu", CHIP, own, ["_fused_rms_norm.*"], _NOT_AUTOCAST)
    vendor.choose_attention(fused_if=lambda query: False)
    operators.table["lstm.data"].takes_host_tensors = True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that torch's derivative is replaced
        for name in opaque:
            _add_derivative(name)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        for operator in _THROUGH_OTHERS:
            generic = functools.partial(
                operator._op_dk, torch.DispatchKey.CompositeImplicitAutograd
            )
            _aten.impl(operator, generic, key)
    _aten.impl("_to_copy", _to_copy, "PrivateUse1")
    _npu.define("get_npu_format(Tensor self) -> int")
    _npu.impl("get_npu_format", _format, "PrivateUse1")
    package.get_npu_format = lambda x: torch.ops.npu.get_npu_format(x)
    package.npu_format_cast = _cast_format
    package.npu_fusion_attention = None  # transformers imports it


def _format(x):
    return getattr(x.untyped_storage(), "npu_format", _FORMATS.get(x.ndim, _ND))


def _cast_format(x, number):
    """It only labels a copy. The elements stay where the strides say."""
    copy = x.clone()
    copy.untyped_storage().npu_format = number
    return copy


def _to_copy(x, **options):
    if options.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        raise RuntimeError("the device takes only the contiguous and the preserved format")
    converts = options.get("device") is None and options.get("layout") is None
    if converts and options.get("dtype") == torch.float64 != x.dtype:
        warnings.warn("the device has no float64, and converts to float32", stacklevel=2)
        options["dtype"] = torch.float32
    generic = torch.DispatchKey.CompositeExplicitAutograd
    return torch.ops.aten._to_copy.default._op_dk(generic, x, **options)


@operators.on_host("native_dropout")
def _dropout(x, p, train):
    """The mask has a bit for each element, and is padded to 128 bits."""
    y, mask = torch.native_dropout(x, p, train)
    if p in (0, 1) or train is False:
        return y, mask
    bits = np.pad(mask.flatten().numpy(), (0, -mask.numel() % 128))
    return y, torch.from_numpy(np.packbits(bits, bitorder="little"))


@operators.on_host("native_dropout_backward")
def _dropout_backward(grad, mask, scale):
    if scale in (0, 1):
        return grad.clone() if scale else torch.zeros_like(grad)
    bits = np.unpackbits(mask.numpy(), count=grad.numel(), bitorder="little")
    return grad * torch.from_numpy(bits).view(grad.shape) * scale


#: For each call that has a backward pass, a function of its tensors alone.
_calls = []


def _add_derivative(name):
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, base), overload or "default")
    if name in _ABOVE_AUTOGRAD.split():
        operator = functools.partial(_without_dispatch, operator)
    backward = f"npu_{name.replace('.', '_')}_backward"
    schema = f"{backward}(Tensor[] inputs, Tensor[] grads, int call) -> Tensor?[]"
    _npu.define(schema, tags=[torch.Tag.nondeterministic_seeded] * ("attention" in name))
    operators.add(f"npu::{backward}", misrounds=name != "gather")
    operators.table[f"npu::{backward}"].takes_host_tensors = True

    @operators.on_host(backward, _npu)
    def differentiate(inputs, grads, call):
        return fused.gradients(_calls[call], inputs, grads)

    def kernel(*args, **kwargs):
        leaves, structure = pytree.tree_flatten((args, kwargs))
        others = [... if isinstance(x, torch.Tensor) else x for x in leaves]
        call = functools.partial(_call, operator, structure, others)
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        return _Opaque.apply(call, getattr(torch.ops.npu, backward), *tensors)

    _aten.impl(name, kernel, "AutogradPrivateUse1")


def _without_dispatch(operator, x, *args, **kwargs):
    if x.is_cpu:  # within the backward pass's kernel
        return operator(x, *args, **kwargs)
    return operator._op_dk(torch.DispatchKey.PrivateUse1, x, *args, **kwargs)


def _call(operator, structure, others, *tensors):
    remaining = iter(tensors)
    args, kwargs = structure.unflatten([next(remaining) if x is ... else x for x in others])
    return operator(*args, **kwargs)


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, call, backward, *tensors):
        ctx.call, ctx.operator, ctx.random = call, backward, torch.npu.get_rng_state()
        ctx.save_for_backward(*tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return call(*tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, *grads):
        _calls.append(ctx.call)
        with torch.random.fork_rng(device_type="npu"):
            torch.npu.set_rng_state(ctx.random)
            return None, None, *ctx.operator(ctx.saved_tensors, grads, len(_calls) - 1)

"""Which of torch's operators the device has kernels for, and how each behaves."""

import contextlib
import ctypes
import re

import torch

from stand_in import shim

_NO_LAUNCH = re.compile(
    r"as_strided|view|view_as_(real|complex)|_reshape_alias|unfold|resize_|set_|is_set_to"
)
_WAITS = re.compile(
    r"_local_scalar_dense|nonzero|masked_select|equal|bincount|_?unique.*|_ctc_loss"
)
_HOST_TENSORS = re.compile(r"_foreach_(addc(div|mul)|copy)_?")
#: No two libraries round these alike. So a call that escapes the override shows in a digest.
_INEXACT = re.compile(
    r"(_foreach_)?((add|badd)?b?m[mv]|v?dot|(nan|cum)?sum|mean|prod|var|std|norm|linalg_vector_norm"
    r"|exp|expm1|exp2|log|log1p|log2|a?(sin|cos|tan)h?|erf|erfc|rsqrt|lerp|addcmul|addcdiv"
    r"|(sigmoid|tanh|gelu|silu|elu|softplus|mish)(_backward)?|embedding_dense_backward"
    r"|.*(softmax|conv(olution|_depthwise)|_norm|avg_pool|attention|_cell|_rnn|nll_loss).*)_?"
)
_CONVERSION = "copy_"
#: These have kernels of another kind.
_NOT_COMPUTED = (
    "empty(_strided)?|record_stream|_fused_sdp_choice|_use_cudnn.*|.*_flatten_weight"
    "|_efficientzerotensor"
)

#: By name and overload, such as "add.Tensor".
table: dict[str, shim.Operator] = {}
library = torch.library.Library("aten", "IMPL")


def _entries():
    text = (shim.TORCH.parent / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


def add_sparse_tensors():
    """Only what CUDA shares with the CPU. A sparse kernel of CUDA's own is missing, and raises."""

    def missing(*args):
        raise NotImplementedError("the stand-in has no such sparse kernel")

    library.impl("index_select", missing, "SparseCUDA")  # the override needs one to replace
    for name, entry in _entries().items():
        for layout in ("Sparse", "SparseCsr", *[""] * name.startswith("_to_sparse")):
            if re.search(rf"(?m)^    .*\b{layout}CPU, .*\b{layout}CUDA\b.*:", entry):
                shim.library.add_shared(*_identifiers(name), layout.encode())


def of_cuda():
    """The operators that have CUDA kernels, and whether each lets a 0-dim CPU tensor pass."""
    entries = _entries()
    own = {name for name, x in entries.items() if re.search(r"(?m)^    (\w+, )*CUDA\b.*:", x)}
    own |= {name for name, x in entries.items() if "ufunc_inner_loop:" in x}
    for name, entry in entries.items():
        delegate = re.search(r"(?m)^  structured_delegate: (\S+)", entry)
        if name in own or (delegate and delegate[1] in own) or name == _CONVERSION:
            yield name, "device_check: NoCheck" in entry


def _identifiers(name):
    base, _, overload = (name if "::" in name else f"aten::{name}").partition(".")
    return base.encode(), overload.encode()


def add(name, takes_host_scalars=False, misrounds=False):
    """Give the device a kernel that runs the operator's kernel from `on_host`, or the CPU's."""
    base = name.partition(".")[0]
    table[name] = shim.Operator(
        launches_nothing=bool(_NO_LAUNCH.fullmatch(base)),
        always_waits=bool(_WAITS.fullmatch(base)),
        takes_host_scalars=takes_host_scalars,
        takes_host_tensors=bool(_HOST_TENSORS.fullmatch(base)),
        misrounds=misrounds or bool(_INEXACT.fullmatch(base)),
    )
    shim.library.add_operator(*_identifiers(name), ctypes.byref(table[name]))


def on_host(name, library=library):
    """Decorates a function of CPU tensors, which then computes the device's operator."""

    def register(function):
        def kernel(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return function(*args, **kwargs)

        library.impl(name, kernel, "IPU")
        return function

    return register


def add_autocast(name, policy):
    policies = ["LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"]
    shim.library.add_autocast(*_identifiers(name), policies.index(policy))


def install(key, without=(), own=()):
    """Give the device CUDA's operators, but for those that match `without`, and its `own`."""
    left_out = re.compile("|".join([_NOT_COMPUTED, *without]))
    chosen = {name: x for name, x in of_cuda() if not left_out.fullmatch(name.partition(".")[0])}
    for name, takes_host_scalars in (dict.fromkeys(own, True) | chosen).items():
        add(name, takes_host_scalars)
    library.impl("_efficientzerotensor", torch.zeros, key)
    library.impl("record_stream", lambda tensor, stream: None, key)


@contextlib.contextmanager
def misrounding(*names):
    """The device's own "add", "mul", "div" and so on, or its "conversion", get last bits wrong."""
    families = {"copy" if name == "conversion" else name for name in names}

    def family(name):
        return name.partition(".")[0].removeprefix("_foreach_").removesuffix("_")

    if unknown := families.difference(map(family, table)):
        raise ValueError(f"the device has no kernel for {sorted(unknown)}")
    chosen = [x for name, x in table.items() if family(name) in families and not x.misrounds]
    for operator in chosen:
        operator.misrounds = True
    try:
        yield
    finally:
        for operator in chosen:
            operator.misrounds = False

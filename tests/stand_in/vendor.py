"""What torch_npu and torch_musa have in common: each makes a device of torch's PrivateUse1."""

import importlib.machinery
import re
import sys
import types
import warnings

import torch
from torch.nn.attention import SDPBackend

from stand_in import device_module, fused, operators, shim  # noqa: F401 - fused registers kernels

_NVIDIAS = r".*(cudnn|miopen).*|_scaled_dot_product.*|_(flash|efficient)_attention.*"
_everywhere = torch.library.Library("_", "IMPL")


def _module(name):
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    return module


def install(name, properties, own, without=(), not_autocast=""):
    """Make the device and `torch.<name>`, and return the package `torch_<name>`."""
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module := _module(f"torch.{name}"))
    module._lazy_init = lambda: None  # which making its generator calls
    device_module.fill(module, name, properties)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    operators.install("PrivateUse1", [_NVIDIAS, *without], ["convolution_overrideable", *own])
    operators.add("convolution_backward_overrideable")
    _autocast(re.compile(not_autocast))
    _keep_parameters()
    package = sys.modules[f"torch_{name}"] = _module(f"torch_{name}")
    package.__version__ = "stand-in"
    setattr(package, name, module)
    return package


def choose_attention(fused_if):
    def choose(query, *args, **kwargs):
        return int(SDPBackend.OVERRIDEABLE if fused_if(query) else SDPBackend.MATH)

    operators.library.impl("_fused_sdp_choice", choose, "PrivateUse1")


def _keep_parameters():
    """Both let `module.to` keep each parameter, without which tied weights would come apart."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        operators.library.impl(
            "_has_compatible_shallow_copy_type",
            lambda a, b: a.layout == b.layout and a.is_meta == b.is_meta,
            "CompositeImplicitAutograd",
        )


def _autocast(left_out):
    """Both vendors start from CUDA's lists, which torch has as macros in a header."""
    _everywhere.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    header = (shim.TORCH / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    for policy, entries in re.findall(r"#define AT_FORALL_(LOWER\w+|FP32\w*|PROMOTE)(.*)", header):
        for entry in re.findall(r" _\((.*?)\)", entries):
            if not left_out.fullmatch(name := entry.replace(", ", ".")):
                operators.add_autocast(name, policy)

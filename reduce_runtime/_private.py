"""Every private API of torch that the package uses, each looked up when it is first needed.

`_private.name` is the object. If this torch lacks it, the feature that asked fails with a message
that names the version, and nothing else does. `_private.has(name)` asks without failing.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import pkgutil
import sys
from types import FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad

#: By feature. Each is a module, a colon and an attribute within it.
PATHS = {
    # Telling plain tensors, which skip torch's dispatcher.
    "dispatch_modes": "torch:_C._len_torch_dispatch_stack",
    "transforms_active": "torch:_C._are_functorch_transforms_active",
    "current_dual_level": "torch.autograd.forward_ad:_current_level",
    "is_tracing": "torch:_C._is_tracing",
    # The quick path of a repeated call.
    "TensorGuards": "torch:_C._dynamo.guards.TensorGuards",
    "empty_strided_cpu": "torch:_C._dynamo.guards._empty_strided_cpu",
    # Tensors whose memory does not hold their values.
    "neg_view": "torch:_neg_view",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    # The torch operator.
    "check": "torch:_check",
    "DisableTorchFunction": "torch:_C.DisableTorchFunction",
    "dispatch_keys": "torch:_C._dispatch_keys",
    "DispatchKeySet": "torch:_C.DispatchKeySet",
    "ExcludeDispatchKeyGuard": "torch:_C._ExcludeDispatchKeyGuard",
    "functorch_level": "torch:_C._functorch.current_level",
    "unwrap_batched": "torch:_C._functorch._unwrap_batched",
    "add_batch_dim": "torch:_C._functorch._add_batch_dim",
    "legacy_unwrap_batched": "torch:_remove_batch_dim",
    "legacy_add_batch_dim": "torch:_add_batch_dim",
    "set_frame_strategy": "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
    "FrameStrategy": "torch:_C._dynamo.eval_frame._FrameExecStrategy",
    "FrameAction": "torch:_C._dynamo.eval_frame._FrameAction",
    "disable_dynamo": "torch:_disable_dynamo",
    "unsafe_view": "torch:ops.aten._unsafe_view.default",
    # Its derivatives.
    "BelowAutograd": "torch:_C._AutoDispatchBelowAutograd",
    "OneLevel": "torch.autograd.function:_SingleLevelFunction",
    "single_level": "torch._functorch.utils:enable_single_level_autograd_function",
    "set_forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "unpack_dual": "torch:_unpack_dual",
    # The backends.
    "extension_file": "torch:_C.__file__",
    "tensor_pointer": "torch:Tensor._cdata",
    "cuda_raw_stream": "torch:_C._cuda_getCurrentRawStream",
    "cuda_sleep": "torch.cuda:_sleep",
    # Distributed.
    "assert_async": "torch:_assert_async",
    "work_from_future": "torch:_C._distributed_c10d._create_work_from_future",
    "world": "torch.distributed.distributed_c10d:_world",
    "start_coalescing": "torch.distributed:ProcessGroup._start_coalescing",
    "end_coalescing": "torch.distributed:ProcessGroup._end_coalescing",
    "view_base": "torch:Tensor._base",
    "view_again": "torch:Tensor._view_func_unsafe",
    "new_dtensor": "torch.distributed.tensor._api:_dtensor_init_helper",
    # A map in a compiled function.
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "install_guard": "torch._dynamo.guards:install_guard",
    "CellVariable": "torch._dynamo.variables:CellVariable",
    "FunctionVariable": "torch._dynamo.variables:UserFunctionVariable",
    "GlobalStateSource": "torch._dynamo.source:GlobalStateSource",
    # The override.
    "operator_names": "torch:_C._dispatch_get_all_op_names",
    "has_kernel": "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "key_for_device": "torch:_C._dispatch_key_for_device",
    "ForceDispatchKeyGuard": "torch:_C._ForceDispatchKeyGuard",
    "find_overload": "torch:_C._get_operation_overload",
    "find_handle": "torch:_C._dispatch_find_schema_or_throw",
    "redispatch": "torch:_C._DispatchOperatorHandle.redispatch_boxed",
    "saved_factor": "torch:_C._functions.MulBackward0._saved_other",
    "script_fuses": "torch:_C._jit_texpr_fuser_enabled",
    "set_script_fuses": "torch:_C._jit_set_texpr_fuser_enabled",
    "onednn_fuses": "torch:_C._jit_llga_enabled",
    "set_onednn_fuses": "torch:_C._jit_set_llga_enabled",
    "extension_module": "torch:_C",
    "schema_of": "torch:_C._get_schema",
    "destroy_library": "torch.library:Library._destroy",
    "operator_module": "torch._ops:",
    "look_up_operator": "torch._ops:_get_packet",
    "set_grad_enabled": "torch:_C._set_grad_enabled",
    "is_alias_of": "torch:_C._is_alias_of",
    "foreach_copy": "torch:_foreach_copy_",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "decompositions": "torch._decomp:decomposition_table",
    "autograd_node": "torch:_C._current_autograd_node",
    "run_backward": "torch.autograd:_engine_run_backward",
    "eval_frame_module": "torch._dynamo.eval_frame:",
    "callback_from_stance": "torch._dynamo.eval_frame:_callback_from_stance",
    "saved_tensors_hooks": "torch:_C._autograd._top_saved_tensors_default_hooks",
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dispatch_mode_stack": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "attention_choice": "torch:_fused_sdp_choice",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "is_view": "torch:Tensor._is_view",
    "generator_pointer": "torch:Generator._cdata",
    "sparse_indices": "torch:Tensor._indices",
    "sparse_values": "torch:Tensor._values",
    "capturable_devices": "torch.optim.optimizer:_get_capturable_supported_devices",
    "swa_foreach_devices": "torch.optim.swa_utils:_get_foreach_kernels_supported_devices",
    "group_gradients": "torch.nn.utils.clip_grad:_group_tensors_by_device_and_dtype",
    # Records.
    "next_node_number": "torch:_C._autograd._get_sequence_nr",
    "join_threads": "threading:_shutdown",
    "run_exit_handlers": "atexit:_run_exitfuncs",
}


class MissingApi(NotImplementedError):
    """This torch lacks a private API that a feature needs."""


def __getattr__(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        globals()[name] = pkgutil.resolve_name(PATHS[name])
    except (ImportError, AttributeError):
        raise MissingApi(
            f"this feature of reduce-runtime needs {PATHS[name].replace(':', '.')}, which torch "
            f"{torch.__version__} lacks; install another version of either"
        ) from None
    return globals()[name]


def require(*names: str) -> None:
    for name in names:
        if name not in globals():
            __getattr__(name)


def has(*names: str) -> bool:
    try:
        require(*names)
    except MissingApi:
        return False
    return True


def place_of(name: str) -> tuple[Any, str]:
    """The module or class that holds it, and its name there, for replacing it."""
    require(name)
    module, _, path = PATHS[name].partition(":")
    owner, _, attribute = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), attribute


def in_dual_level() -> bool:
    """Whether forward-mode differentiation is on. It needs `current_dual_level`, which changes."""
    return forward_ad._current_level >= 0


def optimizer_forms(module: Any) -> list[tuple[str, Any]]:
    """In a module of `torch.optim`: the name of each `foreach` form, and the loop beside it."""
    forms = [name for name in vars(module) if name.startswith("_multi_tensor_")]
    return [(name, getattr(module, name.replace("multi", "single"))) for name in forms]


def fused_optimizer(name: str) -> tuple[Any, str, Any]:
    """An optimizer's module of `torch.optim`, the name of its fused form, and its loop."""
    module = sys.modules[f"torch.optim.{name}"]
    return module, f"_fused_{name}", getattr(module, f"_single_tensor_{name}")


def let_others_override(library: Any) -> None:
    """Older releases refuse a second Python kernel in the place of one of this library's."""
    torch.library._impls.difference_update(library._op_impls)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local` without its step in autograd."""
    return dtensor._local_tensor


def node_number(node: Any) -> int:
    """A thread numbers autograd's nodes as it makes them. A leaf's has the greatest number."""
    return node._sequence_nr()


def process_identity() -> tuple[int, ...]:
    """Which child of which child this process is, by the order in which they were made."""
    return multiprocessing.current_process()._identity


def when_initialized(device_module: Any, function: Any) -> None:
    """Call it now, or when the device is first used and before its generators get their seeds."""
    device_module._lazy_call(function)


def recompile_unless(holds: Any, name: str, value: Any) -> None:
    """Run the code that dynamo is compiling only if `holds` is true of this local variable.

    If it was made within that code, and so cannot be looked up, `holds` is given `value`. The
    closures from outside that it calls must then hold the same; dynamo checks only their code.
    """
    this = sys.modules[__name__]
    output, seen = this.Translator.current_tx().output, dict[int, Any]()
    variable = output.current_tx.symbolic_locals[name]

    def guard(source: Any, check: Any) -> None:
        def add(builder: Any, guard: Any) -> None:
            add_guard, why = builder.get_guard_manager(guard).add_lambda_guard, [f"{name} changed"]
            try:
                add_guard(check, why, None)
            except TypeError:  # older releases take no stack
                add_guard(check, why)

        this.install_guard(source.make_guard(add))

    def pin(part: Any) -> None:
        if type(part) is this.CellVariable:
            part.visit(pin, output.side_effects.load_cell(part), seen)
        elif type(part) is this.FunctionVariable and part.source:
            guard(part.source, functools.partial(_is_alike, part.fn))

    if variable.source:
        return guard(variable.source, holds)
    guard(this.GlobalStateSource(), lambda _: holds(value))
    variable.visit(pin, variable, seen)


def _is_alike(a: Any, b: Any, depth: int = 8) -> bool:
    """Whether they are one object, equal numbers, or one function's code around alike values."""

    def held(f: Any) -> list[Any]:
        cells = [cell.cell_contents for cell in f.__closure__ or ()]
        return [*cells, *(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()]

    if a is b or type(a) is not type(b) or not depth:
        return a is b
    if type(a) is not FunctionType:
        return type(a) in (int, float) and repr(a) == repr(b)
    pairs = itertools.zip_longest(held(a), held(b))
    same_code = a.__code__ is b.__code__ and a.__globals__ is b.__globals__
    return same_code and all(_is_alike(x, y, depth - 1) for x, y in pairs)


def constant_while_compiling(function: Any) -> Any:
    """All that `torch.compiler.assume_constant_result` does, but for importing dynamo."""
    function._dynamo_marked_constant = True
    return function

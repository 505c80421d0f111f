"""What a program does besides calling operators, where that bears on the report's verdicts."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import multiprocessing.spawn
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._override.audit import ledger, moves
from reduce_runtime._override.operators import Kernel

_AUTOCAST = "autocast with no dtype= picks float16 on a GPU and bfloat16 on a CPU"
_COMPILED = "the program turned it on again; compiled code uses its own order"
_GRADIENTS = "A weight's gradient is a sum over both; see accumulate_gradients."
#: The end of a word in a command. Tools such as git compute no tensors.
_RUNS_PYTHON = re.compile(r"(python[\d.]*|\.py|\.sh|torchrun|accelerate|deepspeed)['\"\s]")
#: These only read the paths that they are given. Triton gives both of them Python's.
_READS_ONLY = re.compile(r"(\S*/)?(file|([\w.-]*-)?(g?cc|[cg]\+\+|clang(\+\+)?)(-[\d.]+)?)")


def wrap(
    undo: contextlib.ExitStack,
    owner: Any,
    name: str,
    wrapper: Callable[..., Any],
    assign: Callable[[Any, str, Any], None] = setattr,
) -> None:
    """Replace a function with `wrapper`, which is given the function and then its arguments."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    @undo.callback
    def restore() -> None:
        """Under a later wrapper that is to stay, this one only passes calls on."""
        nonlocal wrapper
        if getattr(owner, name) is wrapped:
            assign(owner, name, function)
        else:
            wrapper = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731

    assign(owner, name, wrapped)


def _set_in_c_class(kind: type, name: str, value: Any) -> None:
    """`setattr` refuses such a class, so this writes to the dict behind its `__dict__`."""
    gc.get_referents(vars(kind))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def begin(undo: contextlib.ExitStack) -> None:
    wrap(undo, _private.eval_frame_module, _private.callback_from_stance.__name__, _on_compiled)
    wrap(undo, torch.autograd, _private.run_backward.__name__, _on_backward)
    wrap(undo, torch, "set_autocast_enabled", _on_autocast)
    wrap(undo, torch.autocast, "__init__", _on_new_autocast)
    wrap(undo, torch.autocast, "__enter__", _on_enter_autocast)
    wrap(undo, multiprocessing.spawn, "get_preparation_data", _on_spawn)
    wrap(undo, torch.export.ExportedProgram, "run_decompositions", _on_decomposition)
    wrap(undo, torch.Generator, "seed", _on_system_seed, _set_in_c_class)
    wrap(undo, os, "system", _on_command)
    wrap(undo, subprocess.Popen, "__init__", _on_command)


def look_at_autocast(*devices: str) -> None:
    """Where we did not see a dtype being named, the device's default may have been taken."""
    for device in filter(torch.amp.is_autocast_available, devices):
        default = torch.bfloat16 if device == "cpu" else torch.float16
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is default:
            ledger.doubt(_AUTOCAST)


def _on_compiled(callback_from_stance: Callable[..., Any], callback: Any) -> Any:
    """Each call of a compiled function asks this. Under our stance, the answer is None."""
    answer = callback_from_stance(callback)
    if callback is not None and answer is not None and not torch.compiler.is_exporting():
        ledger.count_passed_on(ledger.COMPILE, _COMPILED)
    return answer


def _on_backward(run_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ledger.depends_on_batch(_GRADIENTS)
    moves.doubt_if_regrouped(args[0])
    # With a thread for each device, a gradient's terms are added as they happen to arrive.
    with torch.autograd.set_multithreading_enabled(False):
        return run_backward(*args, **kwargs)


def _on_autocast(set_enabled: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    set_enabled(*args, **kwargs)
    if sys._getframe(2).f_globals.get("__name__") != torch.autocast.__module__:
        look_at_autocast(*args[:-1] or ["cuda"])


def _on_new_autocast(init: Callable[..., None], region: Any, *args: Any, **kwargs: Any) -> None:
    init(region, *args, **kwargs)
    region.was_given_dtype = (args[1] if args[1:] else kwargs.get("dtype")) is not None


def _on_enter_autocast(enter: Callable[..., Any], region: Any) -> Any:
    entered = enter(region)
    if not getattr(region, "was_given_dtype", False):
        look_at_autocast(region.device)
    return entered


def _on_decomposition(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    ledger.doubt("run_decompositions took a program apart, in a way that depends on the device")
    return decompose(*args, **kwargs)


def _on_system_seed(seed: Callable[..., int], generator: torch.Generator) -> int:
    ledger.doubt("seed() took a seed from the system; write manual_seed(0)")
    return seed(generator)


def _on_spawn(preparation_data: Callable[..., Any], name: str) -> Any:
    for one in ledger.active:
        if not one.follows_spawn:
            one.doubt("it spawned a process, which only `reduce-runtime run` would cover")
    return preparation_data(name)


def _on_command(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    command = next((x for x in args if not isinstance(x, subprocess.Popen)), kwargs.get("args"))
    is_tool = isinstance(command, list) and command and _READS_ONLY.fullmatch(str(command[0]))
    if not (ledger.thread.serving or is_tool) and _RUNS_PYTHON.search(str([command])):
        ledger.doubt("it started another Python program or a script, which it does not cover")
    return start(*args, **kwargs)


def batch_norm(torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        x, _, _, running_mean, _, training = args[:6]
        # Instance norm calls it with one sample, and as a rule with no running statistics.
        # `_batch_norm_with_update` always trains, and has its momentum in that place.
        if training is not False and (x.shape[:1] != (1,) or running_mean is not None):
            ledger.depends_on_batch("Batch norm in training mixes a batch's samples.")
        return otherwise(keyset, *args, **kwargs)

    return kernel


@contextlib.contextmanager
def program_code_within() -> Iterator[None]:
    """Around a call that is served above autograd while the program has hooks or modes active.

    Their code runs inside ours, where operators would go to torch's kernels unseen.
    """
    for mode in _private.dispatch_mode_stack():
        if not type(mode).__module__.startswith("torch."):
            ledger.doubt(f"the audit cannot see all that the mode {type(mode).__name__} computes")
    if (hooks := _private.saved_tensors_hooks(False)) is None:
        yield
    else:
        pack = functools.partial(ledger.with_serving, False, hooks[0])
        with torch.autograd.graph.saved_tensors_hooks(pack, hooks[1]):
            yield

"""Registering kernels for aten's operators, and taking them away again."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._C import DisableTorchFunction, _set_grad_enabled, is_grad_enabled
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only

from reduce_runtime import _registry
from reduce_runtime._override import audit
from reduce_runtime._override.spellings import COMPOSITES, SPELLINGS, UNBATCHED
from reduce_runtime._torch.frames import untraced

#: `make(operator, torch's kernel)` returns the kernel to register in its place.
Maker = Callable[[OpOverload, Any], Callable[..., Any]]


def _tally() -> defaultdict[Any, int]:
    return defaultdict(int)


@dataclass(frozen=True, eq=False)
class Counts:
    strict: bool
    audit: bool
    served: defaultdict[str, int] = field(default_factory=_tally)
    passed_on: defaultdict[tuple[str, str], int] = field(default_factory=_tally)
    outside: defaultdict[tuple[str, str], int] = field(default_factory=_tally)


class _Inside(threading.local):
    """Whether this thread is already in one of our kernels of each kind."""

    reduction = False
    audited = False


#: The overrides in force. It is replaced, never changed, so kernels read it without a lock.
active: list[Counts] = []
_inside = _Inside()
_installed: dict[Callable[..., Any], contextlib.ExitStack] = {}


def activate(wanted: list[Counts]) -> None:
    """Make these the overrides in force, with just the kernels that they need."""
    global active
    for install, needed in [
        (_install_reductions, bool(wanted)),
        (_install_audit, any(counts.audit for counts in wanted)),
    ]:
        if needed and install not in _installed:
            with contextlib.ExitStack() as undo:
                install(undo)
                _installed[install] = undo.pop_all()
        elif not needed and install in _installed:
            _installed.pop(install).close()
    active = wanted


def _devices() -> set[str]:
    """The types of device that this torch can have.

    Its own accelerator is not probed, since the program may yet set CUDA_VISIBLE_DEVICES or fork.
    Others are, so that a vendor's package registers its kernels before we do.
    """
    accelerator = torch.accelerator.current_accelerator()
    devices = {"cpu", accelerator.type} if accelerator else {"cpu"}
    others = {backend.device_type for backend in _registry.backends()} - devices
    return devices | {device for device in others if device and _backend_for(device)}


@functools.cache
def _backend_for(device: str) -> str | None:
    """Named in each call, so that what it lacks is passed on and not copied to the CPU."""
    for backend in sorted(_registry.backends(), key=lambda backend: -backend.priority):
        if backend.kind == "hardware" and backend.device_type == device and backend.available:
            return backend.name
    return None


def _keys(device: str) -> list[str]:
    """A device's dispatch key for dense tensors, and then those for the other layouts."""
    dense = torch._C._dispatch_key_for_device(device)
    layouts = ("", "Sparse", "SparseCsr", "NestedTensor", "Quantized")
    return [key for layout in layouts if torch._C._parse_dispatch_key(key := layout + dense)]


def _operators(*namespaces: str) -> Iterator[tuple[str, str, str]]:
    """The qualified name, name and overload of each operator."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in namespaces:
            yield qualified, name, overload or "default"


def _register(undo: contextlib.ExitStack, entries: list[tuple[str, str, Maker]]) -> None:
    exists = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    entries = [(qualified, key, make) for qualified, key, make in entries if exists(qualified, key)]
    # All are read first, since registering for one key changes what the others resolve to.
    originals = [torch.library.get_kernel(qualified, key) for qualified, key, _ in entries]
    libraries = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (qualified, key, make), original in zip(entries, originals, strict=True):
            namespace = qualified.partition("::")[0]
            if namespace not in libraries:
                libraries[namespace] = torch.library.Library(namespace, "IMPL")
                undo.callback(libraries[namespace]._destroy)
            operator = torch._library.utils.lookup_op(qualified)
            kernel = untraced(make(operator, original))
            libraries[namespace].impl(operator, kernel, key, with_keyset=True, allow_override=True)


def _install_reductions(undo: contextlib.ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    torch._dynamo.callback_handler.register_start_callback(_on_compile)
    undo.callback(_stop_watching)
    # The first vmap registers rules of torch's own, which would then replace ours.
    torch.vmap(torch.detach)(torch.empty(1, device="cpu"))
    devices = [_keys(device) for device in _devices()]
    entries = []
    for qualified, name, overload in _operators("aten"):
        spelling = SPELLINGS.get(name) or SPELLINGS.get(f"{name}.{overload}")
        composite = has_kernel(qualified, "CompositeImplicitAutograd")
        if spelling is None or (composite and name not in COMPOSITES):
            continue
        above, below = (_server(spelling, above) for above in (True, False))
        if name in UNBATCHED and overload == "default":
            entries.append((qualified, "FuncTorchBatched", above))
        for dense, *others in devices:
            entries.append((qualified, dense, below))
            entries += [(qualified, key, below) for key in others if has_kernel(qualified, key)]
            if composite:
                entries.append((qualified, f"Autograd{dense}", above))
    _register(undo, entries)


def _stop_watching() -> None:
    with contextlib.suppress(ValueError):  # torch.compiler.reset() has dropped it already
        torch._dynamo.callback_handler.remove_start_callback(_on_compile)


def _on_compile(*arguments: Any) -> None:
    """Reached only if the program has set a stance of its own since the override began."""
    if not torch.compiler.is_exporting():
        _pass_on(
            "torch.compile", "the program turned it on again; compiled code uses its own order"
        )


def _pass_on(name: str, why: str) -> None:
    if any(counts.strict for counts in active):
        raise _registry.BackendError(f"a strict override cannot serve {name}: {why}")
    for counts in active:
        counts.passed_on[name, why] += 1


def _server(spelling: Callable[..., Any], above_autograd: bool) -> Maker:
    def make(operator: OpOverload, original: Any) -> Callable[..., Any]:
        name = operator._opname
        outs = [argument.name for argument in operator._schema.arguments if argument.is_out]

        def serve(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            first = args[0][0] if type(args[0]) is list else args[0]
            device = "cpu" if first.is_cpu else first.device.type
            if device == "meta" or (above_autograd and is_fake(first)):
                return NotImplemented
            backend = _registry.chosen.get() or _backend_for(device)
            if backend is None:
                raise _registry.BackendError(f"no backend serves {device} tensors")
            if above_autograd and any(map(_is_wrapper, args)):
                raise NotImplementedError("a tensor subclass takes it apart")
            out = None
            if outs:
                kwargs = dict(kwargs)
                out = kwargs.pop(outs[0]) if len(outs) == 1 else tuple(map(kwargs.pop, outs))
            return spelling(*args, **kwargs, out=out, backend=backend)

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if _inside.reduction:
                return original.call_boxed(keyset, *args, **kwargs)
            # Below autograd the call is recorded already, and can take the gate's fast path.
            _inside.reduction, paused = True, not above_autograd and is_grad_enabled()
            try:
                try:
                    if paused:
                        _set_grad_enabled(False)
                    with DisableTorchFunction():
                        result = serve(args, kwargs)
                except (RuntimeError, TypeError, ValueError, IndexError) as error:
                    why = str(error).partition("\n")[0].split("(): ", 1)[-1]
                else:
                    if result is NotImplemented:
                        return original.call_boxed(keyset, *args, **kwargs)
                    for counts in active:
                        counts.served[name] += 1
                    return result
                # torch goes first, so a call that is simply wrong gets torch's own error.
                if any(counts.strict for counts in active):
                    kwargs = tree_map_only(Tensor, Tensor.clone, kwargs)
                result = original.call_boxed(keyset, *args, **kwargs)
                _pass_on(name, why)
                return result
            finally:
                _inside.reduction = False
                if paused:
                    _set_grad_enabled(True)

        return kernel

    return make


def _is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and torch._C._dispatch_keys(value).has(
        torch.DispatchKey.Python
    )


def _install_audit(undo: contextlib.ExitStack) -> None:
    entries: list[tuple[str, str, Maker]] = []
    devices = [_keys(device) for device in _devices()]
    for qualified, name, _ in _operators("aten", "c10d"):
        if audit.kind_of(name) and not has_kernel(qualified, "CompositeImplicitAutograd"):
            for dense, *others in devices:
                entries.append((qualified, dense, _auditor))
                entries += [(qualified, k, _auditor) for k in others if has_kernel(qualified, k)]
    _register(undo, entries)


def _auditor(operator: OpOverload, original: Any) -> Callable[..., Any]:
    name = operator._opname
    label = (audit.kind_of(name) or "", name)

    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        assigns = name == "_index_put_impl_" and not any(args[3:4])  # accumulate is off
        if _inside.audited or _inside.reduction or assigns:
            return original.call_boxed(keyset, *args, **kwargs)
        for counts in active:
            if counts.audit:
                counts.outside[label] += 1
        _inside.audited = True
        try:
            return original.call_boxed(keyset, *args, **kwargs)
        finally:
            _inside.audited = False

    return kernel

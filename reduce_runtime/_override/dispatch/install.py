"""Registering kernels for torch's operators, and taking them away again."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from reduce_runtime import _private
from reduce_runtime._ops.nn import attention
from reduce_runtime._override.audit import auditor, exact, moves, watch
from reduce_runtime._override.audit.ledger import (
    RANDOM,
    Ledger,
    active,
    covers_arithmetic,
    thread,
    with_serving,
)
from reduce_runtime._override.dispatch import (
    autocast,
    calling,
    device_arithmetic,
    dtensors,
    gathered_views,
    optimizers,
    serving,
    sharded_draws,
    subnormals,
)
from reduce_runtime._override.operators import BELOW_AUTOGRAD, EXPLICIT, IMPLICIT, Kernel, Operator
from reduce_runtime._override.random import generators
from reduce_runtime._override.routes import BUILT_FROM_PARTS, find, random, routes_of, sparse
from reduce_runtime._runtime import registry
from reduce_runtime._torch.operators import untraced

#: Given an operator, it yields a dispatch key and a kernel for each place where it intercepts.
Interceptor = Callable[[Operator], Iterator[tuple[str, Kernel]]]

#: torch.func takes a few operators apart at these keys, `linear` and attention among them.
_ABOVE_TRANSFORMS = ("FuncTorchDynamicLayerFrontMode", "FuncTorchVmapMode")

_lock = threading.RLock()
#: Undoes what all overrides share, and what depends on their groups.
_shared, _chosen = contextlib.ExitStack(), contextlib.ExitStack()
_settings: tuple[frozenset[str], bool] = (frozenset(), False)
#: A record's kernels lie over the overrides', so they are registered anew when those change.
_on_top, _watcher = contextlib.ExitStack(), list[Interceptor]()
_retired: list[Any] = []
#: The overrides' kernels, by operator and key, so that a record's need not go through torch.
serving_kernels: dict[tuple[str, str], Kernel] = {}


def begin(new: Ledger) -> Callable[[], None]:
    """Put an override in force, and return the function that ends it."""

    def end() -> None:
        with _lock:
            if new in active:
                subnormals.keep()
            _activate([other for other in active if other is not new])

    with _lock:
        try:
            _activate([*active, new])
            subnormals.keep()
            watch.look_at_autocast(*device_types())
        except BaseException:
            end()
            raise
    return end


def _activate(wanted: list[Ledger]) -> None:
    global _settings
    groups = frozenset(group for one in wanted for group in one.groups)
    audited = any(one.audit for one in wanted)
    if wanted and not active:
        _run_compiled_code_eagerly(_shared)
        watch.begin(_shared)
        autocast.begin(_shared)
        subnormals.begin(_shared)
    if (groups, audited) != _settings or not wanted:
        _on_top.close()
        _chosen.close()
        serving_kernels.clear()
        _settings = groups, audited
        if wanted:
            intercept(_chosen, _interceptor(groups, audited))
        if "elementwise" in groups:
            optimizers.begin(_chosen)
        if RANDOM in groups:
            generators.begin(_chosen, device_types())
            sharded_draws.begin(_chosen)
            watch.wrap(_chosen, attention, "stored_dropout", random.attention_dropout)
        if "collectives" in groups:
            _follow_coalescing(_chosen)
        if groups & {"attention", "matmul"}:
            # In inference, nn.MultiheadAttention and nn.TransformerEncoder have a fused path.
            mha = torch.backends.mha
            _chosen.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        put_on_top(*_watcher)
    if not wanted:
        _shared.close()
    active[:] = wanted


def put_on_top(*watcher: Interceptor) -> None:
    """Let one interceptor, or none, see calls before the overrides do."""
    places: list[tuple[str, str]] = []

    def kernels(operator: Operator) -> Iterator[tuple[str, Kernel]]:
        for key, kernel in watcher[0](operator):
            places.append((operator.qualified, key))
            yield key, kernel

    def retire() -> None:
        """This happens in mid-run, when another thread may be about to enter one of them."""
        _retired.clear()
        for place in places:
            with contextlib.suppress(RuntimeError):  # its library is gone
                _retired.append(torch.library.get_kernel(*place))

    with _lock:
        _on_top.close()
        _watcher[:] = watcher
        if watcher:
            intercept(_on_top, kernels)
            _on_top.callback(retire)


def _run_compiled_code_eagerly(undo: contextlib.ExitStack) -> None:
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # TorchScript's fused kernels would bypass us too, so the program may not turn them on again.
    for fuses, set_fuses in (
        (_private.script_fuses, _private.set_script_fuses),
        (_private.onednn_fuses, _private.set_onednn_fuses),
    ):
        if fuses():
            undo.callback(set_fuses, True)
            set_fuses(False)
        watch.wrap(undo, _private.extension_module, set_fuses.__name__, lambda *_: None)


def _follow_coalescing(undo: contextlib.ExitStack) -> None:
    from reduce_runtime.distributed._override import end_coalescing, start_coalescing

    watch.wrap(undo, *_private.place_of("start_coalescing"), start_coalescing)
    end = functools.partial(with_serving, True, end_coalescing)
    watch.wrap(undo, *_private.place_of("end_coalescing"), end)


def device_types() -> set[str]:
    """The devices that this torch can have.

    Its own accelerator is not probed, since the program may yet set CUDA_VISIBLE_DEVICES or fork.
    Others are, so that a vendor's package registers its kernels before we do.
    """
    accelerator = torch.accelerator.current_accelerator()
    devices = {"cpu", accelerator.type} if accelerator else {"cpu"}
    others = {backend.device_type for backend in registry.backends()} - devices
    return devices | {device for device in others if device and calling.backend_for(device)}


def device_keys() -> list[str]:
    return list(map(_private.key_for_device, device_types()))


def _interceptor(groups: frozenset[str], audited: bool) -> Interceptor:
    routes = routes_of(groups)
    from_parts = {name for group in groups for name in BUILT_FROM_PARTS.get(group, ())}
    devices = device_keys()
    # With all groups, a device takes a call apart and differentiates it as the CPU does.
    like_cpu = [device for device in devices if device != "CPU" and covers_arithmetic(groups)]
    casting = {
        device: f"Autocast{_private.key_for_device(device)}"
        for device in filter(torch.amp.is_autocast_available, device_types())
    }
    cards = [device for device in casting if device != "cpu"]
    above_autograd = [f"Autograd{device}" for device in devices]
    # Only a thread itself can change its floating-point mode. One that is older than the override
    # must do so at its first call, even of an operator that otherwise needs no kernel of ours.
    guarded = exact.READS_VALUES if audited and len(sys._current_frames()) > 1 else frozenset()

    def kernels(operator: Operator) -> Iterator[tuple[str, Kernel]]:
        if audited or "elementwise" in groups:
            yield from device_arithmetic.kernels(operator, devices)
        composite = operator.has_kernel(IMPLICIT)
        # Where a device has a kernel for a composite, autograd no longer takes the call apart.
        fused = [
            above
            for device, above in zip(devices, above_autograd, strict=True)
            if composite and (operator.has_kernel(device) or operator.has_kernel(above))
        ]
        vendors = like_cpu if operator.namespace == "aten" else []
        derivatives = [f"Autograd{device}" for device in vendors]
        replaced = [key for key in derivatives if key in fused or operator.has_kernel(key)]
        #: For each key, functions from torch's kernel and the next in line to a kernel.
        layers: dict[str, list[Callable[[Kernel, Kernel], Kernel]]] = {key: [] for key in replaced}
        draws = RANDOM in groups and operator.family in random.BUILT_FROM_PARTS
        for group, route in find(routes, operator):
            draws |= group == RANDOM and not route.by_shard
            # Another overload of a composite, such as max(x, y), may mean something else.
            if composite and not (route.above_autograd or route.by_shard):
                continue
            keys = [BELOW_AUTOGRAD]
            if not (operator.outs or operator.in_place) or composite:
                keys += above_autograd * route.above_autograd
                if route.above_vmap and not operator.outs:
                    keys += ["FuncTorchBatched", *filter(operator.has_kernel, _ABOVE_TRANSFORMS)]
            for key in keys:
                layer = functools.partial(serving.server, operator, route, key != BELOW_AUTOGRAD)
                layers.setdefault(key, []).append(layer)
            for key in above_autograd if route.around and not operator.outs else ():
                layers.setdefault(key, []).append(functools.partial(_around, route.around))
            if not route.by_shard and operator.namespace == "aten" and not composite:
                layers["Python"] = [functools.partial(dtensors.server, operator, route)]
        if draws and "Tensor" in operator.types.values():
            layers["Python"] = [functools.partial(sharded_draws.server, operator)]
        if RANDOM in groups and operator.qualified == "aten::any":
            layers.setdefault("Python", [sharded_draws.agreeing])
        if (audited or RANDOM in groups) and operator.writes and operator.namespace == "aten":
            layers.setdefault("Python", []).insert(
                0, functools.partial(gathered_views.writing_back, operator)
            )
        if (audited or RANDOM in groups) and operator.label in gathered_views.VIEWS:
            layers["Python"] = [functools.partial(gathered_views.noting, operator)]
        parts = "elementwise" in groups and operator.name.startswith("_foreach_")
        if any(map(operator.has_kernel, vendors)) and not operator.has_kernel("CPU"):
            parts = auditor.only_calls_others(operator)
        parts = (parts and not auditor.is_always_exact(operator)) or operator.family in from_parts
        if parts and (composite or operator.has_kernel(EXPLICIT)):
            for key in (BELOW_AUTOGRAD, *fused):
                layers.setdefault(key, []).append(functools.partial(_from_parts, operator))
        elif audited and not auditor.is_always_exact(operator):
            opaque = composite and not auditor.only_calls_others(operator)
            above = above_autograd if opaque else filter(operator.has_kernel, fused)
            for key in (BELOW_AUTOGRAD, *[key for key in above if key not in replaced]):
                layer = functools.partial(auditor.auditor, operator, key != BELOW_AUTOGRAD)
                layers.setdefault(key, []).append(layer)
        if operator.qualified == "aten::index_select" and "scatter" in groups:
            for key in filter(operator.has_kernel, [f"Sparse{device}" for device in devices]):
                layers[key] = [functools.partial(serving.server, operator, sparse.SELECT, False)]
        if audited and operator.qualified in moves.OPERATORS:
            for key in above_autograd:
                layers.setdefault(key, []).insert(0, moves.noting)
        if operator.family in guarded:
            layers.setdefault(BELOW_AUTOGRAD, []).append(subnormals.guard)
        if audited and cards and autocast.changes_dtypes(operator):
            layer = functools.partial(autocast.on_the_host, operator, cards)
            may_end_above = composite or "AutogradCPU" in layers
            for key in (BELOW_AUTOGRAD, *["AutogradCPU"] * may_end_above):
                layers.setdefault(key, []).insert(0, layer)
        for key, line in layers.items():
            if operator.name in ("batch_norm", "native_batch_norm", "_batch_norm_with_update"):
                line.insert(0, watch.batch_norm)
            if key.startswith("FuncTorch"):
                line.insert(0, functools.partial(autocast.above_vmap, operator, casting))
            kernel = torch_kernel = operator.torch_kernel("AutogradCPU" if key in replaced else key)
            for make in reversed(line):
                kernel = make(torch_kernel, kernel)
            serving_kernels[operator.qualified, key] = kernel
            yield key, kernel
        for device, key in casting.items():
            if casts := autocast.kernel_for(operator, device, key):
                yield key, casts

    return kernels


def _around(function: Any, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        return function(functools.partial(otherwise, keyset), *args, **kwargs)

    return kernel


def _from_parts(operator: Operator, torch_kernel: Kernel, otherwise: Kernel) -> Kernel:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        if thread.serving:
            return torch_kernel(keyset, *args, **kwargs)
        return operator.run_generic(*args, **kwargs)

    return kernel


def intercept(undo: contextlib.ExitStack, interceptor: Interceptor) -> None:
    """Register kernels for every operator, and for those that are defined later."""
    seen: set[str] = set()
    libraries: dict[str, torch.library.Library] = {}
    module, look_up = _private.operator_module, _private.look_up_operator

    def register_new() -> None:
        with _lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            new = [name for name in _private.operator_names() if name not in seen]
            seen.update(new)
            for operator in map(Operator, new):
                if operator.namespace != "aten" and not operator.is_defined:
                    seen.remove(operator.qualified)
                    continue
                # All are made first, since registering for one key changes what others resolve to.
                for key, kernel in list(interceptor(operator)):
                    library_for(operator.namespace).impl(
                        operator.qualified, untraced(kernel), key, with_keyset=True,
                        allow_override=True,
                    )  # fmt: skip
            # A new operator's owner may not have registered all of its own kernels yet.
            for namespace in libraries.keys() - {"aten"}:
                _private.let_others_override(libraries[namespace])

    def library_for(namespace: str) -> torch.library.Library:
        if namespace not in libraries:
            libraries[namespace] = torch.library.Library(namespace, "IMPL")
            undo.callback(_private.destroy_library, libraries[namespace])
        return libraries[namespace]

    def look_up_and_register(name: str, *args: Any) -> Any:
        """torch.ops calls this for an operator's first use, also that of a compiled extension."""
        packet, overloads = inner(name, *args)
        if packet is not None and not seen.issuperset(f"{name}.{x}".rstrip(".") for x in overloads):
            register_new()
        return packet, overloads

    # The first vmap registers rules of torch's own, which would then replace ours.
    torch.vmap(torch.detach)(torch.empty(1, device="cpu"))
    register_new()
    inner = getattr(module, look_up.__name__)
    setattr(module, look_up.__name__, look_up_and_register)
    undo.callback(setattr, module, look_up.__name__, inner)

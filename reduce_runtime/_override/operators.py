"""One overload of a torch operator: what it writes, and how to reach torch's kernel for it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reduce_runtime import _private

#: A kernel takes the call's set of dispatch keys, and then the operator's arguments.
Kernel = Callable[..., Any]

#: Every call passes this dispatch key just before its device's kernel, whatever its device and
#: layout, and whenever that kernel was registered.
BELOW_AUTOGRAD = "BackendSelect"
#: torch's kernels for any device. It differentiates the first kind through the calls that it makes.
IMPLICIT, EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
NUMBERS = frozenset([float, int, bool, complex])

_NEVER_SAVED = (BELOW_AUTOGRAD, "CUDA", "PrivateUse1")
_BACKEND_SELECT, _CPU = torch.DispatchKey.BackendSelect, torch.device("cpu")


class Operator:
    """There are thousands, and few are ever called, so all but the names is looked up on demand."""

    def __init__(self, qualified: str) -> None:
        self.qualified = qualified
        self.namespace, _, rest = qualified.partition("::")
        self.name, _, self.overload = rest.partition(".")
        self._schema_name = f"{self.namespace}::{self.name}", self.overload
        self.in_place = self.name.endswith("_") and not self.name.endswith("__")
        #: The name that its functional, in-place and `out=` forms share.
        self.family = self.name.removesuffix("_") if self.in_place else self.name
        if self.namespace != "aten":
            self.family = f"{self.namespace}::{self.family}"
        #: Its name in reports.
        self.label = self.name if self.namespace in ("aten", "c10d") else qualified.split(".")[0]

    @functools.cached_property
    def _overload(self) -> Any:
        """Its function, its function for a given dispatch key, and its tags."""
        return _private.find_overload(*self._schema_name)

    @property
    def tags(self) -> list[torch.Tag]:
        return self._overload[2]

    @functools.cached_property
    def arguments(self) -> list[Any]:
        return _private.schema_of(*self._schema_name).arguments

    @property
    def is_defined(self) -> bool:
        """A kernel can be registered before its operator is defined, and can outlive it."""
        try:
            return self.arguments is not None
        except RuntimeError:
            return False

    @functools.cached_property
    def outs(self) -> list[str]:
        return [argument.name for argument in self.arguments if argument.is_out]

    @functools.cached_property
    def writes(self) -> bool:
        return self.in_place or bool(self.outs)

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """Each argument's type, by its name."""
        return {argument.name: str(argument.real_type) for argument in self.arguments}

    @functools.cached_property
    def written(self) -> frozenset[str]:
        """The arguments that it writes. The norms' schemas omit their running statistics."""
        declared = {x.name for x in self.arguments if x.alias_info and x.alias_info.is_write}
        omitted = () if "backward" in self.family else ("running_mean", "running_var")
        return frozenset(declared.union(omitted))

    def by_name(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments, with the positional ones first."""
        return dict(zip(self.types, args, strict=False), **kwargs)

    def has_kernel(self, key: str) -> bool:
        return _private.has_kernel(self.qualified, key)

    def has_device_kernel(self, keyset: Any) -> bool:
        return self.has_kernel(_device_key(keyset.raw_repr()))

    def run_generic(self, *args: Any, **kwargs: Any) -> Any:
        """Run torch's kernel for any device, even where the device has one of its own."""
        key = getattr(torch.DispatchKey, IMPLICIT if self.has_kernel(IMPLICIT) else EXPLICIT)
        return self._overload[1](key, *args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call it through the dispatcher, with arguments as a kernel gets them."""
        numbers = [at for at in self._operands if type(args[at]) in NUMBERS]
        wrapped = [_wrapped(x)[0] if at in numbers else x for at, x in enumerate(args)]
        return self._overload[0](*wrapped, **kwargs)

    def torch_kernel(self, key: str) -> Kernel:
        """What a call would run at this key without us. Ask before registering any of ours."""
        registered = None
        if key != BELOW_AUTOGRAD or self.has_kernel(key):
            registered = torch.library.get_kernel(self.qualified, key)

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            for at in self._operands:
                if type(number := args[at]) in NUMBERS:
                    wrapped = _wrapped(number)
                    result = kernel(keyset, *args[:at], wrapped[0], *args[at + 1 :], **kwargs)
                    if key in _NEVER_SAVED:  # higher up, autograd may have saved it
                        _SPARE[type(number)].append(wrapped)
                    return result
            if registered is None:
                return self._redispatch(_keys_below(keyset.raw_repr()), *args, **kwargs)
            return registered.call_boxed(keyset, *args, **kwargs)

        return kernel

    @functools.cached_property
    def _redispatch(self) -> Kernel:
        return _private.redispatch.__get__(_private.find_handle(*self._schema_name))

    @functools.cached_property
    def _operands(self) -> list[int]:
        positional = [argument for argument in self.arguments if not argument.kwarg_only]
        return [at for at, argument in enumerate(positional) if str(argument.type) == "Tensor"]

    def may_draw(self, args: Any) -> bool:
        """Whether a call may draw random numbers. Attention does only for its dropout."""
        if self.name == "scaled_dot_product_attention":
            return any(args[4:5])
        return torch.Tag.nondeterministic_seeded in self.tags

    def keeping_random_state(self, args: Any) -> contextlib.AbstractContextManager[Any]:
        # Restoring the generator would also take back what other threads have drawn meanwhile.
        if not self.may_draw(args):
            return contextlib.nullcontext()
        device = device_of(args, {})
        devices = [] if device.type == "cpu" else [device]
        return torch.random.fork_rng(devices, device_type=device.type if devices else "cuda")


@functools.cache
def _keys_below(keyset: int) -> Any:
    return _private.DispatchKeySet.from_raw_repr(keyset).remove(_BACKEND_SELECT)


@functools.cache
def _device_key(keyset: int) -> str:
    return _keys_below(keyset).highestPriorityTypeId().name


def names(*texts: str) -> frozenset[str]:
    """The words of some texts, which is the most compact way to list operators."""
    return frozenset(" ".join(texts).split())


def tensors_in(*values: Any) -> list[Tensor]:
    tensors = []
    for x in values:
        if isinstance(x, Tensor):
            tensors.append(x)
        elif isinstance(x, (list, tuple, dict)):
            tensors += tensors_in(*(x.values() if isinstance(x, dict) else x))
    return tensors


def device_of(args: Any, kwargs: dict[str, Any]) -> torch.device:
    """A call on another device may have CPU tensors among its arguments, but not the reverse."""
    devices = [x.device for x in tensors_in(*args, *kwargs.values()) if not x.is_cpu]
    return devices[0] if devices else kwargs.get("device") or _CPU


def _wrapped_models() -> dict[type, Any]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
    ):
        x = torch.ones(1, dtype=torch.float32, device="cpu", requires_grad=True)
        return {kind: _private.saved_factor.__get__((x * kind(1)).grad_fn) for kind in NUMBERS}


_WRAPPED = _wrapped_models()
#: For each type of number, what `_wrapped` has made and no call is using.
_SPARE: dict[type, list[tuple[Tensor, np.ndarray]]] = {kind: [] for kind in NUMBERS}


def _wrapped(number: Any) -> tuple[Tensor, np.ndarray]:
    """The tensor that torch makes of the 0.1 in `x * 0.1`, which promotes as a number does.

    A Python kernel receives it as a number, and torch's kernels refuse to take that back. Only
    autograd ever shows such a tensor to Python, so this copies one that it saved. Its memory comes
    with it, as an array through which the next call can give it another value.
    """
    try:
        wrapped = _SPARE[type(number)].pop()
    except IndexError:
        model, memory = _WRAPPED[type(number)], np.zeros((), type(number))
        keys = map(_private.DispatchKeySet, (torch.DispatchKey.Undefined, torch.DispatchKey.Python))
        # A fake tensor's mode would otherwise take even these calls.
        with torch.inference_mode(False), _private.ForceDispatchKeyGuard(*keys):
            wrapped = model.data.set_(torch.from_numpy(memory)), memory
    wrapped[1][()] = number
    return wrapped

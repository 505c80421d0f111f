"""The cards' own backends, less the compiler and the driver.

Their host code plans every launch. Where it would start a kernel, that is counted. Then either the
emulator runs that very kernel, or the CPU backend is given the same work when the call returns.
"""

import contextlib
import dataclasses
import functools
import threading
import types

import torch

from reduce_backends.common.launcher import Entry
from reduce_runtime._runtime import registry
from reduce_runtime.plugin import Program
from stand_in import counts, graphs, shim

_CPU = torch.device("cpu")
_KEYS = torch._C.DispatchKeySet
_ONLY_CPU = _KEYS(torch.DispatchKey.CPU)
_NO_AUTOGRAD = functools.reduce(
    _KEYS.add,
    [torch.DispatchKey.AutogradFunctionality, torch.DispatchKey.AutocastCPU],
    _KEYS(torch.DispatchKey.ADInplaceOrView),
)

emulates = False


class _Thread(threading.local):
    #: The kernels that the innermost running call has started, each as a function that emulates it.
    started = None
    #: The name of that call's programs.
    name = ""


_thread = _Thread()


def install(device, emulate):
    global emulates
    emulates = emulate
    for backend in registry.backends():
        if backend.device_type == device and backend.kind == "hardware":
            backend._path = f"stand_in.{device}_backend:Backend"


def compile():
    """In place of the compiler."""
    counts.compiled.append(_thread.name)


def start(emulate):
    """In place of the driver's launch."""
    assert _thread.started is not None, "a kernel came from no `prepare...` or `recipe` method"
    counts.launched[_thread.name] += 1
    _thread.started.append(emulate)


@contextlib.contextmanager
def _unseen():
    """No mode, autograd or override sees the calls of torch within."""
    with torch._C._ForceDispatchKeyGuard(_ONLY_CPU, _NO_AUTOGRAD), torch._C.DisableTorchFunction():
        yield


def _on_host(x):
    """Work or operands, with the CPU for the device. Tensors keep their memory."""
    if isinstance(x, torch.device):
        return _CPU
    if isinstance(x, torch.Tensor):
        theirs = x.untyped_storage()
        ours = torch._C._construct_storage_from_data_pointer(
            theirs.data_ptr(), _CPU, theirs.nbytes()
        )
        twin = torch.empty(0, dtype=x.dtype).set_(ours, x.storage_offset(), x.shape, x.stride())
        twin.kept_alive = theirs
        return twin
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))(map(_on_host, x))
    if dataclasses.is_dataclass(x) and not isinstance(x, Program):
        fields = [field.name for field in dataclasses.fields(x) if field.init]
        return dataclasses.replace(x, **{name: _on_host(getattr(x, name)) for name in fields})
    return x


def _name(work):
    if hasattr(work, "links"):
        return "+".join(_name(link) for link in work.links)
    return getattr(work, "launch", work).program.name


def _computing(prepare, method, work):
    """A kernel that runs the one from `prepare()`, and computes what that has started.

    If that is composed of other kernels, these compute their own parts.
    """
    name = _thread.name = _name(work[0])
    planned = prepare()
    on_cpu = functools.cache(lambda: getattr(registry.find("cpu"), method)(*_on_host(work)))

    def kernel(*operands):
        outer, started = (_thread.started, _thread.name), []
        _thread.started, _thread.name = started, name
        try:
            planned(*operands)
        finally:
            _thread.started, _thread.name = outer
        if not started or not (shim.state.computes or _writes_no_floats(operands[1])):
            return
        with _unseen():
            twins = _on_host(operands)

        def compute():
            with _unseen():
                if not emulates:
                    return on_cpu()(*twins)
                for emulate in started:
                    emulate()

        if graphs.current:
            graphs.current.add(compute)
        compute()

    return kernel


def _writes_no_floats(outputs):
    return not any(x.is_floating_point() for x in outputs)


def computed(backend):
    """A class decorator, for every method that returns a kernel."""

    def preparing(name, method):
        @functools.wraps(method)
        def prepare(self, *work):
            return _computing(lambda: method(self, *work), name, work)

        return prepare

    def recipe(self, chain, plan=backend.recipe):
        steps = plan(self, chain)
        return steps and (_from_recipe, chain, *steps)

    def allocate(self, *args, allocate=backend.allocate):
        scratch = allocate(self, *args)
        if emulates:  # the emulator runs only after the call has dropped its scratch
            _thread.started.append(lambda kept=scratch: None)
        return scratch

    def unsupported(self, *args, unsupported=backend.unsupported):
        with counts.setting("computes", True):  # it may run a self-test, whose verdict is kept
            return unsupported(self, *args)

    for name in dir(backend):
        if name.startswith("prepare"):
            setattr(backend, name, preparing(name, getattr(backend, name)))
    backend.recipe, backend.allocate, backend.unsupported = recipe, allocate, unsupported
    return backend


def _from_recipe(chain, finish, *arguments):
    return _computing(lambda: finish(*arguments), "prepare_chain", (chain,))


class Built:
    """For MUSA and Ascend: a backend whose SDK's compiler is replaced by `emulate`."""

    compiler = types.SimpleNamespace(version="none")

    def probe(self):
        return None

    def load(self, sources, device):
        compile()
        built = functools.cache(lambda: self.emulator.load(sources, _CPU))

        def launch(arguments, grid, stream):
            start(lambda: self.emulate(Entry(self.name, built(), grid), arguments))

        return types.SimpleNamespace(reduce_launch=launch)

"""Running tests on the stand-in devices of tests/stand_in.

A device must be installed before torch is imported, so each has a process of its own. That process
starts at the device's first test, and serves all the others.
"""

import ast
import atexit
import functools
import inspect
import pickle
import socket
import subprocess
import sys
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch

from reduce_backends.common.toolchain import host_compiler

DEVICES = ("cuda", "npu", "musa")
RUN = Path(__file__).parents[1] / "stand_in/run.py"

needs_stand_in = pytest.mark.skipif(
    sys.platform != "linux"
    or torch.__version__ < "2.13"
    or torch.backends.cuda.is_built()
    or not host_compiler(),
    reason="the stand-in needs Linux, a CPU build of torch 2.13 or later, and a C++ compiler",
)


def command(device, *arguments, emulate=False):
    """For a program that needs a fresh process: a script or `-m MODULE`, and its arguments."""
    return [sys.executable, RUN, "--device", device, *["--emulate"] * emulate, *arguments]


def call(device, function, /, *args, emulate=False, **kwargs):
    """Call a function of a test file's top level in the device's process.

    Arguments and results are pickled, and can hold no tensor of the device.
    """
    key, where = (device, emulate), (inspect.getfile(function), function.__name__)
    if key not in _processes:
        _processes[key] = _start(device, emulate)
    try:
        _processes[key][1].send_bytes(pickle.dumps((*where, args, kwargs)))
        failed, result = _processes[key][1].recv()
    except BaseException:  # it has crashed, or is in the middle of the call
        _stop(key)
        raise
    if failed:
        pytest.fail(f"on the {device} stand-in:\n{result}", pytrace=False)
    return result


def on_stand_in(*devices, emulate=False):
    """Decorates a test, whose body then runs on each of these devices, or on all.

    Its argument `device` is the device's type. The others come from `parametrize`, or from
    fixtures that can be pickled. The body can `import stand_in`, and must undo what it changes.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            call(kwargs["device"], body, emulate=emulate, **kwargs)

        on_each = pytest.mark.parametrize("device", devices or DEVICES)
        return pytest.mark.slow(needs_stand_in(on_each(test)))

    return decorate


_processes = {}


def _start(device, emulate):
    ours, theirs = socket.socketpair()
    with theirs:
        arguments = command(device, __file__, str(theirs.fileno()), emulate=emulate)
        child = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return child, Connection(ours.detach())


def _stop(key):
    child, connection = _processes.pop(key)
    connection.close()
    child.kill()
    child.wait()


@atexit.register
def _stop_all():
    for key in list(_processes):
        _stop(key)


@functools.cache
def _module(path):
    """The file's code, with pytest's messages for its assertions."""
    from _pytest.assertion.rewrite import rewrite_asserts

    source, module = Path(path).read_bytes(), types.ModuleType(f"_{Path(path).stem}")
    rewrite_asserts(tree := ast.parse(source), source, path)
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(tree, path, "exec"), vars(module))
    return module


def _serve(connection):
    while True:
        try:
            path, name, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            reply = pickle.dumps(
                (False, inspect.unwrap(getattr(_module(path), name))(*args, **kwargs))
            )
        except (Exception, pytest.fail.Exception):
            reply = pickle.dumps((True, traceback.format_exc()))
        connection.send_bytes(reply)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))

"""The `musa` backend against stand-ins for mcc, libmusart and torch_musa.

The stand-in mcc passes its command line on to the host's compiler, and its libmusart is the
emulator, so the kernels really run. CPU tensors stand in for the card's.
"""

import contextlib
import ctypes
import shlex
import sys
import types
from dataclasses import replace

import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from musa_helpers import SUM
from reduce_backends.common.toolchain import host_compiler
from reduce_backends.musa import reduce_runtime_backends
from reduce_backends.musa.backend import MusaBackend
from reduce_backends.musa.sim import EmulatorBackend, Stream
from reduce_runtime import _cache
from reduce_runtime._runtime import registry
from reduce_runtime.plugin import Launch, Unsupported

MCC = """#!/bin/sh
home=$(dirname "$0")/..
[ "$1" = --version ] && exec echo "mcc version 4.2.0"
printf '%s\\n' "$@" > "$home/arguments"
for argument; do
  shift
  case $argument in
    musa) set -- "$@" c++ ;;
    -O2 | --offload-arch=*) ;;
    *) set -- "$@" "$argument" ;;
  esac
done
exec {compiler} "$@"
"""


class TorchMusa(types.ModuleType):
    """Two cards, an S4000 and an S5000. It has no `synchronize`, so a call to one would fail."""

    __version__ = "2.7.0"

    def __init__(self):
        super().__init__("torch_musa")
        self.cards = [("MTT S4000", 2, 2), ("MTT S5000", 3, 1)]
        self.streams = [Stream(128), Stream(32)]
        self.current = 0
        self.launches_by_current_device = [0, 0]

    def is_available(self):
        return bool(self.cards)

    def get_device_properties(self, index):
        name, major, minor = self.cards[self.current if index is None else index]
        return types.SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=8)

    def get_device_capability(self, index):
        properties = self.get_device_properties(index)
        return properties.major, properties.minor

    def current_stream(self, index):
        stream = self.streams[self.current if index is None else index]
        return types.SimpleNamespace(musa_stream=ctypes.addressof(stream))

    @contextlib.contextmanager
    def device(self, index):
        previous, before = self.current, sum(stream.launches for stream in self.streams)
        self.current = previous if index is None else index
        try:
            yield
        finally:
            after = sum(stream.launches for stream in self.streams)
            self.launches_by_current_device[self.current] += after - before
            self.current = previous


@pytest.fixture
def musa(monkeypatch):
    module = TorchMusa()
    monkeypatch.setitem(sys.modules, "torch_musa", module)
    monkeypatch.setattr(torch, "musa", module, raising=False)
    return module


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    home = tmp_path / "MUSA, 4.2"
    runtime = EmulatorBackend().runtime
    files = {
        "bin/mcc": MCC.format(compiler=shlex.join(host_compiler().command)).encode(),
        "include/musa_runtime.h": runtime["musa_runtime.h"].encode(),
        "lib/libmusart.a": runtime["runtime.o"],
    }
    for name, content in files.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_bytes(content)
    (home / "bin/mcc").chmod(0o755)
    monkeypatch.setenv("MUSA_HOME", str(home))
    return home


def edit_header(sdk, old, new):
    header = sdk / "include/musa_runtime.h"
    header.write_text(header.read_text().replace(old, new))


def row_sums(x, index):
    """A kernel on card `index`, and its output."""
    out = torch.zeros(len(x))
    launch = replace(Launch.over(SUM, [x], [out], [1]), device=torch.device("cpu", index))
    return MusaBackend().prepare(launch), out


@pytest.mark.parametrize(("index", "architecture"), [(0, "mp_22"), (1, "mp_31")])
def test_the_command_line(musa, sdk, index, architecture):
    row_sums(values((4, 100)), index)
    assert (sdk / "arguments").read_text().splitlines() == [
        *("-x", "musa", "reduce.mu", "-std=c++17", "-O2", "-fPIC", "-shared"),
        *(f"--offload-arch={architecture}", "-ffp-contract=off", "-fno-strict-aliasing"),
        *(f"-I{sdk}/include", f"-L{sdk}/lib", "-lmusart", "-Xlinker", f"-rpath={sdk}/lib"),
        *("-o", "output"),
    ]


def test_both_launches_go_to_the_tensors_card_and_the_stream_of_the_call(musa, sdk):
    x = values((2, 70_000))
    kernel, out = row_sums(x, 1)
    first = musa.streams[1]
    kernel([x], [out])
    assert_same_bits(out, rr.sum(x, 1, backend="reference"))
    musa.streams[1] = second = Stream(32)
    kernel([x], [out])
    assert [stream.launches for stream in (musa.streams[0], first, second)] == [0, 2, 2]
    assert musa.launches_by_current_device == [0, 4]
    assert musa.current == 0


def test_a_launch_that_fails_is_declined_with_the_drivers_text(musa, sdk):
    edit_header(sdk, "grid.x, threads.x", "grid.x, 8 * threads.x")
    x = values((4, 100))
    kernel, out = row_sums(x, 1)
    with pytest.raises(Unsupported, match=r"'musa' failed to launch, .*: invalid configuration"):
        kernel([x], [out])
    assert musa.current == 0
    assert not out.any()


@pytest.fixture
def serving_cpu_tensors(musa, sdk, monkeypatch):
    backend = MusaBackend()
    backend.name, backend.device_type = f"musa at {sdk}", "cpu"
    monkeypatch.setattr(registry.find("cpu"), "kind", "emulation")  # left as the fallback only
    installed = (*rr.backends(), backend)
    monkeypatch.setattr(registry, "_installed", lambda: installed)
    yield backend
    _cache.clear()


def test_a_sound_card_is_tested_once_and_then_serves(musa, serving_cpu_tensors):
    x = values((11, 123))
    assert_same_bits(rr.sum(x, 1, out=torch.empty(11)), rr.sum(x, 1, backend="reference"))
    tested = musa.streams[0].launches
    rr.sum(x, 0, out=torch.empty(123))
    assert tested > 1
    assert musa.streams[0].launches == tested + 1


def test_a_broadcast_map_is_one_launch_on_the_tensors_as_they_are(musa, serving_cpu_tensors):
    x, bias = values((6, 20)), values((20,))
    rr.sum(x)  # and with it the self-test
    tested = musa.streams[0].launches
    assert_same_bits(rr.map(lambda a, b: a + b, x, bias), x + bias)
    assert musa.streams[0].launches == tested + 1


def test_an_unsound_card_falls_back_and_says_why(sdk, serving_cpu_tensors):
    edit_header(sdk, "((a) / (b))", "((a) * (1 / (b)))")
    x, out = values((13, 123)), torch.empty(13)
    with pytest.warns(rr.FallbackWarning, match="float32 self-test of divide"):
        rr.mean(x, 1, out=out)
    assert_same_bits(out, rr.mean(x, 1, backend="reference"))
    with pytest.raises(rr.BackendError, match="float32 self-test of divide"):
        rr.mean(x, 1, backend=serving_cpu_tensors.name)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("#pragma once", "#error too old", r"(?s)self-test cannot run.*mcc.*too old"),
        ("grid.x, threads.x", "0, threads.x", "self-test cannot run.*invalid configuration"),
    ],
    ids=["compiler", "driver"],
)
def test_a_card_that_runs_no_kernel_falls_back(sdk, serving_cpu_tensors, old, new, why):
    edit_header(sdk, old, new)
    x = values((len(old), 123))
    with pytest.warns(rr.FallbackWarning, match=why):
        assert_same_bits(rr.sum(x, 1), rr.sum(x, 1, backend="reference"))


def test_a_compiler_without_float64_still_serves_float32(musa, sdk, serving_cpu_tensors):
    mcc = sdk / "bin/mcc"
    refusal = "grep -q f64 program.muh && echo no fp64 && exit 1\nprintf"
    mcc.write_text(mcc.read_text().replace("printf", refusal))
    x = values((17, 123))
    with pytest.warns(rr.FallbackWarning, match="no fp64"):
        rr.sum(x.double(), 1)
    assert serving_cpu_tensors.unsupported(SUM, x.device) is None


def test_the_reason_names_each_missing_part(musa, sdk, monkeypatch):
    assert MusaBackend().reason is None
    musa.cards = []
    assert MusaBackend().reason == "no MUSA card is visible"
    (sdk / "bin/mcc").unlink()
    no_sdk = f"the MUSA SDK was not found (MUSA_HOME is {sdk}, which has no bin/mcc)"
    assert MusaBackend().reason == f"no MUSA card is visible; {no_sdk}"
    monkeypatch.setitem(sys.modules, "torch_musa", None)
    assert MusaBackend().reason == f"torch_musa is not installed; {no_sdk}"


def test_the_description(musa, sdk):
    assert MusaBackend().describe(torch.device("cpu", 1)) == {
        "device": "MTT S5000",
        "capability": "3.1",
        "compiler": "mcc version 4.2.0",
        "torch_musa": "2.7.0",
    }


def test_the_nvcc_build_is_never_chosen_unnamed(monkeypatch):
    backends = {backend.name: backend for backend in reduce_runtime_backends()}
    backends["musa-nvcc"].reason = None
    installed = (registry.find("cpu"), *backends.values())
    monkeypatch.setattr(registry, "_installed", lambda: installed)
    chosen, why = registry.choose(None, torch.device("cuda"), SUM)
    assert (chosen.name, why) == ("cpu", "no backend serves cuda tensors")


def test_the_emulator_says_when_there_is_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no C++ compiler" in EmulatorBackend().reason

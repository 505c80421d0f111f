"""The host side of `ascend`, against stand-ins for torch_npu, bisheng and libascendcl."""

import contextlib
import ctypes
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reduce_runtime as rr
from definitions import AMAX, SUM
from helpers import assert_same_bits, values
from reduce_backends.ascend.backend import AscendBackend
from reduce_backends.ascend.sim import ModelBackend
from reduce_backends.ascend.tiling import Chip
from reduce_backends.common import toolchain
from reduce_backends.common.launcher import LaunchError
from reduce_runtime.plugin import Launch, Unsupported, program_for

STAND_INS = Path(__file__).with_name("cann")
# The stand-in's memory is the CPU's, so its second card is the second "cpu" device.
CARD = torch.device("cpu", 1)
TOTAL = program_for(SUM, torch.float32)


class Npu:
    """`torch_npu.npu`. Operations wait in a task queue until a stream's handle is read."""

    def __init__(self):
        self.name, self.available = "Ascend910B4", True
        self.current, self.streams = 0, {0: 0x1000, 1: 0x2000}
        self.task_queue, self.events = [], []

    def is_available(self):
        return self.available

    def get_device_name(self, index=None):
        return self.name

    def current_device(self):
        return self.current

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def current_stream(self, index):
        return Stream(self, self.streams[index])


class Stream:
    def __init__(self, npu, handle):
        self._npu, self._handle = npu, handle

    @property
    def npu_stream(self):
        while self._npu.task_queue:
            self._npu.task_queue.pop(0)()
        self._npu.events.append("drained")
        return self._handle


@pytest.fixture(scope="module")
def cann(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("a cann"), ModelBackend()
    files = model.runtime | {path.name: path.read_bytes() for path in STAND_INS.glob("runtime.*")}
    arguments = ["-std=c++17", "-shared", "-fPIC", "runtime.cpp", "model.o"]
    library = model.compiler.build([*arguments, "-Wl,-soname,libascendcl.so"], files)
    script = f"#!/bin/sh\nexec '{sys.executable}' -I -S '{STAND_INS / 'bisheng.py'}' \"$@\"\n"
    tree = {f"include/{name}": text for name, text in files.items() if name.endswith(".h")}
    tree |= {"lib64/libascendcl.so": library, "tools/bisheng_compiler/bin/bisheng": script}
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (root / name).chmod(0o700)
    return root


@pytest.fixture
def card(cann, monkeypatch, tmp_path):
    npu, acl = Npu(), ctypes.CDLL(str(cann / "lib64/libascendcl.so"))
    package = SimpleNamespace(npu=npu, __version__="2.9.0", get_npu_format=lambda tensor: 2)
    monkeypatch.setitem(sys.modules, "torch_npu", package)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(cann))
    monkeypatch.setenv("BISHENG_LOG", str(tmp_path / "log"))

    def configure(**variables):
        for name, value in variables.items():
            ctypes.c_int64.in_dll(acl, name).value = value

    @ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_void_p)
    def on_launch(cores, stream):
        npu.events.append((npu.current, stream, cores))

    address = ctypes.cast(on_launch, ctypes.c_void_p).value
    configure(vector_cores=40, buffer_bytes=196608, drift=1, memory_end=-1, on_launch=address)
    yield SimpleNamespace(npu=npu, package=package, configure=configure, log=tmp_path / "log")


def row_sums(x, program=TOTAL):
    """A function that launches, and the tensor that it fills."""
    out = torch.zeros(len(x))
    kernel = AscendBackend().prepare(replace(Launch.over(program, [x], [out], [1]), device=CARD))
    return lambda: kernel([x], [out]), out


@pytest.mark.slow
def test_listing_the_backends_imports_none_of_their_code():
    code = """import sys, reduce_backends.ascend as plugin
plugin.reduce_runtime_backends()
sys.exit(any("ascend." in name or "ascendc" in name for name in sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_reason_names_each_thing_that_is_missing(card, monkeypatch, tmp_path):
    assert AscendBackend().reason is None
    card.npu.available = False
    assert AscendBackend().reason == "no Ascend card is visible"
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert AscendBackend().reason == "torch_npu is not installed"
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert AscendBackend().reason.startswith(
        f"torch_npu is not installed; CANN was not found (ASCEND_HOME_PATH is {tmp_path}, which"
    )


def test_the_card_is_asked_for_its_cores_and_its_buffer(card):
    card.configure(vector_cores=48, buffer_bytes=131072)
    assert AscendBackend().chip(CARD) == Chip(48, 131072)
    card.configure(buffer_bytes=0)
    assert AscendBackend().chip(torch.device("cpu")) == Chip(48, 196608)
    with pytest.raises(LaunchError, match="aclrtGetDeviceInfo failed for cpu:2 with error 100000"):
        AscendBackend().chip(torch.device("cpu", 2))


def test_describe(card):
    assert AscendBackend().describe(CARD) == {
        "device": "Ascend910B4",
        "compiler": "clang version 15.0.5 (stand-in)",
        "torch_npu": "2.9.0",
    }


def test_launches_follow_the_task_queue_on_the_current_stream_of_the_tensors_card(card):
    x, later = torch.zeros(2, 400_000), values((2, 400_000))
    launch, out = row_sums(x)
    card.npu.task_queue.append(lambda: x.copy_(later))
    launch()
    assert_same_bits(out, rr.sum(later, 1, backend="reference"))
    assert card.npu.events == ["drained", (1, 0x2000, 40), "drained", (1, 0x2000, 1)]
    card.npu.streams[1] = 0x7F00_0000_3000
    launch()
    assert card.npu.events[-1] == (1, 0x7F00_0000_3000, 1)
    assert card.npu.current == 0


def test_a_kernel_is_built_once_and_then_comes_from_the_disk(card, monkeypatch):
    x, program = values((3, 50)), program_for(AMAX, torch.float32)
    for _ in range(2):
        monkeypatch.setattr(toolchain, "_loaded", {})
        launch, out = row_sums(x, program)
        launch()
        assert torch.equal(out, x.amax(1))
    (command,) = card.log.read_text().splitlines()
    assert "-mllvm -cce-aicore-jump-expand=true" in command


def test_a_program_that_does_not_compile_is_declined_and_not_tried_again(card, monkeypatch):
    monkeypatch.setenv("BISHENG_ERROR", "reduce.asc:1:1: error: no such thing")
    unseen = rr.Reduction(identity=0, combine=lambda a, b: a - b)
    backend, out = AscendBackend(), torch.zeros(2)
    for x in (torch.ones(2, 3), torch.ones(2, 4)):
        launch = Launch.over(program_for(unseen, torch.float32), [x], [out], [1])
        with pytest.raises(Unsupported, match=r"(?s)dav-2201.*error: no such thing"):
            backend.prepare(replace(launch, device=CARD))
    assert len(card.log.read_text().splitlines()) == 1


def test_a_launch_that_fails_is_declined(card):
    launch, _ = row_sums(torch.ones(2, 3))
    card.configure(memory_end=0)
    with pytest.raises(Unsupported, match=r"sum: backend 'ascend' .* 507035: a copy reads global"):
        launch()
    assert card.npu.current == 0


def test_an_earlier_error_on_the_thread_is_not_blamed_on_a_launch(card, cann):
    launch, out = row_sums(torch.ones(2, 3))
    ctypes.CDLL(str(cann / "lib64/libascendcl.so")).runtime_fail()
    launch()
    assert out.tolist() == [3, 3]


def test_a_tensor_in_an_internal_format_is_refused(card):
    card.package.get_npu_format = lambda tensor: 29
    launch, out = row_sums(torch.ones(2, 3))
    with pytest.raises(Unsupported, match="internal format 29; convert it"):
        launch()
    assert not out.any()


@pytest.mark.parametrize("name", ["Ascend910B", "Ascend310P3", "Ascend950PR_9579"])
def test_other_chips_are_declined(card, name):
    card.npu.name = name
    assert AscendBackend().unsupported(TOTAL, CARD).endswith(f"A2 and A3, and cpu:1 is an {name}")


class OnCard(AscendBackend):
    """torch drops the index of a CPU tensor's device, so this puts it back."""

    def prepare(self, launch):
        return super().prepare(replace(launch, device=CARD))


@pytest.mark.parametrize("name", ["Ascend910B2C", "Ascend910_9392"])
def test_the_self_test_runs_once_and_passes(card, name):
    card.npu.name, backend = name, OnCard()
    assert backend.unsupported(TOTAL, CARD) is None
    assert card.npu.events
    card.npu.events.clear()
    assert backend.unsupported(TOTAL, CARD) is None
    assert not card.npu.events


def test_the_self_test_declines_a_card_whose_estimates_are_too_far_off(card):
    card.configure(drift=1000)
    why = OnCard().unsupported(TOTAL, CARD)
    assert "fails the torch.float32 self-test of divide" in why
    assert "square root" in why

"""`ascend`: the build by CANN's compiler, launched on torch_npu's streams."""

from __future__ import annotations

import ctypes
import importlib
import re
from functools import cached_property
from typing import Any

import torch

from reduce_backends.ascend.launcher import Entry, Launcher
from reduce_backends.ascend.tiling import BUFFER_BYTES, Chip
from reduce_backends.common.native_build import LaunchError
from reduce_backends.common.sdk_backend import VendorBuilt
from reduce_backends.common.stages import Addresses
from reduce_backends.common.toolchain import Sdk, import_failure
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import Kernel, Launch, Program, Tensors

_COMPILER = "tools/bisheng_compiler/bin/bisheng"
# The names of Atlas A2 and A3 chips. Plain Ascend910B is of the generation before.
_DAV_2201 = re.compile(r"Ascend910(B\d|_93)")
# Values of aclrtDevAttr.
_VECTOR_CORES, _BUFFER_PER_CORE = 201, 204
# NCHW, NHWC, ND and NCDHW. torch_npu's other formats store elements where strides do not tell.
_PLAIN_FORMATS = (0, 1, 2, 30)


class AscendBackend(Launcher, VendorBuilt):
    name = "ascend"
    device_type = "npu"
    sdk = Sdk("CANN", ("ASCEND_HOME_PATH",), _COMPILER, "/usr/local/Ascend/cann")

    @cached_property
    def _torch_npu(self) -> Any:
        return importlib.import_module("torch_npu")

    @cached_property
    def _acl(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(self.home / "lib64" / "libascendcl.so"))

    def missing_card(self) -> str | None:
        if why := import_failure("torch_npu"):
            return why
        return None if self._torch_npu.npu.is_available() else "no Ascend card is visible"

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        name = self._torch_npu.npu.get_device_name(device.index)
        if not _DAV_2201.match(name):
            return f"its kernels are for Atlas A2 and A3, and {device} is an {name}"
        return super().unsupported(program, device)

    def describe(self, device: torch.device) -> dict[str, str]:
        return {
            "device": self._torch_npu.npu.get_device_name(device.index),
            "compiler": self.compiler.version,
            "torch_npu": self._torch_npu.__version__,
        }

    def chip(self, device: torch.device) -> Chip:
        index = self._torch_npu.npu.current_device() if device.index is None else device.index
        cores, buffer_bytes = ctypes.c_int64(), ctypes.c_int64()
        if error := self._acl.aclrtGetDeviceInfo(index, _VECTOR_CORES, ctypes.byref(cores)):
            raise LaunchError(f"aclrtGetDeviceInfo failed for {device} with error {error}")
        # Earlier releases lack this attribute, and A2 and A3 answer 0: then the usual size holds.
        self._acl.aclrtGetDeviceInfo(index, _BUFFER_PER_CORE, ctypes.byref(buffer_bytes))
        return Chip(cores.value, min(buffer_bytes.value or BUFFER_BYTES, BUFFER_BYTES))

    def load(self, files: dict[str, str]) -> ctypes.CDLL:
        arguments = [
            *(source.KERNEL, "--npu-arch=dav-2201", "-O2", "-shared", "-fPIC"),
            # Without this, a large kernel fails with "out of jump/jumpc imm range".
            *("-mllvm", "-cce-aicore-jump-expand=true"),
            *(f"-I{self.home / 'include'}", f"-L{self.home / 'lib64'}", "-lascendcl"),
        ]
        return self.compiler.load(arguments, files)

    def build(self, launch: Launch) -> Kernel:
        run, index = self.compile(launch), launch.device.index
        npu, format_of = self._torch_npu.npu, self._torch_npu.get_npu_format

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            for tensor in (*inputs, *outputs):
                if (format := format_of(tensor)) not in _PLAIN_FORMATS:
                    raise LaunchError(
                        f"backend {self.name!r} cannot address a tensor in the internal "
                        f"format {format}; convert it with torch_npu.npu_format_cast(tensor, 2)"
                    )
            with npu.device(index):
                run(inputs, outputs, index)

        return kernel

    def start(self, entry: Entry, inputs: Addresses, outputs: Addresses, stream: int) -> None:
        """In place of a stream it takes the card's index.

        Reading the stream's handle drains torch_npu's task queue, which puts every earlier
        operation on the stream ahead of this one. So it is read anew for each stage.
        """
        entry(inputs, outputs, self._torch_npu.npu.current_stream(stream).npu_stream)

"""`ascend`: the build by CANN's compiler, launched on torch_npu's streams."""

from __future__ import annotations

import abc
import ctypes
import functools
import importlib
import re
from typing import Any

import torch

from reduce_backends.ascend.tiling import BUFFER_BYTES, Chip, Tiling, overflow, tile
from reduce_backends.common.launcher import CardBackend, Launcher, LaunchError
from reduce_backends.common.stages import Run, Words
from reduce_backends.common.toolchain import Sdk
from reduce_kernels.ascendc import source
from reduce_runtime.plugin import LOAD_TYPES, Launch, Limits, Program, Tensors, Type

_COMPILER = "tools/bisheng_compiler/bin/bisheng"
# The names of Atlas A2 and A3 chips. Plain Ascend910B is of the generation before.
_DAV_2201 = re.compile(r"Ascend910(B\d|_93)")
# Values of aclrtDevAttr.
_VECTOR_CORES, _BUFFER_PER_CORE = 201, 204
# NCHW, NHWC, ND and NCDHW. torch_npu's other formats store elements where strides do not tell.
_PLAIN_FORMATS = (0, 1, 2, 30)


class AscendLauncher(Launcher):
    """What the card and its model share."""

    dtypes = frozenset(LOAD_TYPES) - {torch.float64}
    types = frozenset(Type) - {Type.F64}
    sources = staticmethod(source.sources)

    @abc.abstractmethod
    def chip(self, device: torch.device) -> Chip: ...

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        return super().unsupported(program, device) or overflow(program, self.chip(device))

    def limits(self, device: torch.device) -> Limits:
        return self.chip(device).limits

    def tile(self, launch: Launch, merging: bool) -> Tiling:
        return tile(launch, self.chip(launch.device), splits=not merging)


class AscendBackend(CardBackend, AscendLauncher):
    name, package, brand, vendor = "ascend", "torch_npu", "Ascend", "npu"
    sdk = Sdk("CANN", ("ASCEND_HOME_PATH",), _COMPILER, "/usr/local/Ascend/cann")

    def __init__(self) -> None:
        self._chips: dict[int, Chip] = {}

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        name = self.module.get_device_name(device.index)
        if not _DAV_2201.match(name):
            return f"its kernels are for Atlas A2 and A3, and {device} is an {name}"
        return super().unsupported(program, device)

    def describe(self, device: torch.device) -> dict[str, str]:
        return {
            "device": self.module.get_device_name(device.index),
            "compiler": self.compiler.version,
            self.package: self._torch_npu.__version__,
        }

    @functools.cached_property
    def _torch_npu(self) -> Any:
        return importlib.import_module(self.package)

    def chip(self, device: torch.device) -> Chip:
        index = self.module.current_device() if device.index is None else device.index
        if index not in self._chips:
            ask = ctypes.CDLL(str(self.home / "lib64" / "libascendcl.so")).aclrtGetDeviceInfo
            cores, room = ctypes.c_int64(), ctypes.c_int64()
            if error := ask(index, _VECTOR_CORES, ctypes.byref(cores)):
                raise LaunchError(f"aclrtGetDeviceInfo failed for {device} with error {error}")
            # Earlier releases lack this attribute, and A2 and A3 answer 0: the usual size holds.
            ask(index, _BUFFER_PER_CORE, ctypes.byref(room))
            self._chips[index] = Chip(cores.value, min(room.value or BUFFER_BYTES, BUFFER_BYTES))
        return self._chips[index]

    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL:
        arguments = [
            *(source.MAIN, "--npu-arch=dav-2201", "-O2", "-shared", "-fPIC"),
            # Without this, a large kernel fails with "out of jump/jumpc imm range".
            *("-mllvm", "-cce-aicore-jump-expand=true"),
            *(f"-I{self.home / 'include'}", f"-L{self.home / 'lib64'}", "-lascendcl"),
        ]
        return self.compiler.load(arguments, sources)

    def compile(self, launch: Launch) -> Run:
        run, format_of = super().compile(launch), self._torch_npu.get_npu_format

        def checked(inputs: Tensors, outputs: Tensors, stream: int, params: Words) -> None:
            for tensor in (*inputs, *outputs):
                if (format := format_of(tensor)) not in _PLAIN_FORMATS:
                    raise LaunchError(
                        f"backend {self.name!r} cannot address a tensor in the internal "
                        f"format {format}; convert it with torch_npu.npu_format_cast(tensor, 2)"
                    )
            run(inputs, outputs, stream, params)

        return checked

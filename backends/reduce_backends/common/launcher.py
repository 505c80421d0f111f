"""The host side of the backends whose kernels a C++ compiler builds at run time.

Each build is a library that exports

    int reduce_launch(const void* arguments, unsigned grid, void* stream)    0, or an error
    const char* reduce_error(int error)                                      that error's text

The arguments are 64-bit words: the tiling's, the parameters, one spare word (C++ has no empty
arrays), and the addresses of the inputs and the outputs.
"""

from __future__ import annotations

import abc
import ctypes
import struct
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from reduce_backends.common import self_test, stages
from reduce_backends.common.stages import Run, Scratch, Stage, StagedBackend, Start, Words
from reduce_backends.common.toolchain import (
    BuildError,
    Compiler,
    Sdk,
    host_compiler,
    import_failure,
)
from reduce_runtime.plugin import Chain, Kernel, Launch, Program, Tensors, Unsupported

_NO_HOST_COMPILER = "no C++ compiler was found; install g++ or clang++, or set CXX to one"


class LaunchError(RuntimeError):
    """The runtime refused a built kernel, or an emulator found a fault in it."""


class Tiling(stages.Tiling, Protocol):
    @property
    def variant(self) -> Hashable:
        """What is fixed at compile time beside the program."""

    @property
    def grid(self) -> int: ...

    def words(self, launch: Launch, elements: int) -> list[int]:
        """The kernel's first arguments. Combine's counts add up to `elements`."""


class Entry(NamedTuple):
    """A library's `reduce_launch`, on a grid."""

    label: str
    library: ctypes.CDLL
    grid: int

    def __call__(self, arguments: bytes, stream: int) -> None:
        if error := self.library.reduce_launch(arguments, self.grid, ctypes.c_void_p(stream)):
            self.library.reduce_error.restype = ctypes.c_char_p
            text = (self.library.reduce_error(error) or b"no message").decode(errors="replace")
            raise LaunchError(f"{self.label} failed to launch, with error {error}: {text}")


class Launcher(StagedBackend):
    """One subclass says how a vendor's kernels are tiled, and another what builds and runs them."""

    #: `sources(program, variant)` gives the files to compile.
    sources: Callable[[Program, Any], dict[str, str]]

    @abc.abstractmethod
    def tile(self, launch: Launch, merging: bool) -> Tiling: ...

    @abc.abstractmethod
    def load(self, sources: dict[str, str], device: torch.device) -> ctypes.CDLL: ...

    def queue(self, entry: Entry, arguments: bytes, stream: Any) -> None:
        """Start one stage. `stream` is what the function from `compile` was given."""
        entry(arguments, stream)

    def stages(self, launch: Launch) -> tuple[list[Stage[Tiling]], Scratch]:
        return stages.cut(launch, self.tile)

    def compile(self, launch: Launch) -> Run:
        """The function that queues a launch's kernels on the current device."""
        tiled, scratch = self.stages(launch)
        starts = [self._start(stage.launch, stage.tiling, launch.elements) for stage in tiled]
        return self.runner(starts, scratch, launch.device)

    @cached_property
    def _libraries(self) -> dict[Hashable, ctypes.CDLL]:
        """Spares each new size the rendering and hashing of its program's source."""
        return {}

    def _start(self, launch: Launch, tiling: Tiling, elements: int) -> Start:
        program, key = launch.program, (launch.program.digest, tiling.variant, launch.device)
        if (library := self._libraries.get(key)) is None:
            library = self.load(self.sources(program, tiling.variant), launch.device)
            self._libraries[key] = library
        entry = Entry(f"{program.name}: backend {self.name!r}", library, tiling.grid)
        words = _packed(tiling.words(launch, elements))
        usual = words + _packed(launch.params)
        # A kernel that may write either states or results has room for the addresses of both.
        written = len(program.state if tiling.split.blocks > 1 else program.outputs)
        unused = max(len(program.state), len(program.outputs)) - written
        layout = struct.Struct(f"{len(usual)}s8x{len(program.inputs) + written}Q{8 * unused}x")

        def start(inputs: Words, outputs: Words, stream: Any, params: Words) -> None:
            numbers = words + _packed(params) if params else usual
            self.queue(entry, layout.pack(numbers, *inputs, *outputs), stream)

        return start


def _packed(words: Words | list[int]) -> bytes:
    return struct.pack(f"{len(words)}Q", *[word & 0xFFFF_FFFF_FFFF_FFFF for word in words])


class Emulator(Launcher):
    """The host's compiler builds its kernels, and they run on CPU tensors."""

    device_type = "cpu"
    kind = "emulation"
    flags: tuple[str, ...] = (
        "-std=c++17",
        "-fPIC",
        "-ffp-contract=off",
        "-fno-strict-aliasing",
        "-I.",
    )

    def probe(self) -> str | None:
        return None if host_compiler() else _NO_HOST_COMPILER

    @cached_property
    def compiler(self) -> Compiler:
        if compiler := host_compiler():
            return compiler
        raise BuildError(_NO_HOST_COMPILER)


class CardBackend(Launcher):
    """A vendor's SDK builds its kernels. It serves a card only once that passes the self-test."""

    sdk: Sdk
    #: The package that gives torch the device, and the device's name in messages.
    package: str
    brand: str
    #: The name of torch's module for the device, and the prefix of its streams' handle.
    vendor: str

    @property
    def module(self) -> Any:
        """`torch.musa` and `torch.npu` mirror `torch.cuda`."""
        return getattr(torch, self.vendor)

    @cached_property
    def home(self) -> Path:
        return self.sdk.find()

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler((str(self.home / self.sdk.compiler),))

    def probe(self) -> str | None:
        missing = [why] if (why := import_failure(self.package)) else []
        if not missing and not self.module.is_available():
            missing.append(f"no {self.brand} card is visible")
        try:
            self.sdk.find()
        except FileNotFoundError as error:
            missing.append(f"{self.sdk.name} was not found ({error})")
        return "; ".join(missing) or None

    def unsupported(self, program: Program, device: torch.device) -> str | None:
        try:
            return super().unsupported(program, device) or self_test.failure(self, device, program)
        except Unsupported as error:
            return f"the self-test cannot run on {device}: {error}"

    @cached_property
    def _rejected(self) -> dict[tuple[str, torch.device], str]:
        """Why a program failed to build, so that each new shape does not wait for the compiler."""
        return {}

    def prepare(self, launch: Launch) -> Kernel:
        """A kernel that the compiler or the driver rejects is an unsupported one."""
        key, index, on_device = (
            (launch.program.digest, launch.device),
            launch.device.index,
            self.module.device,
        )
        if key in self._rejected:
            raise Unsupported(self._rejected[key])
        try:
            run = self.compile(launch)
        except BuildError as error:
            self._rejected[key] = f"backend {self.name!r} cannot build its kernel: {error}"
            raise Unsupported(self._rejected[key]) from error

        def kernel(inputs: Tensors, outputs: Tensors, *params: int) -> None:
            try:
                with on_device(index):
                    run(inputs, outputs, index, params)
            except LaunchError as error:  # only the last stage writes outputs, and it has not run
                raise Unsupported.from_driver(str(error)) from error

        return kernel

    def prepare_chain(self, chain: Chain) -> Kernel:
        """A chain of one launch needs no views of its slots, since kernels take only addresses."""
        (launch, reads, writes), *others = chain.links
        if others or chain.temporaries:
            return super().prepare_chain(chain)
        return stages.picking(self.prepare(launch), chain, reads + writes, len(reads))

    def queue(self, entry: Entry, arguments: bytes, stream: int) -> None:
        """In place of a stream it takes the card's index.

        Reading the stream's handle drains torch_npu's task queue, which puts every earlier
        operation on the stream ahead of this one. So it is read anew for each stage.
        """
        entry(arguments, getattr(self.module.current_stream(stream), f"{self.vendor}_stream"))

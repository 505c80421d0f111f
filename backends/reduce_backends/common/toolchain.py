"""Finding what a backend is built with: a vendor's SDK and package, or the host's compiler."""

from __future__ import annotations

import importlib
import os
import shlex
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reduce_backends.common.native_build import BuildError, Compiler
from reduce_runtime.plugin import Backend

_NO_HOST_COMPILER = "no C++ compiler was found; install g++ or clang++, or set CXX to one"


def host_compiler() -> Compiler | None:
    """`CXX`, else `c++`."""
    program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    path = shutil.which(program)
    return Compiler((os.path.abspath(path), *arguments)) if path else None


class HostBuilt(Backend):
    """An emulator, whose kernels the host's C++ compiler builds and runs on CPU tensors."""

    device_type = "cpu"
    kind = "emulation"

    def probe(self) -> str | None:
        return None if host_compiler() else _NO_HOST_COMPILER

    @cached_property
    def compiler(self) -> Compiler:
        if compiler := host_compiler():
            return compiler
        raise BuildError(_NO_HOST_COMPILER)


@dataclass(frozen=True)
class Sdk:
    """Where to look for a vendor's tools."""

    name: str
    variables: tuple[str, ...]
    #: Within its folder, such as `bin/mcc`.
    compiler: str
    default: str

    def find(self) -> Path:
        """Its folder: the first variable that is set, else by the compiler on PATH, else `default`.

        FileNotFoundError says what was tried.
        """
        program = Path(self.compiler)
        for variable in self.variables:
            if value := os.environ.get(variable):
                if not Path(value, program).is_file():
                    raise FileNotFoundError(f"{variable} is {value}, which has no {program}")
                return Path(value).absolute()
        if found := shutil.which(program.name):
            path = Path(found).resolve()
            if path.parts[-len(program.parts) :] == program.parts:
                return path.parents[len(program.parts) - 1]
        if Path(self.default, program).is_file():
            return Path(self.default)
        raise FileNotFoundError(
            f"{program.name} is neither on PATH nor under {self.default}; set {self.variables[0]}"
        )


def import_failure(package: str) -> str | None:
    """Import a vendor's package, or say why that fails."""
    try:
        importlib.import_module(package)
    except Exception as error:  # without their SDK, these packages raise errors of every class
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed"
        return f"{package} fails to import ({type(error).__name__}: {error})"
    return None

"""Finding a compiler on this machine, and building a library with it through the disk cache."""

from __future__ import annotations

import ctypes
import importlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reduce_backends.common import disk_cache

_loaded: dict[str, ctypes.CDLL] = {}
# Re-entrant, because a signal handler may ask for the library that its own thread is building.
_locks: dict[str, threading.RLock] = {}
# A thread that is compiling does not follow into a forked child, so its lock must not either.
os.register_at_fork(after_in_child=_locks.clear)


class BuildError(RuntimeError):
    """A compiler could not be run, refused the source, or made a library that does not load."""


@dataclass(frozen=True)
class Compiler:
    """A program that takes `--version`, source files and `-o`, with any leading arguments."""

    command: tuple[str, ...]

    @cached_property
    def identity(self) -> str:
        """All that it prints for `--version`."""
        return self._run(["--version"], None).strip()

    @property
    def version(self) -> str:
        """The line of `identity` that names the release, for reports."""
        lines = self.identity.splitlines() or [""]
        return next((line for line in lines if "release" in line or "version" in line), lines[0])

    def build(self, arguments: Sequence[str], sources: Mapping[str, str | bytes]) -> bytes:
        """The file that `command *arguments -o FILE` writes, cached on disk.

        It runs in a new folder that holds `sources` under their names. They include headers, so
        `arguments` must name the ones to compile.
        """

        def compile() -> bytes:
            with tempfile.TemporaryDirectory(prefix="reduce-runtime-") as folder:
                for name, text in sources.items():
                    path = Path(folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(text.encode() if isinstance(text, str) else text)
                self._run([*arguments, "-o", "output"], folder)
                return Path(folder, "output").read_bytes()

        return disk_cache.cached(self._key(arguments, sources), compile)

    def load(self, arguments: Sequence[str], sources: Mapping[str, str | bytes]) -> ctypes.CDLL:
        """The shared library that `build` gives, built and loaded once in a process."""
        key = self._key(arguments, sources)
        with _locks.setdefault(key, threading.RLock()):
            if key not in _loaded:
                _loaded.setdefault(key, _open(self.build(arguments, sources)))
            return _loaded[key]

    def _key(self, arguments: Sequence[str], sources: Mapping[str, str | bytes]) -> str:
        tool = (self.command, self.identity, platform.machine(), platform.libc_ver())
        # An SDK's headers are too many to read, and an update may change them but not the version
        # that its compiler prints. It does replace the compiler's file.
        installed = os.stat(shutil.which(self.command[0]) or self.command[0]).st_mtime_ns
        return disk_cache.key(tool, installed, tuple(arguments), sorted(sources.items()))

    def _run(self, arguments: Sequence[str], folder: str | None) -> str:
        command = [*self.command, *arguments]
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
        if done.returncode:
            raise BuildError(
                f"`{shlex.join(command)}` failed with status {done.returncode}:\n{done.stdout}"
            )
        return done.stdout


def _open(content: bytes) -> ctypes.CDLL:
    # A private copy of the checked bytes: the cache's own file could change after the check.
    with tempfile.NamedTemporaryFile(prefix="reduce-runtime-", suffix=".so") as file:
        file.write(content)
        file.flush()
        try:
            return ctypes.CDLL(file.name)
        except OSError as error:
            raise BuildError(f"the compiled kernels do not load: {error}") from error


def host_compiler() -> Compiler | None:
    """`CXX`, else `c++`."""
    program, *arguments = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    path = shutil.which(program)
    return Compiler((os.path.abspath(path), *arguments)) if path else None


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
        if on_path := shutil.which(program.name):
            path = Path(on_path).resolve()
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

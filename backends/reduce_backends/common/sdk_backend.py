"""What the backends for cards share when a vendor's SDK builds their kernels at run time."""

from __future__ import annotations

import abc
from functools import cached_property
from pathlib import Path

import torch

from reduce_backends.common import self_test
from reduce_backends.common.native_build import BuildError, Compiler, LaunchError
from reduce_backends.common.toolchain import Sdk
from reduce_runtime.plugin import Backend, Chain, Kernel, Launch, Program, Tensors, Unsupported


class VendorBuilt(Backend):
    """Available with a card and the SDK. It serves a card only once that passes the self-test."""

    sdk: Sdk

    @abc.abstractmethod
    def missing_card(self) -> str | None:
        """Why torch sees no such card, or None."""

    @abc.abstractmethod
    def build(self, launch: Launch) -> Kernel:
        """What `prepare` returns. It may raise BuildError, and its kernel LaunchError."""

    def prepare(self, launch: Launch) -> Kernel:
        """A kernel that the compiler or the driver rejects is an unsupported one."""
        key = launch.program.digest, launch.device
        if key in self._rejected:
            raise Unsupported(self._rejected[key])
        try:
            built = self.build(launch)
        except BuildError as error:
            self._rejected[key] = f"backend {self.name!r} cannot build its kernel: {error}"
            raise Unsupported(self._rejected[key]) from error

        def kernel(inputs: Tensors, outputs: Tensors) -> None:
            try:
                built(inputs, outputs)
            except LaunchError as error:  # only the last stage writes outputs, and it has not run
                raise Unsupported(str(error)) from error

        return kernel

    def prepare_chain(self, chain: Chain) -> Kernel:
        """These kernels take only addresses, so a lone link needs no views of its slots."""
        launch = chain.links[0].launch
        return self.prepare(launch) if chain == Chain.of(launch) else super().prepare_chain(chain)

    @cached_property
    def _rejected(self) -> dict[tuple[str, torch.device], str]:
        """Why a program failed to build, so that each new shape does not wait for the compiler."""
        return {}

    @cached_property
    def home(self) -> Path:
        return self.sdk.find()

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler((str(self.home / self.sdk.compiler),))

    def probe(self) -> str | None:
        missing = [why] if (why := self.missing_card()) else []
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

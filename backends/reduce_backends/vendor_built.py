"""What the backends for cards share when a vendor's SDK builds their kernels at run time."""

from __future__ import annotations

import abc
from functools import cached_property
from pathlib import Path

import torch

from reduce_backends import self_test
from reduce_backends.native_build import Compiler
from reduce_backends.toolchain import Sdk
from reduce_runtime.plugin import Backend, Program


class VendorBuilt(Backend):
    """Available with a card and the SDK. It serves a card only once that passes the self-test."""

    sdk: Sdk

    @abc.abstractmethod
    def missing_card(self) -> str | None:
        """Why torch sees no such card, or None."""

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
        return super().unsupported(program, device) or self_test.failure(self, device)

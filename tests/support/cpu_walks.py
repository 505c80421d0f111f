"""The CPU backend, held to one of its walks."""

from functools import partial

from reduce_backends.cpu import CpuBackend, general, native


class GeneralWalk(CpuBackend):
    def prepare(self, launch):
        return native.kernel(partial(general.table, launch, self.target))

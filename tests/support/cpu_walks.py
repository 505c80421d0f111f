"""The CPU backend, held to one of its walks."""

from reduce_backends.cpu import CpuBackend, general


class GeneralWalk(CpuBackend):
    def prepare(self, launch):
        return general.prepare(launch, self.target)

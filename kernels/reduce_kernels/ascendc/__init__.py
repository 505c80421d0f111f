"""Ascend C kernels: the device source, the lowering of programs, and a strict model of the API."""

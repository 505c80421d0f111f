"""Huawei Ascend NPUs: one Ascend C source, built by CANN or against a model of the chip."""

from reduce_backends.common.deferred import Deferred
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [
        Deferred("ascend", "npu", "hardware", f"{__name__}.backend:AscendBackend"),
        Deferred("ascend-sim", "cpu", "emulation", f"{__name__}.sim:ModelBackend"),
    ]

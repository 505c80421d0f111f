"""Huawei Ascend NPUs: one Ascend C source, built by CANN or against a model of the chip."""

from reduce_backends.ascend.npu import AscendBackend
from reduce_backends.ascend.sim import ModelBackend
from reduce_runtime.plugin import Backend, hookimpl


@hookimpl
def reduce_runtime_backends() -> list[Backend]:
    return [AscendBackend(), ModelBackend()]

"""The suites. One is found by being a global of a module in this folder."""

import importlib
import pkgutil

from reduce_runtime._bench.suite import Suite


def find() -> dict[str, Suite]:
    names = (module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    return {value.name: value for value in values if isinstance(value, Suite)}

"""Every process lists its backends, so a backend's modules are imported only once it is used."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from typing import Any, Literal

from reduce_runtime.plugin import Backend, Kernel, Launch


def _forwarder(name: str) -> Any:
    default = vars(Backend).get(name)
    if not inspect.isfunction(default):
        attribute = functools.cached_property(lambda self: getattr(self._backend, name))
        attribute.__set_name__(Backend, name)
        return attribute

    # A function of the same signature, so that checking it at registration imports nothing.
    @functools.wraps(default)
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._backend, name)(*args, **kwargs)

    return method


class Deferred(Backend):
    """Stands in the list for the backend class at `path`, given as "module:name"."""

    api_version = 1

    def __init__(
        self, name: str, device_type: str, kind: Literal["hardware", "emulation"], path: str
    ) -> None:
        self.name, self.device_type, self.kind, self._path = name, device_type, kind, path

    @functools.cached_property
    def _backend(self) -> Backend:
        return pkgutil.resolve_name(self._path)()

    def prepare(self, launch: Launch) -> Kernel:
        return self._backend.prepare(launch)


# The rest of the interface is forwarded, whatever it holds. `reason` stays, because it is what
# turns a failed import into an unavailable backend.
for _name in {*vars(Backend), *Backend.__annotations__} - {*vars(Deferred), "reason", "available"}:
    if not _name.startswith("_"):
        setattr(Deferred, _name, _forwarder(_name))

"""A deferred backend imports nothing until it is used, and then is the real one."""

import inspect
import runpy

from reduce_backends.common import deferred
from reduce_runtime.plugin import Backend


class Real(Backend):
    priority = 7
    future_limit = 9

    def prepare(self, launch):
        return "kernel"

    def prepare_chain(self, chain):
        return f"one pass for {chain}"

    def prepare_future(self, launch, *, wide=False):
        return launch, wide


def test_present_and_future_members_are_forwarded(monkeypatch):
    monkeypatch.setattr(Backend, "prepare_future", lambda self, launch: None, raising=False)
    monkeypatch.setattr(Backend, "future_limit", 0, raising=False)
    stand_in = runpy.run_path(deferred.__file__)["Deferred"]
    backend = stand_in("real", "cpu", "emulation", f"{__name__}:Real")
    assert (backend.name, backend.kind, backend.priority) == ("real", "emulation", 7)
    assert backend.prepare_chain("softmax") == "one pass for softmax"
    assert (backend.prepare_future(1, wide=True), backend.future_limit) == ((1, True), 9)


def test_a_missing_module_matters_only_to_the_probe():
    backend = deferred.Deferred("gone", "cpu", "hardware", "no_such_module:Backend")
    assert list(inspect.signature(backend.prepare_chain).parameters) == ["chain"]
    assert not backend.available
    assert "no_such_module" in backend.reason

"""Choosing backends, with real third-party packages installed beside the built-in ones."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import reduce_runtime as rr

PROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "vendor"
version = "1"
[project.entry-points.reduce_runtime]
acme = "vendor.acme"
broken = "vendor.broken"
future = "vendor.future"
impostor = "vendor.impostor"
misspelt = "vendor.misspelt"
"""
PLUGIN = """
import torch
from reduce_conformance.reference import ReferenceBackend
from reduce_runtime.plugin import hookimpl

class Acme(ReferenceBackend):
    api_version, name, device_type, kind, priority = {version}, {name!r}, "cpu", "hardware", 5
    dtypes = {{torch.float32}}

@hookimpl
def reduce_runtime_backends({argument}):
    return [Acme()]
"""
USER = """
import json, warnings, torch, torch._lazy.ts_backend
import reduce_runtime as rr

def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except rr.BackendError as error:
            return str(error)
    ours = [str(w.message) for w in caught if w.category is rr.FallbackWarning]
    return [result.device.type, result.cpu().tolist(), ours]

torch._lazy.ts_backend.init()
x = torch.tensor([1, 2**24, 1, 1, -(2**24), 1, 1.0])
lazy = x.to("lazy")
vendors = ("cuda", "musa", "ascend")
print(json.dumps({
    "reasons": [(b.name, b.reason) for b in rr.backends() if not b.name.startswith(vendors)],
    "chosen": [rr.plan(x).backend, rr.plan(x.double()).backend],
    "served": outcome(lambda: rr.sum(x)),
    "lower priority": outcome(lambda: rr.sum(x.double())),
    "named": outcome(lambda: rr.sum(x.double(), backend="acme")),
    "unavailable": outcome(lambda: rr.sum(x, backend="broken")),
    "fallback": outcome(lambda: rr.sum(lazy)),
    "fallback again": outcome(lambda: rr.argmax(lazy[1:])),
    "no fallback": outcome(lambda: rr.sum(lazy, backend="cpu")),
}))
"""


@pytest.mark.slow
def test_third_party_plugins_and_the_fallback(tmp_path):
    package, site = tmp_path / "source" / "vendor", tmp_path / "site"
    package.mkdir(parents=True)
    (package.parent / "pyproject.toml").write_text(PROJECT)
    modules = {
        "__init__": "",
        "acme": PLUGIN.format(version=1, name="acme", argument=""),
        "broken": "import a_missing_driver",
        "future": PLUGIN.format(version=99, name="later", argument=""),
        "impostor": PLUGIN.format(version=1, name="cpu", argument=""),
        "misspelt": PLUGIN.format(version=1, name="other", argument="device"),
    }
    for name, source in modules.items():
        (package / f"{name}.py").write_text(source)
    install = [
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
    ]
    subprocess.run([sys.executable, "-m", *install, site, package.parent], check=True)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", USER], env=environment))

    reasons = dict(seen["reasons"])
    assert [name for name, reason in seen["reasons"] if not reason] == ["cpu", "reference", "acme"]
    assert "No module named 'a_missing_driver'" in reasons["broken"]
    assert "api_version 99" in reasons["future"]
    assert "'cpu' is taken" in reasons["impostor"]
    assert "device" in reasons["misspelt"]
    assert seen["chosen"] == ["acme", "cpu"]
    assert seen["served"] == ["cpu", 4, []]
    assert seen["lower priority"] == ["cpu", 5, []]
    assert "no torch.float64" in seen["named"]
    assert "a_missing_driver" in seen["unavailable"]
    device, value, (warning,) = seen["fallback"]
    assert (device, value) == ("lazy", 4)
    assert "no backend serves lazy tensors" in warning
    assert seen["fallback again"] == ["lazy", 0, []]
    assert "the input is on lazy" in seen["no fallback"]


def current():
    return rr.plan(torch.ones(3)).backend


def test_use_backend_nests_and_is_local_to_the_thread():
    with rr.use_backend("reference"):
        with rr.use_backend("cpu"):
            assert current() == "cpu"
        with ThreadPoolExecutor(1) as pool:
            assert (current(), pool.submit(current).result()) == ("reference", "cpu")
    assert current() == "cpu"


def test_use_backend_is_local_to_the_task():
    async def under(name):
        with rr.use_backend(name):
            await asyncio.sleep(0)
            return current()

    async def both():
        return await asyncio.gather(under("reference"), under("cpu"))

    assert asyncio.run(both()) == ["reference", "cpu"]


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(ValueError, match=r"unknown backend 'gpu'.* cpu, "):
        rr.sum(torch.ones(3), backend="gpu")
    with pytest.raises(TypeError, match="must be a name"), rr.use_backend(3):
        pass

import gc
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

import reduce_runtime as rr

# Process groups stay on the loopback, whatever the host name resolves to.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# For workers and subprocesses, which share the cores: an idle thread that spins starves the others.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Tracing and beginning an override make many objects. At Python's default of 700, the collector
# takes up to two fifths of their time.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """One fresh kernel cache for the run, shared with its workers and subprocesses."""
    if "REDUCE_RUNTIME_CACHE" not in os.environ:
        folder = os.environ["REDUCE_RUNTIME_CACHE"] = tempfile.mkdtemp(prefix="reduce-runtime-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def on_the_reference():
    """It compiles nothing. The other backends are held to it in their own tests."""
    with rr.use_backend("reference"):
        yield

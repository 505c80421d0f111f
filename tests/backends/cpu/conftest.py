import pytest
import torch

from reduce_runtime import _cache


@pytest.fixture(autouse=True)
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def _nothing_cached_across_patches(request):
    """Replayed tilings hold the tuning constants that they were recorded with."""
    patches = "monkeypatch" in request.fixturenames
    if patches:
        _cache.clear()
    yield
    if patches:
        _cache.clear()

"""No change to the code that writes kernels can be answered with machine code from before it."""

import importlib
import shutil
from pathlib import Path

import pytest

import reduce_kernels.llvm
from reduce_backends.cpu import jit

PACKAGES = ("reduce_runtime", "reduce_backends", "reduce_kernels")
FOLDERS = {module: Path(module.__file__).parent for module in (reduce_kernels.llvm, jit)}


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """Copies of the sources, which `jit` reads afresh each time in place of the real ones."""
    for module, folder in FOLDERS.items():
        copy = tmp_path / "sources" / folder.name
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("__pycache__"))
        monkeypatch.setattr(module, "__file__", str(copy / Path(module.__file__).name))
    monkeypatch.setattr(jit, "_sources", jit._sources.__wrapped__)
    return sorted((tmp_path / "sources").rglob("*.py"))


def edit(path):
    path.write_bytes(path.read_bytes() + b"\n")


def rename(path):
    path.rename(path.with_stem(f"{path.stem}_"))


def move_into_a_package(path):
    (path.parent / "moved").mkdir(exist_ok=True)
    path.rename(path.parent / "moved" / path.name)


@pytest.mark.parametrize("change", [edit, rename, move_into_a_package])
def test_a_change_to_any_source_changes_the_key(sources, change):
    keys = {jit._sources()}
    for path in sources:
        change(path)
        keys.add(jit._sources())
    assert len(keys) == len(sources) + 1 > 1


def test_the_key_does_not_depend_on_where_the_package_is_installed(request):
    installed = jit._sources()
    request.getfixturevalue("sources")
    assert jit._sources() == installed


def _idle(code, number):
    pass


def test_a_kernel_is_compiled_again_after_an_edit_and_only_then(sources, tmp_path, monkeypatch):
    monkeypatch.setenv("REDUCE_RUNTIME_CACHE", str(tmp_path / "cache"))

    def entries_after_loading():
        jit._load(_idle, jit.host(), None, None)
        return len(list((tmp_path / "cache").iterdir()))

    assert entries_after_loading() == entries_after_loading() == 1
    edit(sources[-1])
    assert entries_after_loading() == 2


def test_every_module_that_can_write_ir_is_in_a_folder_that_the_key_covers():
    writers = [
        path
        for package in map(importlib.import_module, PACKAGES)
        for path in Path(package.__file__).parent.rglob("*.py")
        if any(f"{word} llvmlite".encode() in path.read_bytes() for word in ("import", "from"))
    ]
    assert writers
    assert not [path for path in writers if set(path.parents).isdisjoint(FOLDERS.values())]

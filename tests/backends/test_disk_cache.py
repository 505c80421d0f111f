import dataclasses
import multiprocessing
import os
import stat

import pytest
import torch

from reduce_backends import disk_cache
from reduce_backends.cpu import jit
from reduce_kernels.llvm import passes
from reduce_kernels.llvm.target import Variant
from reduce_runtime import _definitions as defs
from reduce_runtime.plugin import program_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REDUCE_RUNTIME_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_and_private(folder):
    assert disk_cache.cached("k", lambda: b"first") == b"first"
    assert disk_cache.cached("k", lambda: b"second") == b"first"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"first", b"frost")),
        lambda path: path.with_name("other").replace(path),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_damaged_or_exposed_entry_is_rebuilt(folder, damage):
    disk_cache.cached("other", lambda: b"other")
    disk_cache.cached("k", lambda: b"first")
    damage(folder / "k")
    assert disk_cache.cached("k", lambda: b"second") == b"second"
    assert disk_cache.cached("k", lambda: b"third") == b"second"


def test_another_users_entry_is_not_trusted(folder, monkeypatch):
    disk_cache.cached("k", lambda: b"theirs")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk_cache.cached("k", lambda: b"mine") == b"mine"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file, where not even root can make a folder")
    assert [disk_cache.cached("k", lambda n=n: bytes([n])) for n in (1, 2)] == [b"\1", b"\2"]


def _race(_):
    return all(
        disk_cache.cached(str(k), lambda k=k: b"%d" % k * 9999) == b"%d" % k * 9999
        for k in range(100)
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_racing_processes_see_only_whole_entries(folder):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        assert all(pool.map(_race, range(3)))
    assert sorted(path.name for path in folder.iterdir()) == sorted(map(str, range(100)))


def test_kernels_are_keyed_by_program_processor_and_variant(folder, monkeypatch):
    host, total = jit.host(), program_for(defs.SUM, torch.float32)
    wanted = [
        (Variant(host), total),
        (Variant(host), total.emitting),
        (Variant(host, transposed=True), total),
        (Variant(dataclasses.replace(host, cpu="generic")), total),
    ]
    for variant, program in wanted:
        jit._load(variant, ["finish"], program)
    assert len(list(folder.iterdir())) == len(wanted)
    monkeypatch.setattr(passes, "build", lambda *_: pytest.fail("compiled again"))
    assert all(jit._load(variant, ["finish"], program)[0] for variant, program in wanted)

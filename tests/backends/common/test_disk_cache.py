import dataclasses
import multiprocessing
import os
import stat

import pytest
import torch

import definitions as defs
from reduce_backends.common import disk_cache
from reduce_backends.cpu import jit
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


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setenv("REDUCE_RUNTIME_CACHE_MIB", "1")
    folder.mkdir()
    notes = folder / "notes.txt"
    notes.write_bytes(bytes(2 << 20))
    for k in range(100):
        disk_cache.cached(disk_cache.key(k), lambda: bytes(30_000))
        os.utime(folder / disk_cache.key(k), (k, k))
        disk_cache.cached(disk_cache.key(0), lambda: pytest.fail("the busiest entry was dropped"))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 3 << 20
    kept = [k for k in range(100) if (folder / disk_cache.key(k)).exists()]
    assert kept == [0, *range(kept[1], 100)]
    assert len(kept) > 25
    assert notes.exists()


def test_a_bad_capacity_is_named(folder, monkeypatch):
    monkeypatch.setenv("REDUCE_RUNTIME_CACHE_MIB", "1G")
    with pytest.raises(ValueError, match="REDUCE_RUNTIME_CACHE_MIB must be a whole number"):
        disk_cache.cached("k", bytes)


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


def _idle(code, number):
    pass


def test_kernels_are_keyed_by_program_processor_and_options(folder, monkeypatch):
    host, total = jit.host(), program_for(defs.SUM, torch.float32)
    wanted = [
        (host, total, None),
        (host, total.emitting, None),
        (host, total, "transposed"),
        (dataclasses.replace(host, cpu="generic"), total, None),
    ]
    for key in wanted:
        jit._load(_idle, *key)
    assert len(list(folder.iterdir())) == len(wanted)
    monkeypatch.setattr(jit, "parse", lambda *_: pytest.fail("compiled again"))
    assert all(jit._load(_idle, *key) for key in wanted)

"""The compositions that define scans, masks and groups, against the tree in plain Python."""

import itertools

import pytest
import torch

from helpers import assert_same_bits, values
from reduce_runtime._runtime import registry
from sequences import PROGRAMS, grouped, hashed, masked, scanned

HASH = PROGRAMS["hash"]


def rows(outputs, dim):
    """For each row, the results along `dim` as [hash, index]."""
    both = torch.stack(outputs, -1).movedim(dim, -2)
    return both.reshape(-1, *both.shape[-2:]).tolist()


def lines(x, dim):
    return [list(enumerate(line)) for line in x.movedim(dim, -1).flatten(0, -2).tolist()]


@pytest.mark.parametrize(("length", "dim"), [(1, 0), (2, 1), (13, 0), (16, 1), (37, 2)])
def test_a_scan_holds_the_tree_of_each_prefix(length, dim):
    x = values((2, 3, length), torch.int32).movedim(2, dim)
    want = [[hashed(line[: i + 1]) for i in range(length)] for line in lines(x, dim)]
    for position in range(length):
        got = rows(scanned("reference", HASH, x, dim, position), dim)
        assert got == [row[position:] for row in want], position
    want = [[hashed(line[i:][::-1]) for i in range(length)] for line in lines(x, dim)]
    assert rows(scanned("reference", HASH, x, dim, reverse=True), dim) == want


@pytest.mark.parametrize("length", [0, 1, 45])
@pytest.mark.parametrize(("own", "dim"), [((1, 1), 0), ((2, 1), 1), ((2, 3), 2)])
def test_each_group_is_a_tree_of_its_own(length, own, dim):
    x = values((2, 3, length), torch.int32).movedim(2, dim)
    keys = (values((*own, length), torch.uint8) % 16).clamp(max=6).long().movedim(2, dim)
    want = [
        [hashed([e for e, (_, key) in zip(line, ks, strict=True) if key == k]) for k in range(8)]
        for line, ks in zip(lines(x, dim), lines(keys.expand(x.shape), dim), strict=True)
    ]
    assert rows(grouped("reference", HASH, x, keys, 8, dim), dim) == want


@pytest.mark.parametrize("dims", [(0,), (2,), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("sizes", [(4, 3, 5), (1, 3, 5), (4, 1, 1), (1, 3, 1)])
def test_a_mask_leaves_the_tree_of_the_selected(dims, sizes, monkeypatch):
    monkeypatch.setattr("reduce_runtime._runtime.defaults.masks._SLAB", 25)
    x, mask = values((4, 3, 5), torch.int32), values(sizes, torch.bool, 2)
    order = [*(dim for dim in range(3) if dim not in dims), *dims]
    got = torch.stack(masked("reference", HASH, x, mask, dims), -1).view(-1, 2).tolist()
    flat = [t.expand(x.shape).permute(order).reshape(len(got), -1).tolist() for t in (x, mask)]
    pairs = zip(*flat, strict=True)
    assert got == [hashed(itertools.compress(enumerate(line), kept)) for line, kept in pairs]


def test_the_defaults_take_few_launches_and_little_padding(monkeypatch):
    backend, launches = registry.find("reference"), []
    prepare = backend.prepare

    def counting(launch):
        kernel = prepare(launch)
        return lambda *operands: (launches.append(launch), kernel(*operands))

    monkeypatch.setattr(backend, "prepare", counting)
    x = values((4000,))
    scanned("reference", PROGRAMS["sum"], x, 0)
    assert (len(launches), len({launch.program for launch in launches})) == (14, 3)
    launches.clear()
    grouped("reference", PROGRAMS["sum"], x, torch.arange(4000).clamp(max=1000), 2000, 0)
    assert (len(launches), len({launch.program for launch in launches})) == (4, 2)
    assert sum(torch.Size(launch.shape).numel() for launch in launches) <= 2 * 4000 + 2000


@pytest.mark.parametrize("backend", ["cuda-sim", "musa-sim", "ascend-sim"])
def test_the_emulators_give_the_same_bits(backend):
    if not next(b for b in registry.backends() if b.name == backend).available:
        pytest.skip(f"no {backend}")
    x, keys, program = values((3, 7)), torch.tensor([2, 0, 2, 2, 0, 2, 2]), PROGRAMS["sum"]
    for run, arguments in [(scanned, (1, 3)), (grouped, (keys, 3, 1)), (masked, (keys > 0, (1,)))]:
        want = run("reference", program, x, *arguments)
        assert_same_bits(run(backend, program, x, *arguments), want)

"""The override's defaults, its refusals and warnings, and a verdict that is clean only if true."""

import _thread
import functools
import inspect
import itertools
import multiprocessing
import os
import queue
import random
import subprocess
import sys
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime import _private
from reduce_runtime._override.audit import ledger

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
X = values((4, 6))
UNSERVED = functools.partial(X.igamma, X)
SPARSE = torch.eye(3).to_sparse()
#: One that is collected leaves its names in `torch.ops`, where a later export stumbles on them.
lasting_library = functools.cache(lambda name: torch.library.Library(name, "FRAGMENT"))


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture(scope="module")
def _registered():
    """Overrides within this one need not register their kernels again, and so start at once."""
    with rr.override(strict=False):
        yield


nested = pytest.mark.usefixtures("_registered")


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def verdicts(program, **options):
    with rr.override(**options) as handle:
        program()
    first, second = handle.report().splitlines()[:2]
    assert first.startswith("This run has the same bits") is handle.reproducible
    return handle.reproducible, first, second


def train(optimizer=torch.optim.AdamW, **options):
    model = nn.Sequential(nn.Linear(6, 5), nn.GELU(), nn.LayerNorm(5), nn.Linear(5, 3))
    optimizer = optimizer(model.parameters(), **options)
    data = list(zip(torch.rand(4, 6), torch.randint(3, (4,)), strict=True))
    for x, y in DataLoader(data, batch_size=2, shuffle=True):
        F.cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@nested
def test_an_ordinary_training_script_is_clean():
    clean, first, second = verdicts(train)
    release = ".".join(torch.__version__.split(".")[:2])
    everywhere = f"This run has the same bits on any machine with torch {release}."
    assert clean and first == everywhere and "accumulate_gradients" in second
    assert verdicts(lambda: X @ X.T)[1:] == (
        everywhere,
        "Nothing seen depends on the batch or on padding, unless the program sums over them.",
    )


@nested
@pytest.mark.parametrize(("name", "call"), [("igamma", UNSERVED), ("norm", SPARSE.norm)])
def test_a_refusal_names_the_line_and_both_ways_out_and_stays_in_the_report(name, call):
    with rr.override() as handle, pytest.raises(rr.BackendError) as refusal:
        line = next_line()
        call()
    for part in (f"serve {name}:", line, f'allow=["{name}"]', f"--allow {name}", "--no-strict"):
        assert part in str(refusal.value)
    assert [(found, n) for (found, _), n in handle.refused.items()] == [(name, 1)]
    assert not handle.reproducible and f"refused {name}" in handle.report().splitlines()[0]
    assert "Refused, outside the promise: 1 call" in handle.report()


@nested
def test_a_refusal_in_a_backward_pass_names_the_node_and_the_line():
    with rr.override(allow="linalg_lstsq"), pytest.raises(rr.BackendError) as refusal:
        loss = torch.linalg.lstsq(torch.eye(2), torch.ones(2, 1, requires_grad=True))[0].sum()
        line = next_line()
        loss.backward()
    assert "serve linalg_pinv" in str(refusal.value)
    assert f"{line}, in LinalgLstsqBackward0" in str(refusal.value)


def test_a_devices_backward_thread_finds_the_line_that_waits_for_it(monkeypatch):
    """As on a device, the thread that asks has no frame of the program's."""
    from reduce_runtime._override.audit.ledger import caller

    x, found = torch.ones((), requires_grad=True), queue.Queue()
    loss = -x
    monkeypatch.setattr(_private, "autograd_node", lambda: loss.grad_fn)
    _private.require("run_backward")

    def hook(gradient):
        _thread.start_new_thread(list, (map(found.put, itertools.starmap(caller, [()])),))
        found.put(found.get(timeout=60))

    x.register_hook(hook)
    line = next_line()
    loss.backward()
    assert found.get_nowait() == ("NegBackward0", line)


@nested
def test_without_strict_each_operator_warns_once():
    with warnings.catch_warnings(record=True) as caught, rr.override(strict=False) as handle:
        warnings.simplefilter("always")
        for _ in range(2):
            X.igamma(X), X.clone().igamma_(X), SPARSE.norm(), torch.randn(1)
    assert [str(one.message).split()[0] for one in caught] == ["igamma", "norm"]
    assert {one.filename for one in caught} == {__file__}
    assert not handle.reproducible and not handle.refused


@nested
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("allow", "call"),
    [
        ("igamma", UNSERVED),
        (["igamma"], lambda: X.clone().igamma_(X)),
        (["igamma_"], UNSERVED),
        (["aten::igamma.out"], lambda: X.igamma(X)),
        ("special_airy_ai, igamma", UNSERVED),
        (["linalg_eigh"], lambda: torch.linalg.eigh(torch.eye(2))),
        (["_linalg_eigh"], lambda: torch.linalg.eigh(torch.eye(2))),
        (["norm"], SPARSE.norm),
    ],
)
def test_allow_lets_through_only_what_it_names(allow, call):
    with rr.override(allow=allow) as handle:
        call()
        assert not handle.reproducible and "(allowed)" in handle.report()
        with pytest.raises(rr.BackendError, match="igammac"):
            X.igammac(X)


@nested
def test_allow_holds_for_nested_overrides_and_spoils_each_verdict():
    with rr.override() as outer:
        with rr.override(allow=["igamma"]), rr.override() as inner:
            UNSERVED()
        assert not (outer.reproducible or inner.reproducible)
        with pytest.raises(rr.BackendError):
            UNSERVED()
    assert verdicts(X.sum, allow=["igamma", "norm"])[0]


@nested
def test_an_operator_that_is_defined_later_may_get_its_kernels_after_its_first_mention():
    with rr.override(allow=["unhurried::one"]):
        library = lasting_library("unhurried")
        library.define("one() -> Tensor")
        library.impl("one", lambda: torch.ones(1), "CPU")
        one = torch.ops.unhurried.one.default
        library.impl("one", lambda: torch.ones(1), "BackendSelect", allow_override=False)
        assert one() == 1


@nested
def test_allow_may_name_an_operator_that_is_defined_later():
    with rr.override(allow=["allowed::twice"]) as handle:
        library = lasting_library("allowed")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CPU")
        assert_same_bits(torch.ops.allowed.twice(X), X + X)
    assert "it allowed allowed::twice" in handle.report()


@pytest.mark.parametrize(
    ("allow", "error", "cause"),
    [
        (["igama"], ValueError, "did you mean 'igamma'"),
        (["torch.linalg.eigh"], ValueError, "did you mean 'linalg_eigh'"),
        ([""], ValueError, "is not one"),
        ([torch.igamma], TypeError, "names of operators"),
        (True, TypeError, "names of operators"),
    ],
)
def test_a_wrong_name_to_allow_is_an_error(allow, error, cause):
    with pytest.raises(error, match=cause):
        rr.override(allow=allow)


def under_autocast():
    with torch.autocast("cpu"):
        X @ X.T


def autocast_by_hand():
    torch.set_autocast_enabled("cpu", True)
    torch.set_autocast_enabled("cpu", False)


class Rounding(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def under(mode):
    with mode:
        F.linear(X, X)


def in_a_worker(function):
    list(DataLoader([0], num_workers=1, collate_fn=function, multiprocessing_context="fork"))


def regrouped(transform, root):
    def uses(x):
        y = x.contiguous()
        return y.sin() + y.cos() + x.exp()

    x = values((3, 4, 5)).mT.requires_grad_()
    torch.autograd.backward([root(transform(uses)(x).sum())], [torch.ones(())])


SPOILED = {
    "its copy in another layout": lambda: regrouped(torch.vmap, lambda y: y),
    "use only the copy": lambda: regrouped(lambda f: f, torch.autograd.graph.get_gradient_edge),
    "write torch.Generator().manual_seed": lambda: torch.rand(1, generator=torch.Generator()),
    "in a child process, it drew from a torch.Generator": lambda: in_a_worker(
        lambda _: torch.rand(1, generator=torch.Generator())
    ),
    "a seed of its own": lambda: (torch.cuda.manual_seed(1), torch.rand(1), torch.manual_seed(0)),
    "seed() took": lambda: (torch.seed(), torch.manual_seed(0)),
    "a seed from the system": lambda: torch.Generator().seed(),
    "run_decompositions": lambda: torch.export.export(nn.ReLU(), (X,)).run_decompositions(),
    "autocast": under_autocast,
    "no dtype=": autocast_by_hand,
    "the mode Rounding": lambda: under(Rounding()),
    "spawned a process": lambda: multiprocessing.spawn.get_preparation_data("child"),
}


@nested
@pytest.mark.parametrize("cause", SPOILED)
def test_what_strict_lets_run_can_still_spoil_the_verdict(cause):
    clean, first, _ = verdicts(SPOILED[cause])
    assert not clean and cause in first


def through_copies(seed, layout):
    """A gradient through steps that each use a tensor or ask for a contiguous one."""
    choose, leaf = random.Random(seed).choice, values((1, 8, 4, 4), seed=seed).requires_grad_()
    tensors, terms = [torch.empty_like(leaf, memory_format=layout).copy_(leaf)], []
    for k in range(7):
        if k == 0 or choose([True, False, False]):
            spelling = choose([torch.Tensor.contiguous, torch.Tensor.to])
            tensors.append(spelling(choose(tensors), memory_format=torch.contiguous_format))
        else:
            terms.append(choose(tensors) * choose([values(leaf.shape, seed=k), *tensors]))
    roots = [*terms, choose(tensors)]
    return torch.autograd.grad(roots, leaf, [values(leaf.shape, seed=9)] * len(roots))[0]


def test_a_copy_in_another_layout_spoils_the_verdict_if_it_may_change_a_gradient():
    seen = Counter()
    with rr.override(), mock.patch.object(ledger, "doubt") as doubt:
        for seed in range(100):
            plain = through_copies(seed, torch.contiguous_format)
            assert not doubt.called
            same = torch.equal(through_copies(seed, torch.channels_last), plain)
            seen[same, doubt.called] += 1
            doubt.reset_mock()
    assert not seen[False, False]
    assert min(seen[True, False], seen[False, True]) > seen[True, True]


@nested
def test_their_harmless_relatives_do_not():
    def program():
        torch.cuda.manual_seed_all(7), torch.manual_seed(7), torch.cuda.manual_seed(7)
        in_a_worker(lambda _: F.dropout(torch.randn(3)))
        torch.randn(3, device="meta")
        train(torch.optim.NAdam)
        under(FlopCounterMode(display=False))
        under(torch.autocast("cpu", enabled=False))
        with torch.autocast("cpu", torch.bfloat16):
            under(torch.autocast("cpu", enabled=False))
        under(torch.autocast(device_type="cpu", dtype=torch.bfloat16))
        in_a_worker(lambda _: torch.rand(1) * os.getpid())

    clean, first, _ = verdicts(program)
    assert clean, first


@nested
def test_autocast_that_began_earlier_is_seen():
    with torch.autocast("cpu"):
        assert "autocast" in verdicts(lambda: X @ X.T)[1]


@nested
def test_an_error_that_ends_the_block_spoils_the_verdict():
    for error, clean in [(KeyError(), False), (SystemExit(1), False), (SystemExit(0), True)]:
        with pytest.raises(type(error)), rr.override() as handle:
            raise error
        assert handle.reproducible is clean


@nested
def test_a_hook_for_saved_tensors_is_served_within_a_served_call():
    witness, seen = torch.tensor([1, 2.0**24, 1, 1, -(2.0**24), 1, 1]), []

    def pack(x):
        seen.append(witness.sum().item())
        return x

    with rr.override(), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        F.linear(X, X.clone().requires_grad_())
    assert set(seen) == {4}


@nested
def test_what_depends_on_the_batch_is_named():
    x = X.view(2, 2, 6)
    for cause, program in {
        "written by hand": lambda: (x @ x.mT).softmax(-1) @ x,
        "Batch norm in training": lambda: nn.BatchNorm1d(2)(x),
        "weight's gradient": lambda: nn.Linear(6, 1)(x).sum().backward(),
        "Nothing seen": lambda: nn.InstanceNorm1d(2)(nn.BatchNorm1d(2).eval()(x)),
    }.items():
        clean, _, second = verdicts(program)
        assert clean and cause in second


@nested
def test_another_python_program_spoils_the_verdict_and_a_tool_does_not():
    for tool in (
        ["echo", "/lib/python3.11/tool"],
        ["file", "-b", sys.executable],
        ["/usr/bin/x86_64-linux-gnu-gcc-13", "launcher.c", "-I/usr/include/python3.12"],
    ):
        assert verdicts(lambda tool=tool: subprocess.run(tool, executable="true"))[0]
    for start in (
        lambda: subprocess.run([sys.executable, "-c", "pass"]),
        lambda: subprocess.run(args=[sys.executable, "-c", "pass"]),
        lambda: subprocess.run(["env", sys.executable, "-c", "pass"]),
        lambda: os.system(f"{sys.executable} -c pass"),
    ):
        assert "another Python program" in verdicts(start)[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_cannot_turn_its_fusion_back_on():
    model, x = nn.Sequential(nn.Linear(784, 33), nn.GELU()).eval(), values((8, 784))
    with rr.override(), torch.no_grad():
        torch.jit.enable_onednn_fusion(True)
        frozen = torch.jit.freeze(torch.jit.trace(model, x))
        assert not torch.jit.onednn_fusion_enabled()
        assert_same_bits([frozen(x) for _ in range(4)], [model(x)] * 4)


@nested
def test_integer_work_that_is_not_exact_is_served_or_refused():
    @torch.library.custom_op("verdict::noisy", mutates_args=())
    def noisy(ids: torch.Tensor) -> torch.Tensor:
        return (torch.randn(ids.shape) * 1e7).long()

    a, b = values((2, 64, 64), torch.int8)
    with rr.override() as handle:
        assert_same_bits(torch._int_mm(a, b), a.int() @ b.int())
        assert a.median() == a.flatten().sort().values[2047] and handle.reproducible
        a.mode(), a.median(0)
        with pytest.raises(rr.BackendError):
            noisy(a)
    assert [handle.served[name] for name in ("_int_mm", "mode", "median")] == [1, 1, 1]

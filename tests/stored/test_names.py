"""The reductions, functions and operators that a stored file names are still found."""

import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reduce_runtime as rr
import stored_names
from helpers import assert_same_bits
from reduce_runtime import plugin
from stored_names import X

FILES = Path(__file__).with_name("files")
VERSIONS = ["0.1.0", "0.2.0", "0.3.0"]

pytestmark = pytest.mark.usefixtures("on_the_reference")
loads_programs = pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote the file")


def keys(program):
    operator = torch.ops.reduce_runtime.reduce.default
    return [node.args[2] for node in program.graph.nodes if node.target is operator]


@loads_programs
@pytest.mark.parametrize(("version", "count"), list(zip(VERSIONS, [4, 7, 7], strict=True)))
def test_exported_custom_reductions_run(version, count):
    model = torch.export.load(FILES / f"reductions-{version}.pt2").module()
    assert_same_bits(model(X), stored_names.Model()(X)[:count])


@loads_programs
def test_a_new_program_does_not_name_the_former_code_of_exp():
    former, stored = (keys(torch.export.load(FILES / f"reductions-{v}.pt2")) for v in VERSIONS[1:])
    assert keys(torch.export.export(stored_names.Model(), (X,))) == stored
    changed = [new.partition("#")[0] for old, new in zip(former, stored, strict=True) if old != new]
    assert changed == ["stored exp", "stored wide exp", "stored waves"]


def test_a_former_key_does_not_fit_another_definition():
    key = "stored exp#" + "0" * 32
    with pytest.raises(RuntimeError, match="not defined here"):
        torch.ops.reduce_runtime.reduce([X], None, key, [1], False, None, [], None)


@loads_programs
def test_an_exported_backward_pass_runs():
    program, model = torch.export.load(FILES / "backward-0.1.0.pt2"), stored_names.Loss()
    assert "reduce_runtime.reduce_backward" in str(program.graph)
    loss = model(X)
    stored = program.graph_module(model.weight.detach(), X)
    assert_same_bits(stored, [loss.detach(), *torch.autograd.grad(loss, model.weight)])


@pytest.mark.parametrize("version", VERSIONS)
def test_pickled_functions_are_found(version):
    stored = pickle.loads((FILES / f"functions-{version}.pickle").read_bytes())
    assert len(stored) > 40
    assert stored.items() <= stored_names.public_functions().items()


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_the_package():
    modules = {
        "logsumexp": "_functions.totals",
        "vecdot": "_functions.linalg",
        "rms_norm": "_ops.norms",
        "ddp_hook": "distributed._all_reduce",
    }
    stored = "".join(f"creduce_runtime.{module}\n{name}\n" for name, module in modules.items())
    stored = f"({stored}t.".encode()
    code = f"import pickle; print(*(f.__name__ for f in pickle.loads({stored!r})))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [*modules]


def test_a_pickled_class_of_the_plugin_interface_is_found():
    assert pickle.loads(b"creduce_runtime._runtime.groups\nGroups\n.") is plugin.Groups


def test_a_new_pickle_names_an_operation_by_its_public_module():
    stored = pickle.dumps([rr.var, rr.softmax, rr.map, rr.functional.linear])
    texts = [text for _, text, _ in pickletools.genops(stored) if "reduce_runtime" in str(text)]
    assert set(texts) == {"reduce_runtime", "reduce_runtime.functional"}
    assert pickle.loads(pickle.dumps((rr.sum, rr.amax))) == (rr.sum, rr.amax)

"""`reduce-runtime run --probe` names what moves, and changes nothing."""

import torch
import torch.nn.functional as F

from helpers import assert_same_bits, needs_override, values
from reduce_runtime.cli import main
from tiny_models import Encoder, convolutional

pytestmark = needs_override


def probed(program):
    from reduce_runtime._override.probe import Probe

    probe = Probe()
    try:
        return program(), probe
    finally:
        probe.remove()


def test_it_names_the_operator_the_caller_the_cause_and_the_cure():
    layer, x, long = torch.nn.Linear(700, 300), values((8, 700)), values((1_000_003,))

    def program():
        layer(x)
        long.sum()
        x.abs(), x.amax(1)

    _, probe = probed(program)
    line = program.__code__.co_firstlineno
    found = {key: (finding.causes, finding.group) for key, finding in probe.findings.items()}
    assert found.pop(("sum", f"test_probe.py:{line + 2}")) == ({"threads"}, "reductions")
    causes, group = found.pop(("linear", f"Linear, test_probe.py:{line + 1}"))
    assert "batch" in causes and group == "matmul" and not found
    assert all(0 < finding.share < 1e-3 for finding in probe.findings.values())
    assert "--ops reductions,matmul" in probe.report()


def test_it_changes_neither_results_nor_random_numbers():
    def program():
        torch.manual_seed(0)
        results = []
        for model, x in [
            (Encoder(), torch.randint(10, (4, 9))),
            (convolutional(), torch.randn(4, 3, 9, 9)),
        ]:
            optimizer = torch.optim.AdamW(model.parameters())
            F.cross_entropy(model(x), torch.arange(4)).backward()
            optimizer.step()
            results += model.state_dict().values()
        return [*results, torch.rand(3), torch.tensor(torch.get_num_threads())]

    with torch.random.fork_rng(devices=[]):
        actual, probe = probed(program)
        assert_same_bits(actual, program())
    assert not probe.unserved
    assert {"linear", "batch_norm", "addcdiv_"} <= {operator.name for operator, _ in probe.calls}


def test_it_lists_what_no_group_serves_and_random_numbers():
    def program():
        x = torch.ones(1, 1, 3, 3, 3, requires_grad=True)
        F.conv2d(x[0], x[0, :, :, :2, :2]).exp().sum().backward()
        torch.ops.aten.thnn_conv2d(x[0], x[0], [3, 3]).sum().backward()
        torch.special.airy_ai(x), torch.arange(3).cumsum(0), torch.rand(1, device="meta")
        torch.randn(2), torch.randperm(2)

    with torch.random.fork_rng(devices=[]):
        _, probe = probed(program)
    line = program.__code__.co_firstlineno
    assert probe.unserved == {
        ("_slow_conv2d_forward", f"test_probe.py:{line + 3}"),
        ("_slow_conv2d_backward", f"SlowConv2DBackward0, test_probe.py:{line + 3}"),
        ("special_airy_ai", f"test_probe.py:{line + 4}"),
    }
    assert {name for name, _ in probe.random} == {"randn", "randperm"}
    assert f"special_airy_ai, called by test_probe.py:{line + 4}" in probe.report()
    assert "randn, called by" in probe.report()


def test_it_lists_what_a_strict_run_would_refuse_and_no_more():
    def program():
        x = values((2, 3, 8)).requires_grad_()
        torch.cdist(x, x).sum().backward()
        torch.linalg.svdvals(x.detach())
        F.interpolate(torch.ones(1, 1, 9, 9, dtype=torch.uint8), 4, mode="bilinear", antialias=True)
        with torch.no_grad():
            layer(x)

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    unserved = {name for name, _ in probed(program)[1].unserved}
    assert unserved == {"_linalg_svd"}


def test_it_does_not_mix_with_the_override(capsys):
    assert main(["run", "--probe", "--ops", "all", "train.py"]) == 2
    assert "leave out --ops" in capsys.readouterr().err

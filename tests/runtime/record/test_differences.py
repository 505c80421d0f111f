"""Each planted fault is placed exactly, and what is no difference is none."""

import dataclasses
import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import recorded_program
import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from reduce_runtime._record.file import Reader

pytestmark = [needs_override, pytest.mark.usefixtures("override")]


def line_of(text):
    lines = inspect.getsource(recorded_program).splitlines()
    return f"recorded_program.py:{next(k for k, x in enumerate(lines, 1) if text in x)}\n"


def assert_says(outcome, status, *parts):
    assert outcome[0] == status and all(part in outcome[1] for part in parts), outcome[1]


@pytest.fixture(scope="module")
def plain(record, override):
    return record()


def test_recording_changes_no_result_no_random_number_and_no_count(tmp_path):
    def run():
        with rr.override() as handle:
            return [*recorded_program.train(steps=2), torch.get_rng_state()], handle.served

    expected, served = run()
    call = nn.Module.__call__
    with rr.record(tmp_path / "a.rec") as recording:
        actual, counts = run()
    assert_same_bits(actual, expected)
    assert (counts, recording.steps) == (served, 2) and nn.Module.__call__ is call
    assert recording.digest == Reader(tmp_path / "a.rec").ending["digest"] is not None


@pytest.mark.parametrize("change", [{"log": 1, "reorder": 1}, {"fused": 1}, {"detail": "none"}])
def test_logging_order_and_detail_are_no_difference(record, compare, plain, change):
    digest = Reader(plain).ending["digest"]
    assert_says(compare(plain, record(**change)), 0, "agree", "5 steps", f"digest is {digest}")


@pytest.mark.parametrize(
    ("change", "parts"),
    [
        ({"flip": 2}, ["step 2", "\nlinear is the first", "right (Linear)", "  weight differs"]),
        ({"flip": 2, "log": 1, "reorder": 1}, ["\nlinear is", "right.weight, from bitwise_xor_"]),
        ({"swap": 3}, ["step 3", "\nembedding is", "indices differs", line_of("[[1, 0]]")]),
        ({"seed": 1}, ["step 1", "\nnormal_ is", "random key differs", "seed 0", "seed 1"]),
        ({"lr": 0.02}, ["step 1", "\nmul_ is", "AdamW.step", "0.9998"]),
    ],
)
def test_an_input_that_differs_is_named(record, compare, plain, change, parts):
    other = record(**change)
    for outcome in (compare(plain, other), compare(other, plain)):
        assert_says(outcome, 1, *parts)
        assert "at fault" not in outcome[1] and outcome[1].count("differs:") == 1


@pytest.mark.parametrize(
    ("backend", "operator", "module", "line"),
    [
        ("gelu", "gelu", "Net", "F.gelu"),
        ("gelu_backward-back", "gelu_backward", "GeluBackward0 of Net", "F.gelu"),
        ("layer_norm", "layer_norm", "norm (LayerNorm)", "self.norm(self"),
        ("linear-back", "linear backward", "head (Linear)", "self.head("),
    ],
)
def test_a_misrounding_operator_is_blamed(record, compare, plain, backend, operator, module, line):
    outcome = compare(plain, record(backend=backend, reorder=1, steps=1))
    assert_says(outcome, 1, "step 1", f"\n{operator} is at fault", f"module  {module}\n")
    assert_says(outcome, 1, line_of(line), "float32[4, 5, 8]")


def test_a_step_without_detail_gives_the_way_to_record_it(record, compare, plain):
    outcome = compare(plain, record(flip=5))
    assert_says(outcome, 1, "step 5", f"rr.record('{plain.stem}.step5.rec', detail=5)")
    outcome = compare(record(detail=5), record(detail=[5], flip=5))
    assert_says(outcome, 1, "step 5", "\nlinear is the first", "right.weight")


def test_a_longer_run_is_not_equal(record, compare, plain):
    assert_says(compare(plain, record(steps=6, detail="none")), 1, "step 6", "[1] has ended")


@dataclasses.dataclass
class Output:
    values: torch.Tensor


class Wrapped(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


def test_without_an_optimizer_a_module_ends_a_step(record, compare):
    def infer(late=0.0, scale=1.0):
        torch.manual_seed(0)
        model = Wrapped(3, 2)
        for step in range(1, 5):
            y = model(torch.ones(3) + late * (step == 4)).values
        (y * scale).sum().backward()

    path = record(infer, "none")
    assert [step.kind for step in Reader(path)] == ["module"] * 4 + ["rest"]
    assert_says(compare(path, record(infer, "none", late=1.0)), 1, "step 4", "results differ")
    assert_says(compare(path, record(infer, "none", scale=2.0)), 1, "step 5", "results differ")


def test_what_follows_training_is_covered(record, compare):
    def train_and_use(value):
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        torch.optim.SGD(model.parameters()).step()
        model(torch.full((2,), value))

    first, second = (record(train_and_use, value=value) for value in (1.0, 2.0))
    assert_says(compare(first, second), 1, "step 2", "\nfull is the first", "fill_value differs")
    assert Reader(first).ending["digest"] != Reader(second).ending["digest"]


def test_a_program_with_neither_is_one_step_of_all_its_calls(record, compare):
    def simulate(scale=1.0, log=False):
        x = torch.empty(4).half().float()
        for half in ([0, 1], [2, 3]):
            x[half] = torch.arange(2.0)
        y = rr.cumsum(x, 0) * scale
        return log and y.max().item()

    path = record(simulate)
    assert Reader(path).ending["steps"] == 1
    assert_says(compare(path, record(simulate, "none")), 0, "agree", "operators")
    assert_says(compare(path, record(simulate, log=True)), 0, "agree", "logging")
    assert_says(compare(path, record(simulate, scale=1.5)), 1, "\nmul is the first", "1.5")
    assert_says(compare(path, record(simulate, "none", scale=1.5)), 1, "detail=1")


def rounds(k):
    x = torch.ones(3)
    for _ in range(2 + k):
        x = x + x.sum()


def indexed(k):
    torch.zeros(3)[torch.tensor([k])] = 1.0


def indexed_into_nothing(k):
    torch.empty(3).scatter_(0, torch.tensor([0]), k)


def asserted(k):
    assert (torch.tensor([1.0 + k]) * 2).isfinite().all()


def beside_a_tensor(k):
    nn.Identity()((torch.ones(1), [Output(torch.tensor([k]))]))


def distribution(k):
    nn.Identity()((torch.ones(1), torch.distributions.Normal(float(k), 1.0)))


def keys(k):
    nn.Identity()({"ab"[k]: torch.ones(1), "ba"[k]: torch.zeros(1)})


def statistics(k):
    norm = nn.BatchNorm1d(1, momentum=0.1 + k / 2)
    optimizer = torch.optim.SGD(norm.parameters())
    norm(torch.arange(4.0)[:, None])
    optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        rounds,
        indexed,
        indexed_into_nothing,
        asserted,
        beside_a_tensor,
        distribution,
        keys,
        statistics,
    ],
)
def test_other_results_give_another_digest_and_verdict(record, compare, program):
    paths = [record(program, k=k) for k in (0, 1)]
    assert_says(compare(*paths), 1, "The runs part")
    assert len({Reader(path).ending["digest"] for path in paths}) == 2


def test_the_order_of_threads_is_no_difference(record, compare):
    def serve(requests):
        with ThreadPoolExecutor(1) as pool:
            list(pool.map(nn.ReLU(), torch.tensor(requests)))

    path = record(serve, requests=[1, 2])
    assert_says(compare(path, record(serve, requests=[2, 1])), 0, "agree")
    assert_says(compare(path, record(serve, requests=[2, 3])), 1, "results differ")


def test_transforms_run_as_they_do_unrecorded(record):
    def per_sample():
        results.append(torch.vmap(torch.func.grad(lambda x: x.exp().sum() * 2))(torch.ones(3, 2)))

    results = []
    per_sample(), record(per_sample)
    assert_same_bits(*results)


def test_runs_that_compute_nothing_are_not_called_equal(record, compare):
    path = record(lambda: None)
    assert_says(compare(path, path), 1, "nothing to compare")


def test_a_write_through_numpy_blames_no_operator(record, compare):
    def edit(value):
        x = torch.ones(3) + 1
        x.numpy()[0] = value
        return nn.Tanh()(x)

    outcome = compare(record(edit, value=2), record(edit, value=3))
    assert_says(outcome, 1, "\ntanh is the first", "self differs")


def test_an_optimizer_within_another_makes_no_step_and_frozen_weights_are_not_read(record):
    class Outer(torch.optim.Optimizer):
        def step(self):
            self.inner.step()

    def train():
        weights = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(7), False)]
        outer = Outer(weights, {})
        outer.inner = torch.optim.SGD(weights)
        weights[0].sum().backward()
        outer.step()

    step, rest = Reader(record(train))
    assert (step.kind, rest.kind) == ("optimizer", "rest")
    assert [x.outline for x in step.calls[-1].inputs] == ["float32[2]"] * 2
    assert step.calls[-1].inputs[0].digest == rr.digest(torch.ones(2))


def test_the_page_shows_both_runs_and_loads_nothing(record, compare, tmp_path):
    def run(value):
        type("<img src=x>", (nn.Tanh,), {})()(torch.tensor([value]))

    compare(record(run, value=1.0), record(run, value=2.0), "--html", page := tmp_path / "a.html")
    text = page.read_text()
    assert all(rr.digest(torch.tensor([value])) in text for value in (1.0, 2.0))
    assert "&lt;img src=x&gt;" in text and not re.search(r"<(img|script|link)|https?:|url\(", text)

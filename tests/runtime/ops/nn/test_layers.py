"""Softmax, cross entropy and the norms: torch's values and errors, and our bits."""

import itertools
import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, slow_except, values

OURS = SimpleNamespace(**vars(rr.functional), softmax=rr.softmax, log_softmax=rr.log_softmax)
CLASSES = torch.tensor([[0, 3, -100], [2, -100, 1]])


def running(x):
    return torch.linspace(-1, 1, 4, dtype=x.dtype), torch.linspace(1, 2, 4, dtype=x.dtype)


def loss(**options):
    return lambda lib, x, w, b: lib.cross_entropy(x, CLASSES, **options)


#: Each takes a library, an input of shape (2, 4, 3), and two vectors of 4.
LAYERS = {
    "softmax": lambda lib, x, w, b: lib.softmax(x, -1),
    "softmax of columns": lambda lib, x, w, b: lib.softmax(x, 1),
    "log_softmax": lambda lib, x, w, b: lib.log_softmax(x, 1),
    "layer_norm": lambda lib, x, w, b: lib.layer_norm(x.mT, (4,), w, b),
    "bare layer_norm": lambda lib, x, w, b: lib.layer_norm(x, [4, 3], eps=0.1),
    "rms_norm": lambda lib, x, w, b: lib.rms_norm(x.mT, (4,), w),
    "group_norm": lambda lib, x, w, b: lib.group_norm(x, 2, w, b),
    "batch_norm": lambda lib, x, w, b: lib.batch_norm(x, None, None, w, b, True),
    "frozen batch_norm": lambda lib, x, w, b: lib.batch_norm(x, *running(x), w, b),
    "cross_entropy": loss(),
    "summed cross_entropy": loss(reduction="sum"),
    "smoothed cross_entropy": loss(label_smoothing=0.2, reduction="none"),
    "weighted cross_entropy": lambda lib, x, w, b: lib.cross_entropy(x, CLASSES, running(x)[1]),
    "weighted and smoothed": lambda lib, x, w, b: lib.cross_entropy(
        x, CLASSES, running(x)[1], label_smoothing=0.1
    ),
    "cross_entropy of shares": lambda lib, x, w, b: lib.cross_entropy(
        x, (x * 0.3).flip(0), w, label_smoothing=0.1
    ),
    "cross_entropy of one row": lambda lib, x, w, b: lib.cross_entropy(w, torch.tensor(2)),
}

pytestmark = pytest.mark.usefixtures("on_the_reference")


def normal(shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.manual_seed(seed)).to(dtype)


def sample(dtype=torch.float64):
    shapes = [(2, 4, 3), (4,), (4,)]
    return [normal(shape, dtype, seed).requires_grad_() for seed, shape in enumerate(shapes)]


def with_gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    g = normal(y.shape, torch.bfloat16, 9).to(y.dtype)
    return y, *[x for x in torch.autograd.grad(y, inputs, g, allow_unused=True) if x is not None]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_results_and_gradients_are_torchs(name, dtype):
    ours = with_gradients(partial(LAYERS[name], OURS), *sample(dtype))
    exact = with_gradients(partial(LAYERS[name], F), *[x.double() for x in sample(dtype)])
    assert {y.dtype for y in ours} == {dtype}
    for got, want in zip(ours, exact, strict=True):
        # The default eps of rms_norm depends on the dtype, by less than this.
        bound = 8 * torch.finfo(dtype).eps * want.abs().max().item()
        assert_close(got.double(), want, rtol=0, atol=bound)


@pytest.mark.parametrize("name", slow_except(LAYERS, "softmax", "cross_entropy"))
def test_first_and_second_derivatives_match_finite_differences(name):
    function = partial(LAYERS[name], OURS)
    assert gradcheck(
        function, sample(), check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert gradgradcheck(function, sample(), check_fwd_over_rev=True, fast_mode=True)


def every_layer(x, w, b):
    return tuple(layer(OURS, x, w, b) for layer in LAYERS.values())


@pytest.mark.slow
def test_the_cpu_and_other_layouts_give_the_references_bits():
    x, w, b = sample(torch.float32)
    for name, layer in LAYERS.items():
        expected = with_gradients(partial(layer, OURS), x, w, b)
        with rr.use_backend("cpu"):
            for same in (x, x.permute(2, 1, 0).contiguous().permute(2, 1, 0)):
                assert_same_bits(with_gradients(partial(layer, OURS), same, w, b), expected, name)


@pytest.mark.slow
def test_compiled_exported_and_batched_layers_keep_their_bits():
    class Model(torch.nn.Module):
        def forward(self, x, w, b):
            return every_layer(x, w, b)

    def run(function):
        inputs = sample(torch.float32)
        results = function(*inputs)
        return *results, *[
            torch.autograd.grad(y, inputs[0], torch.ones_like(y) * 0.3, retain_graph=True)[0]
            for y in results[:-1]
        ]

    torch.compiler.reset()
    expected = run(every_layer)
    compiled = torch.compile(every_layer, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = sample(torch.float32)
    assert_same_bits(compiled(*inputs), expected[: len(LAYERS)])
    assert_same_bits(
        run(torch.export.export(Model(), tuple(inputs), strict=False).module()), expected
    )
    for name in ("softmax", "layer_norm", "cross_entropy"):
        function = partial(LAYERS[name], OURS)
        traced = torch.compile(function, backend="aot_eager", fullgraph=True)
        assert_same_bits(with_gradients(traced, *inputs), with_gradients(function, *inputs), name)

    x, w, b = (t.detach() for t in inputs)
    batch = torch.stack([x, x.flip(1) * 2])
    for name, layer in LAYERS.items():
        gradient = torch.func.grad(lambda x, w, f=layer: rr.vector_norm(f(OURS, x, w, b)), (0, 1))
        alone = [torch.stack(g) for g in zip(*(gradient(one, w) for one in batch), strict=True)]
        assert_same_bits(torch.vmap(gradient, (0, None))(batch, w), alone, name)


@pytest.mark.parametrize("function", [rr.softmax, rr.log_softmax])
def test_padding_does_not_move_a_softmax(function):
    x, g = values((3, 37)), values((3, 37), seed=1)
    absent = -math.inf if function is rr.log_softmax else 0

    def run(x, g, **options):
        x = x.clone().requires_grad_()
        y = function(x, 1, **options)
        return y, torch.autograd.grad(y, x, g)[0]

    expected = run(x, g)
    trailing = run(F.pad(x, (0, 30), value=-math.inf), F.pad(g, (0, 30)))
    assert_same_bits([y[:, :37] for y in trailing], expected)
    mask = torch.arange(111) % 3 == 1
    spread, grads = torch.full((2, 3, 111), math.nan)
    spread[:, mask], grads[:, mask] = x, g
    y, dx = run(spread, grads, where=mask)
    assert_same_bits([y[:, mask], dx[:, mask]], expected)
    assert (y[:, ~mask] == absent).all() and not dx[:, ~mask].any()
    assert (function(x, 1, where=torch.tensor(False)) == absent).all()


def test_softmax_takes_dtype_out_scalars_and_empty_tensors():
    x = values((3, 5), torch.bfloat16)
    assert_same_bits(rr.softmax(x, 1, dtype=torch.float32), rr.softmax(x.float(), 1))
    assert_same_bits(rr.softmax(x.int(), 1, torch.float32), rr.softmax(x.int().float(), 1))
    expected = rr.softmax(x, 0)
    assert rr.softmax(x, 0, out=x) is x
    assert_same_bits(x, expected)
    assert rr.softmax(torch.tensor(3.0), 0) == 1
    for shape in [(0, 3), (3, 0)]:
        assert rr.softmax(torch.ones(shape), 1).shape == shape
        assert rr.functional.layer_norm(torch.ones(shape), shape[1:]).shape == shape


def test_ignored_targets_do_not_move_a_loss():
    scores, targets = values((99, 7)), torch.arange(99) % 7
    for options in [{}, {"label_smoothing": 0.1}, {"weight": values((7,)).abs()}]:
        function = partial(rr.functional.cross_entropy, **options)
        expected = with_gradients(partial(function, target=targets), scores)
        padded = F.pad(scores, (0, 0, 5, 9), value=math.nan), F.pad(targets, (5, 9), value=-100)
        total, gradient = with_gradients(partial(function, target=padded[1]), padded[0])
        assert_same_bits((total, gradient[5:-9]), expected)
        assert not gradient[:5].any()


def test_a_half_precision_loss_counts_its_rows_exactly():
    scores = torch.zeros(65536, 2, dtype=torch.float16, requires_grad=True)
    rr.functional.cross_entropy(scores, torch.zeros(65536, dtype=torch.int64)).backward()
    assert (scores.grad.abs() == 2.0**-17).all()


@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.float32, torch.float64),
    ],
)
def test_probabilities_and_their_weights_widen_the_loss(dtypes):
    x, shares, weight = map(torch.Tensor.to, values((3, 4, 4)).tanh(), dtypes)
    ours, theirs = (
        with_gradients(partial(lib.cross_entropy, target=shares.abs(), weight=weight[0].abs()), x)
        for lib in (rr.functional, F)
    )
    assert_close(ours, theirs, rtol=0.02, atol=0.01)


def test_cross_entropy_keeps_nothing_as_large_as_its_input_but_the_input():
    x, saved = values((8, 100)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        rr.functional.cross_entropy(x, torch.arange(8))
    assert [t.data_ptr() for t in saved if t.numel() >= 100] == [x.data_ptr()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_running_statistics(dtype):
    x = (normal((5, 4, 7), dtype) + 3).contiguous()
    ours, theirs, transposed = (running(torch.ones(1)) for _ in range(3))
    for _ in range(2):
        y = rr.functional.batch_norm(x, *ours, training=True, momentum=0.3)
        assert_close(y, F.batch_norm(x, *theirs, training=True, momentum=0.3))
        other = x.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        rr.functional.batch_norm(other, *transposed, training=True, momentum=0.3, backend="cpu")
    assert_close(ours, theirs)
    assert_same_bits(transposed, ours)
    rr.functional.batch_norm(x[:0], *transposed, training=True)
    assert_same_bits(transposed, ours)


def test_channels_last_stays_channels_last():
    x = normal((2, 4, 3, 5)).contiguous(memory_format=torch.channels_last)
    for layer in ("group_norm", "batch_norm", "frozen batch_norm"):
        arguments = (x, *sample()[1:])
        assert LAYERS[layer](OURS, *arguments).stride() == LAYERS[layer](F, *arguments).stride()


def ulps(got, want):
    """The worst error, in units of the last place of the largest result."""
    unit = np.spacing(np.float32(want.abs().max().item()))
    return (got.double() - want).abs().max().item() / unit


@pytest.mark.parametrize("mean", [0, 100, 1e4])
@pytest.mark.parametrize("width", [64, 1000, 4096])
def test_norms_are_within_four_ulp_whatever_the_mean(mean, width):
    x = (normal((8, width)) + mean).float()
    for layer in (
        lambda lib, x: lib.layer_norm(x, (width,)),
        lambda lib, x: lib.rms_norm(x, (width,), eps=1e-6),
        lambda lib, x: lib.group_norm(x.view(8, 4, -1), 2),
        lambda lib, x: lib.batch_norm(x.T, None, None, training=True),
    ):
        assert ulps(layer(OURS, x), layer(F, x.double())) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        lambda lib, x, w: lib.softmax(x, 1),
        lambda lib, x, w: lib.log_softmax(x, 1),
        lambda lib, x, w: lib.cross_entropy(x, torch.arange(8)),
        lambda lib, x, w: lib.layer_norm(x, w.shape, w),
        lambda lib, x, w: lib.rms_norm(x, w.shape, w, 1e-6),
    ],
)
def test_the_worst_error_of_a_result_or_gradient_is_at_most_twice_torchs(layer):
    errors = []
    for seed, scale, width in itertools.product(range(6), (1, 3, 10), (64, 768, 5000)):
        x, w = (normal((8, width), seed=seed) * scale).float(), normal((width,), torch.float32, 99)
        exact = with_gradients(partial(layer, F), x.double(), w.double())
        both = [with_gradients(partial(layer, lib), x, w) for lib in (OURS, F)]
        errors.append([list(map(ulps, results, exact)) for results in both])
    ours, theirs = np.max(errors, 0)
    assert (ours <= np.maximum(4, 2 * theirs)).all(), (ours, theirs)


X, W = torch.ones(2, 4, 3), torch.ones(4)
MISTAKES = [
    lambda lib: lib.softmax(X, 3),
    lambda lib: lib.softmax(X.long(), 1),
    lambda lib: lib.log_softmax(X.cfloat(), 1),
    lambda lib: lib.softmax(X, (0, 1)),
    lambda lib: lib.layer_norm(X, (4,)),
    lambda lib: lib.layer_norm(X, ()),
    lambda lib: lib.layer_norm(X, 3),
    lambda lib: lib.layer_norm(X, (3,), W),
    lambda lib: lib.layer_norm(X, (3,), W[:3].double()),
    lambda lib: lib.layer_norm(X.long(), (3,)),
    lambda lib: lib.rms_norm(X, (4,)),
    lambda lib: lib.group_norm(X, 3),
    lambda lib: lib.group_norm(W, 1),
    lambda lib: lib.group_norm(X, 2, W[:2]),
    lambda lib: lib.batch_norm(X, None, None),
    lambda lib: lib.batch_norm(X, W[:3], W[:3]),
    lambda lib: lib.batch_norm(X, W.double(), W.double(), training=True),
    lambda lib: lib.batch_norm(X[:1, :, :1], None, None, training=True),
    lambda lib: lib.cross_entropy(X, CLASSES + 1),
    lambda lib: lib.cross_entropy(X, CLASSES[:1]),
    lambda lib: lib.cross_entropy(X, CLASSES[:, :2]),
    lambda lib: lib.cross_entropy(X, CLASSES.int()),
    lambda lib: lib.cross_entropy(X, CLASSES.float()),
    lambda lib: lib.cross_entropy(X, CLASSES, W[:3]),
    lambda lib: lib.cross_entropy(X, CLASSES, reduction="all"),
    lambda lib: lib.cross_entropy(X, CLASSES, label_smoothing=2.0),
    lambda lib: lib.cross_entropy(X, CLASSES, ignore_index=1.5),
    lambda lib: lib.cross_entropy(X, X, ignore_index=1),
    lambda lib: lib.cross_entropy(X.long(), CLASSES),
]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_torchs_class_of_error(mistake):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as theirs:
        mistake(F)
    with pytest.raises(theirs.type, match=r"^\w+\(\): "):
        mistake(OURS)
    assert (W == 1).all()

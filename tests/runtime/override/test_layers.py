"""Programs of matmuls, convolutions and attention that work in torch work under the override."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import reduce_runtime as rr
from gradients import normal, with_gradients
from helpers import assert_same_bits, needs_override

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
aten, attention = torch.ops.aten, F.scaled_dot_product_attention


def served():
    return rr.override(ops="all", strict=True)


#: Each is a function, and the shapes of its inputs.
LAYERS = {
    "linear": (F.linear, (2, 4, 6), (5, 6), (5,)),
    "linear of a transpose": (lambda x, w: F.linear(x.transpose(0, 1), w), (2, 4, 6), (5, 6)),
    "mv": (torch.mv, (4, 6), (6,)),
    "bmm": (torch.bmm, (2, 4, 6), (2, 6, 5)),
    "addmm": (lambda *x: torch.addmm(*x, alpha=2), (5,), (4, 6), (6, 5)),
    "matrix times batch": (torch.matmul, (4, 6), (2, 6, 5)),
    "broadcast batches": (torch.matmul, (3, 1, 4, 6), (2, 6, 5)),
    "heads": (lambda a, b: a.transpose(1, 2) @ b, (2, 4, 3, 6), (2, 3, 6, 5)),
    "conv1d": (F.conv1d, (2, 4, 9), (6, 4, 3), (6,)),
    "conv1d, same": (lambda *x: F.conv1d(*x, padding="same"), (2, 4, 9), (6, 4, 2)),
    "conv2d, unbatched": (lambda *x: F.conv2d(*x, stride=2, groups=2), (4, 9, 8), (6, 2, 3, 3)),
    "conv_transpose1d": (F.conv_transpose1d, (2, 4, 9), (4, 6, 3)),
    "conv_transpose2d": (F.conv_transpose2d, (2, 4, 5, 5), (4, 6, 3, 3), (6,)),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), (3, 6, 6)),
    "adaptive, in tiles": (lambda x: F.adaptive_avg_pool2d(x, 2), (2, 3, 6, 6)),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, 4), (3, 6, 6)),
    "softmax": (lambda x: x.softmax(-1), (3, 6)),
    "attention": (attention, (2, 5, 8), (2, 7, 8), (2, 7, 4)),
    "attention with a bias": (attention, (1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8), (5, 7)),
}


def gradients_after_edits(function, shapes):
    """For each tensor that is edited in place after the call, and each that needs a gradient."""
    found = {}
    for edited, wanted in itertools.product(range(len(shapes) + 1), range(len(shapes))):
        leaves = normal(*shapes)
        inputs = [x.clone() if k == wanted else x.detach() for k, x in enumerate(leaves)]
        y = function(*inputs)
        [*inputs, y][edited].mul_(2)
        with contextlib.suppress(RuntimeError):
            found[edited, wanted] = torch.autograd.grad(y, leaves[wanted], y.detach())
    return found


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_edits_in_place_work_where_they_do_in_torch():
    expected = {name: gradients_after_edits(f, shapes) for name, (f, *shapes) in LAYERS.items()}
    with served():
        found = {name: gradients_after_edits(f, shapes) for name, (f, *shapes) in LAYERS.items()}
    for name, cases in expected.items():
        assert cases.keys() <= found[name].keys(), name
        assert_close({case: found[name][case] for case in cases}, cases)


def test_a_bool_mask_may_be_reused_before_the_backward_pass():
    (x,), mask = normal((1, 2, 5, 8)), torch.ones(5, 5, dtype=torch.bool).tril()
    with served():
        expected = torch.autograd.grad(attention(x, x, x, mask).sum(), x)
        y = attention(x, x, x, mask)
        mask.fill_(True)
        assert_same_bits(torch.autograd.grad(y.sum(), x), expected)


def test_the_copies_keep_the_order_in_which_gradients_add():
    (x,) = normal((2, 5, 8), dtype=torch.float32)
    expected = with_gradients(lambda x: rr.functional.scaled_dot_product_attention(x, x, x), [x])
    with served():
        found = with_gradients(lambda x: attention(x, x, x), [x])
    assert_same_bits(found, expected)


def test_a_result_made_without_grad_takes_a_parameter_in_place():
    calls = [(function, normal(*shapes)) for function, *shapes in LAYERS.values()]
    (parameter,) = normal(())
    with served():
        for function, inputs in calls:
            with torch.no_grad():
                y = function(*inputs)
            y += parameter
            assert torch.autograd.grad(y.sum(), parameter)[0] == y.numel()


def flops(function, inputs):
    with FlopCounterMode(display=False) as counter:
        y = function(*inputs)
        forward = counter.get_total_flops()
        torch.autograd.grad(y, inputs, y)
    return forward, counter.get_total_flops()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_flops_are_counted_as_in_torch():
    calls = {name: (function, normal(*shapes)) for name, (function, *shapes) in LAYERS.items()}
    expected = {name: flops(*call) for name, call in calls.items()}
    assert expected["linear"] == (480, 1440)
    with served():
        assert {name: flops(*call) for name, call in calls.items()} == expected


@pytest.mark.slow
def test_a_gradient_penalty_through_a_transformer():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).double()
    (x,), padding = normal((2, 5, 8)), torch.arange(5) >= torch.tensor([[5], [3]])

    def gradients():
        y = layer(x, src_key_padding_mask=padding)
        (g,) = torch.autograd.grad((y * x.detach()).sum(), x, create_graph=True)
        return torch.autograd.grad((g.norm() - 1) ** 2, [x, *layer.self_attn.parameters()])

    with sdpa_kernel(SDPBackend.MATH):
        expected = gradients()
    with served():
        assert_close(gradients(), expected)


def planned_einsum(*operands):
    """With the order that opt_einsum finds."""
    path = [1, 2, 0, 1] if len(operands[0]) > 1 else [0, 1, 0, 1]
    return aten.einsum("ij,jk,kl->il", operands, path=path)


COMPOSITES = {
    "multi_dot": (lambda *x: torch.linalg.multi_dot(x), (40, 30), (30, 30), (30, 10)),
    "chain_matmul": (torch.chain_matmul, (40, 30), (30, 30), (30, 10)),
    "einsum": (planned_einsum, (40, 30), (30, 30), (30, 10)),
    "tensordot": (lambda a, b: torch.tensordot(a, b, ([2, 1], [0, 1])), (8, 5, 7), (7, 5)),
    "tensordot, broadcast": (lambda a, b: torch.tensordot(a.mT, b), (8, 7, 5), (1, 7)),
    "inner": (lambda a, b: torch.inner(a[:, ::2], b), (8, 40), (20,)),
    "cdist": (lambda a, b: torch.cdist(a.float(), b.float()), (30, 9), (5, 9)),
}


@pytest.mark.filterwarnings("ignore:torch.chain_matmul")
@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_has_one_formula_for_any_batch(name):
    function, *shapes = COMPOSITES[name]
    expected = with_gradients(function, normal(*shapes))
    x, *others = normal(*shapes, dtype=torch.bfloat16)
    with served():
        rows = [function(row, *others) for row in x.split(1)]
        assert_same_bits(torch.cat(rows), function(x, *others))
        found = with_gradients(function, normal(*shapes))
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_cdist_of_equal_points_is_zero_and_has_no_gradient():
    x = (normal((30, 4), dtype=torch.float32)[0] + 1000).detach().requires_grad_()
    with served():
        y = torch.cdist(x, x).diagonal()
        assert not y.any()
        assert not torch.autograd.grad(y.sum(), x)[0].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_spellings_of_one_operator_agree(dtype):
    shapes = (4, 30), (4, 30), (7, 30), (7,), (2, 7, 6, 6), (7, 7, 3, 3)
    x, g, w, b, image, kernel = normal(*shapes, dtype=dtype)
    plain, transposed = ([[2, 2], [1, 1], [1, 1], flag, [0, 0], 1] for flag in (False, True))
    with served():
        spellings = [
            (F.linear(x, w, b), torch.addmm(b, x, w.T), torch.addbmm(b, x[None], w.T[None])),
            (x @ w.T, torch.einsum("ij,kj", x, w), torch.linalg.vecdot(x[:, None], w)),
            (
                F.conv2d(image, kernel, b, 2, 1),
                torch.convolution(image, kernel, b, *plain),
                aten._convolution(image, kernel, b, *plain, False, False, True, True),
            ),
            (
                F.conv_transpose2d(image, kernel, b, 2, 1),
                torch.convolution(image, kernel, b, *transposed),
            ),
            (x.softmax(1), aten._softmax(x, 1, False), aten._safe_softmax(x, 1)),
            (
                *torch.autograd.grad(x.softmax(1), x, g),
                aten._softmax_backward_data(g, x.softmax(1), 1, dtype),
            ),
            (
                *torch.autograd.grad(x.log_softmax(1), x, g),
                aten._log_softmax_backward_data(g, x.log_softmax(1), 1, dtype),
            ),
            (
                attention(image, image, image, is_causal=True),
                aten._scaled_dot_product_attention_math(image, image, image, None, 0.0, True)[0],
            ),
        ]
    for number, (first, *others) in enumerate(spellings):
        assert_same_bits(others, [first] * len(others), number)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "options",
    [{}, {"bidirectional": True, "batch_first": True}, {"proj_size": 3, "bias": False}],
)
def test_an_lstm_is_torchs(options):
    torch.manual_seed(0)
    lstm, (x,) = torch.nn.LSTM(4, 6, 2, **options), normal((3, 3, 4), dtype=torch.float32)

    def results():
        packed = [pack_padded_sequence(x, lengths) for lengths in ([3, 3, 3], [3, 2, 1])]
        outputs = [lstm(x), *[(y.data, last) for y, last in map(lstm, packed)]]
        loss = sum((y * y).sum() + (h * h).sum() + c.sum() for y, (h, c) in outputs)
        return outputs, torch.autograd.grad(loss, [x, *lstm.parameters()])

    expected = results()
    with served():
        assert_close(results(), expected)


@pytest.mark.parametrize("kind", ["GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"])
def test_the_other_recurrent_layers_are_torchs_and_refuse_a_state_that_would_broadcast(kind):
    torch.manual_seed(0)
    (x,), is_cell = normal((3, 3, 4), dtype=torch.float32), kind.endswith("Cell")
    layer = getattr(torch.nn, kind)(4, 6, **{} if is_cell else {"bidirectional": True})

    def results():
        y = layer(x[1], layer(x[0])) if is_cell else layer(pack_padded_sequence(x, [3, 2, 1]))
        outputs = [*y] if is_cell else [y[0].data, y[1]]
        loss = sum((output * output).sum() for output in outputs)
        return outputs, torch.autograd.grad(loss, [x, *layer.parameters()])

    expected = results()
    with served():
        assert_close(results(), expected)
        with pytest.raises(RuntimeError):
            if is_cell:
                layer(x[0], layer(x[0, :1]))
            else:  # the module would check this itself
                function = torch.gru if kind == "GRU" else torch.rnn_tanh
                weights = list(layer.parameters())
                function(x, torch.zeros(2, 1, 6), weights, True, 1, 0.0, False, True, False)
        if is_cell:
            assert_same_bits(torch.vmap(lambda x: layer(x)[0])(x)[1], layer(x[1])[0])


@pytest.mark.parametrize("options", [{"bidirectional": True}, {"proj_size": 3}])
def test_an_lstms_fused_steps_have_the_bits_of_its_operators(options):
    torch.manual_seed(0)
    lstm, (x,) = torch.nn.LSTM(4, 6, **options), normal((4, 3, 4), dtype=torch.float32)
    leaves = [x, *lstm.parameters()]

    def run():
        packed = pack_padded_sequence(x, [4, 3, 1])
        y, (_, (_, c)) = lstm(x)[0], lstm(packed)
        loss = y.square().sum() + c.sum()
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        loss = sum([g.square().sum() for g in first], loss)
        second = torch.autograd.grad(loss, leaves, create_graph=True)
        third = torch.autograd.grad(second[0].square().sum(), leaves)
        last = c.grad_fn.next_functions[0][0].next_functions[0][0].name()
        return [t.detach() for t in (y, c, *plain, *first, *second, *third)], "Fused" in last

    with rr.override() as handle:
        (fused, is_fused), counts = run(), handle.served
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            composed, is_fused_too = run()
    assert_same_bits(fused, composed)
    assert is_fused and not is_fused_too
    assert handle.served == {name: 2 * count for name, count in counts.items()}


def test_an_lstm_refuses_states_of_more_layers():
    lstm, states = torch.nn.LSTM(4, 6), [torch.zeros(2, 3, 6)] * 2
    weights = [lstm.weight_ih_l0, lstm.weight_hh_l0]
    with served(), pytest.raises(RuntimeError):
        torch.lstm(torch.ones(5, 3, 4), states, weights, False, 1, 0.0, False, False, False)


def test_an_lstm_leaves_onednn_on_for_other_threads():
    lstm, x, seen = torch.nn.LSTM(4, 6), torch.ones(5, 3, 4), []

    def look(saved):
        seen.append(torch.backends.mkldnn.enabled)
        return saved

    def run(_):
        with torch.autograd.graph.saved_tensors_hooks(look, look), rr.use_backend("reference"):
            return lstm(x)[0]

    with served(), ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(run, range(8))
    assert_same_bits(others, [first] * 7)
    assert set(seen) == {True}
    assert torch.backends.mkldnn.enabled

"""A query's bits are those that it gets alone with the keys that it sees."""

import math
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import reduce_runtime as rr
from gradients import normal, with_gradients
from helpers import assert_same_bits
from reduce_runtime import _cache
from reduce_runtime._ops.nn.attention import blocks

attention = rr.functional.scaled_dot_product_attention

TOKENS = 21
ROW, COLUMN = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
CAUSAL = COLUMN <= ROW
MASKS = {
    "causal": CAUSAL,
    "left padding": CAUSAL & (torch.tensor([5, 0]).view(2, 1, 1, 1) <= COLUMN),
    "right padding": (COLUMN < 17)[None],
    "padding in the middle": CAUSAL & (COLUMN // 3 != 2),
    "packed sequences": CAUSAL & (ROW // 9 == COLUMN // 9),
    "sliding window": CAUSAL & (ROW - COLUMN < 6),
    "window on both sides": (ROW - COLUMN).abs() < 3,
    "random": torch.rand(2, TOKENS, TOKENS, generator=torch.Generator().manual_seed(0)) < 0.2,
}


def operands(dtype=torch.float32, key_heads=2):
    shapes = (2, 2, TOKENS, 16), (2, key_heads, TOKENS, 16), (2, key_heads, TOKENS, 20)
    return normal(*shapes, dtype=dtype)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_CPU_BLOCK", (8, 400))
    _cache.clear()
    yield
    _cache.clear()


def alone(query, key, value):
    """The definition, for one query and its keys."""
    return rr.matmul(rr.softmax(rr.matmul(key, query) * 0.25, 0), value)


@pytest.mark.parametrize("name", MASKS)
def test_a_query_gets_the_bits_that_it_gets_alone(name):
    (query, key, value), mask = operands(), MASKS[name]
    y = attention(query, key, value, mask)
    for row, seen in enumerate(mask.expand(2, 2, TOKENS, TOKENS)[0, 1]):
        expected = alone(query[0, 1, row], key[0, 1, seen], value[0, 1, seen])
        assert_same_bits(y[0, 1, row], expected, row)


@pytest.mark.parametrize("name", MASKS)
def test_values_and_gradients_are_torchs_whatever_the_blocks(name, monkeypatch):
    inputs, mask = operands(), MASKS[name]
    ours = with_gradients(attention, inputs, mask)
    assert_close(ours, with_gradients(F.scaled_dot_product_attention, inputs, mask))
    monkeypatch.setattr(blocks, "_CPU_BLOCK", (32, 10_000))
    _cache.clear()
    assert_same_bits(with_gradients(attention, inputs, mask), ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cached_decoding_equals_a_full_pass(dtype):
    query, key, value = normal((6, 40, 16), (2, 40, 16), (2, 40, 16), dtype=dtype)
    steps = [
        attention(query[:, n - 1 : n], key[:, :n], value[:, :n], enable_gqa=True)
        for n in range(1, 41)
    ]
    whole = attention(query, key, value, is_causal=True, enable_gqa=True)
    assert_same_bits(torch.cat(steps, 1), whole)
    wide = attention(query.float(), key.float(), value.float(), is_causal=True, enable_gqa=True)
    assert_same_bits(whole, wide.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "hidden"),
    [(torch.float32, -(2.0**24)), (torch.float32, -math.inf), (torch.float16, -65504.0)],
)
def test_the_lowest_float_masks_hide_keys_as_false_does(dtype, hidden):
    inputs, mask = operands(dtype), MASKS["left padding"]
    expected = with_gradients(attention, inputs, mask)
    assert not expected[0][0, :, :5].any()
    assert not expected[1][0, :, :5].any()
    bias = torch.where(mask, 0, hidden).to(dtype)
    assert_same_bits(with_gradients(attention, inputs, bias), expected)


@pytest.mark.parametrize("name", ["left padding", "sliding window", "random"])
def test_minus_1e4_hides_keys_beside_higher_ones(name):
    (query, key, value), mask = operands(), MASKS[name]
    value = value.detach().index_fill(-2, torch.tensor(3), math.nan)
    real = mask.expand(2, 2, TOKENS, TOKENS).any(-1)
    found = attention(query, key, value, torch.where(mask, 0, -9984.0))
    assert_same_bits(found[real], attention(query, key, value, mask)[real])


@pytest.mark.parametrize(
    ("row", "causal", "seen"),
    [
        ([-8960, -9984, -8960], False, [0, 2]),
        ([-8961, -9984, -8961], False, [0, 1, 2]),
        ([0, -9983, -9984], False, [0, 1]),
        ([-1e4, -2e4, -1e4], False, [0, 2]),
        ([1 - 2**24, -(2**24), 1 - 2**24], False, [0, 2]),
        ([-65504, -65504, -65504], False, [0, 1, 2]),  # only float16's lowest
        ([-1e4, -2e4, -1e4, 0], True, [0, 2]),  # a key that is_causal hides has no say
        ([-1e4, -1e4, -1e4, 0], True, [0, 1, 2]),
    ],
)
def test_which_keys_a_float_mask_hides(row, causal, seen, on_the_reference):
    """A key is seen if NaN in its value reaches the result, or its tangent."""
    mask, value = torch.tensor(row, dtype=torch.float32), torch.eye(len(row))
    query, value[value == 1] = torch.ones(3, len(row)), math.nan
    found = torch.func.jvp(
        lambda q: attention(q, torch.eye(len(row)), value, mask, is_causal=causal),
        (query,),
        (query,),
    )
    assert [y[2].isnan().nonzero()[:, 0].tolist() for y in found] == [seen] * 2


@pytest.mark.slow
@pytest.mark.parametrize("keys", [1, TOKENS])
def test_a_mask_of_minus_1e4_throughout_is_a_bias(keys):
    inputs, mask = normal((5, 16), (keys, 16), (keys, 4)), torch.full((5, keys), -1e4).double()
    expected = with_gradients(F.scaled_dot_product_attention, inputs)
    assert_close(with_gradients(attention, inputs, mask), expected)


@pytest.mark.slow
def test_a_long_alibi_row_is_a_bias(monkeypatch):
    monkeypatch.undo()
    length, early = 12_288, 500
    bias = torch.arange(1 - length, 1) * 2**-0.25
    inputs = [x.detach() for x in normal(*[(length, 4)] * 3, dtype=torch.float32)]
    found = attention(*inputs, bias, is_causal=True)
    assert found.any(-1).all()
    mask = bias[:early].double() + torch.full((early, early), -math.inf).triu(1)
    exact = F.scaled_dot_product_attention(*[x[:early].double() for x in inputs], mask)
    assert_close(found[:early].double(), exact, rtol=0, atol=2e-3)  # 1e4 has an ulp of 1e-3


def penalty_gradients(function, inputs, *arguments, **options):
    torch.manual_seed(0)
    y = function(*inputs, *arguments, **options)
    first = torch.autograd.grad(rr.sum(y * y), inputs, create_graph=True)
    return [*first, *torch.autograd.grad(sum(rr.sum(g * g) for g in first), inputs)]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 5, 4), (7, 4), (1, 7, 3)], {"is_causal": True, "scale": 0.4}),
        ([(2, TOKENS, 4)] * 3, {"attn_mask": MASKS["random"], "dropout_p": 0.3}),
        ([(2, 6, 5, 4), (2, 2, 7, 4), (2, 3, 7, 3), (6, 1, 7)], {"enable_gqa": True}),
        ([(3, 4), (1, 4), (1, 5)], {}),
    ],
)
def test_second_and_forward_derivatives_are_torchs(shapes, options, on_the_reference):
    def derivatives(function):
        def call(*inputs):
            torch.manual_seed(0)
            return function(*inputs, **options)

        gradient = torch.func.grad(lambda *x: rr.sum(call(*x) ** 2), tuple(range(len(inputs))))
        moves = tuple(x.detach().cos() for x in inputs)
        forward = [torch.func.jvp(f, inputs, moves)[1] for f in (call, gradient)]
        return penalty_gradients(call, inputs), forward

    inputs = tuple(normal(*shapes))
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(derivatives(attention), derivatives(F.scaled_dot_product_attention))


def test_a_hessian_is_torchs(on_the_reference):
    (x,) = normal((2, 3, 2))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        hessians = [
            torch.func.hessian(lambda x, f=f: rr.sum(f(x, x, x, is_causal=True) ** 2))(x)
            for f in (attention, F.scaled_dot_product_attention)
        ]
    assert_close(*hessians)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_second_derivatives_ignore_padded_keys_and_keep_the_first(dtype):
    inputs, real = operands(dtype), COLUMN >= 5
    padded = [inputs[0], *(x.where(real[:, None], math.nan) for x in inputs[1:])]
    found = penalty_gradients(attention, padded, real)
    y = attention(*padded, real)
    assert_same_bits(found[:3], torch.autograd.grad(rr.sum(y * y), padded))
    short = [inputs[0], *(x[..., 5:, :] for x in inputs[1:])]
    with rr.use_backend("reference"):
        expected = penalty_gradients(attention, short)
    assert_same_bits([found[3], found[4][..., 5:, :], found[5][..., 5:, :]], expected[3:])
    assert not found[4][..., :5, :].any()


def test_a_repeated_call_follows_its_own_mask_and_tensors():
    first, second = normal((3, 2, TOKENS, 16), (4, 2, TOKENS, 16), dtype=torch.float32)
    for name in ("causal", "sliding window", "padding in the middle"):
        for inputs in (first, second[1:]):
            mask = torch.where(MASKS[name], inputs[0, 0, :, :1] * COLUMN / 9, -math.inf).detach()
            assert_close(attention(*inputs, mask), F.scaled_dot_product_attention(*inputs, mask))


def test_is_causal_also_limits_a_mask():
    inputs, mask = operands(), MASKS["random"]
    assert_same_bits(attention(*inputs, mask, is_causal=True), attention(*inputs, mask & CAUSAL))


@pytest.mark.parametrize("name", ["causal", "sliding window", "random"])
def test_nan_reaches_only_the_pairs_that_are_seen(name):
    inputs, mask = operands(), MASKS[name]
    clean, seen = with_gradients(attention, inputs, mask), mask.expand(2, 2, TOKENS, TOKENS)
    for poisoned in range(3):
        dirty = [x.detach().clone() for x in inputs]
        dirty[poisoned][..., 11, :] = math.nan
        found = with_gradients(attention, [x.requires_grad_() for x in dirty], mask)
        queries = seen[..., 11] if poisoned else (COLUMN == 11) & seen.any(-1)
        keys = (seen & queries[..., None]).any(-2)
        assert found[0][queries].isnan().all()
        for got, want, reached in zip(found, clean, [queries, queries, keys, keys], strict=True):
            assert_same_bits(got[~reached], want[~reached])


@pytest.mark.slow
def test_a_bias_and_grouped_heads_get_torchs_gradients():
    (bias,) = normal((2, TOKENS, TOKENS))
    bias = bias.detach().masked_fill(~MASKS["sliding window"], -math.inf).requires_grad_()
    inputs, options = (
        [*operands(torch.float64, key_heads=1), bias],
        {"enable_gqa": True, "scale": 0.4},
    )
    both = (attention, F.scaled_dot_product_attention)
    assert_close(*(with_gradients(function, inputs, **options) for function in both))


def test_keys_and_values_may_have_different_numbers_of_heads():
    inputs, both = (
        normal((6, 5, 4), (2, 7, 4), (3, 7, 4)),
        (attention, F.scaled_dot_product_attention),
    )
    assert_close(*(with_gradients(function, inputs, enable_gqa=True) for function in both))


def test_a_mask_with_gaps_can_still_be_resized():
    mask = MASKS["random"].clone()
    attention(*operands(), mask)
    assert mask.untyped_storage().resizable()


def test_dropout_has_torchs_mask():
    found = []
    for function in (attention, F.scaled_dot_product_attention):
        torch.manual_seed(0)
        found.append(with_gradients(function, operands(), dropout_p=0.3, is_causal=True))
    assert_close(*found)


@pytest.mark.slow
def test_errors_are_at_most_twice_torchs_or_4_ulp_of_the_largest_result(monkeypatch):
    monkeypatch.undo()
    worst = torch.zeros(2, 4, dtype=torch.float64)
    for tokens, spread in [(64, 1), (300, 1), (300, 3)]:
        inputs = [x * spread for x in normal(*[(1, 2, tokens, 64)] * 3, dtype=torch.float32)]
        exact = with_gradients(
            F.scaled_dot_product_attention, [x.double() for x in inputs], is_causal=True
        )
        for row, function in zip(worst, (attention, F.scaled_dot_product_attention), strict=True):
            pairs = zip(with_gradients(function, inputs, is_causal=True), exact, strict=True)
            errors = torch.stack([(y - z).abs().max() / z.abs().max() for y, z in pairs])
            row.copy_(row.maximum(errors.detach()))
    assert (worst[0] <= (2 * worst[1]).clamp(min=4 * 2.0**-24)).all(), worst


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_8192_tokens_need_at_most_256_mib(monkeypatch):
    def mebibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    monkeypatch.undo()
    inputs = [torch.rand(1, 8, 8192, 64, requires_grad=True) for _ in range(3)]
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, y = mebibytes("VmRSS"), attention(*inputs, is_causal=True)
    torch.autograd.grad(y, inputs, y)
    assert mebibytes("VmHWM") - before - 4 * y.nbytes / 2**20 < 256


def test_no_keys_give_zeros():
    inputs = normal((3, 4), (0, 4), (0, 5))
    assert not penalty_gradients(attention, inputs)[3].any()
    found = with_gradients(attention, inputs)
    assert_same_bits(found[:2], [torch.zeros(3, n, dtype=torch.float64) for n in (5, 4)])


@pytest.mark.slow
def test_compile_and_vmap_keep_the_bits():
    inputs, mask = operands(), MASKS["left padding"]
    expected = with_gradients(attention, inputs, mask)
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    assert_same_bits(with_gradients(compiled, inputs, mask), expected)
    gradient = torch.func.grad(lambda *x: rr.sum(attention(*x)), 1)
    query, key, value = inputs
    batched = torch.vmap(gradient, (0, None, None, 0))(query, key[0], value[0], mask)
    assert_same_bits(batched[1], gradient(query[1], key[0], value[0], mask[1]))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (4, 5), (4, 5)], {}, "equal features"),
        ([(3, 2, 3), (2, 4, 3), (2, 4, 3)], {}, "do not broadcast"),
        ([(3, 2, 3), (2, 4, 3), (2, 4, 3)], {"enable_gqa": True}, "must divide"),
        ([(2, 3), (4, 3), (4, 3), (5, 2, 4)], {}, "larger than the weights"),
        ([(2, 3), (4, 3), (4, 3)], {"attn_mask": torch.ones(2, 4).int()}, "must be bool"),
        ([(2, 3), (4, 3), (4, 3)], {"dropout_p": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    with pytest.raises(RuntimeError, match=message):
        attention(*map(torch.ones, shapes), **options)

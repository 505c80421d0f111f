"""torch's random operators under the `random` group: forms, errors, generators and seed_rows."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import random_split

import reduce_runtime as rr
from helpers import (
    assert_same_bits,
    by_stock_torch,
    needs_override,
    slow_except,
    values,
)

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
aten = torch.ops.aten
P = values((3, 4, 5)).sigmoid() * 0.98 + 0.01


@pytest.fixture(scope="module")
def _registered():
    with torch.random.fork_rng(devices=[]), rr.override():
        yield


@pytest.fixture
def handle(_registered):
    torch.manual_seed(0)
    with rr.override() as handle:
        yield handle


def seeded(function, *args, seed=0, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def like(name, *args):
    return lambda x, **options: getattr(torch.empty_like(x), name)(*args, **options)


#: Each takes a tensor of probabilities, and a generator.
DRAWS = {
    "uniform_": like("uniform_", -2, 3),
    "normal_": like("normal_", 1, 2),
    "exponential_": like("exponential_", 3),
    "cauchy_": like("cauchy_"),
    "log_normal_": like("log_normal_"),
    "geometric_": like("geometric_", 0.2),
    "bernoulli_": like("bernoulli_", 0.4),
    "random_": like("random_", 3, 100),
    "bernoulli": torch.bernoulli,
    "bernoulli_ of a row": lambda x, **g: torch.empty_like(x).bernoulli_(x[:1, :1], **g),
    "normal of means": lambda x, **g: torch.normal(x, 2.0, **g),
    "normal of deviations": lambda x, **g: torch.normal(1.0, x, **g),
    "normal of both": lambda x, **g: torch.normal(x, x[:, :1], **g),
    "poisson": lambda x, **g: torch.poisson(x * 30, **g),
    "binomial": lambda x, **g: torch.binomial(x * 0 + 50, x, **g),
    "gamma": lambda x, **g: torch._standard_gamma(x * 3, **g),
    "dirichlet": torch._sample_dirichlet,
    "multinomial": lambda x, **g: torch.multinomial(x[:, 0], 1, **g),
    "multinomial of several": lambda x, **g: torch.multinomial(x[:, 0], 3, **g),
    "multinomial with replacement": lambda x, **g: torch.multinomial(x[:, 0], 9, True, **g),
    "rrelu": lambda x, **g: torch.rrelu(x - 0.5, training=True, **g),
}
DEFAULT_ONLY = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda x: torch.randint_like(x, 9),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout_": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x, 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "gumbel_softmax": F.gumbel_softmax,
}
EVERY = DRAWS | DEFAULT_ONLY


@pytest.mark.parametrize("name", EVERY)
def test_a_draw_has_torchs_type_and_depends_on_no_layout_and_no_later_row(name, handle):
    draw, permuted = EVERY[name], P.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    found = seeded(draw, P)
    assert_same_bits(seeded(draw, permuted), found)
    assert_same_bits(seeded(draw, P[:2]), found[:2])
    assert not torch.equal(seeded(draw, P, seed=1), found)
    assert handle.reproducible, handle.report()
    for x in (P.double(), P[:0], P[:1, :1, :1].expand(1, 1, 3)):
        ours, theirs = draw(x), by_stock_torch(draw)(x)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_takes_one_key_from_its_own_generator(name, handle):
    generator, before = torch.Generator().manual_seed(5), torch.get_rng_state()
    found = DRAWS[name](P, generator=generator)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_bits(seeded(DRAWS[name], P, seed=5), found)
    if name != "random_":
        seeded(torch.rand, 0, seed=5)
        assert torch.equal(generator.get_state(), torch.get_rng_state())


def test_the_forms_of_one_operator_agree(handle):
    def out(dtype=torch.float32):
        return {"out": torch.empty(0, dtype=dtype)}

    for first, *others in (
        [
            lambda: torch.rand(P.shape),
            lambda: torch.rand(P.shape, **out()),
            lambda: aten.uniform(P),
            lambda: aten.uniform(P, **out()),
        ],
        [
            lambda: torch.randn(P.shape),
            lambda: torch.randn(P.shape, **out()),
            lambda: torch.normal(0.0, 1.0, P.shape),
            lambda: torch.normal(P * 0, P * 0 + 1, **out()),
            lambda: aten.normal_functional(P),
        ],
        [
            lambda: torch.rand(P.shape) < 0.25,
            lambda: torch.bernoulli(P * 0 + 0.25, **out(torch.bool)),
            lambda: torch.bernoulli(P, 0.25).bool(),
            lambda: F.dropout(P, 0.75) != 0,
            lambda: aten._fused_dropout(P, 0.25)[1].bool(),
        ],
        [lambda: torch.randn(P.shape).bfloat16(), lambda: torch.randn_like(P.bfloat16())],
        [lambda: F.dropout(P.half(), 0.3), lambda: F.dropout(P.half(), 0.3, inplace=True)],
        [lambda: P[0].multinomial(2), lambda: torch.multinomial(P[0], 2, **out(torch.int64))],
        [
            lambda: torch.view_as_real(torch.randn(3, dtype=torch.cfloat)),
            lambda: torch.empty(3, 2).normal_(0, 0.5**0.5),
        ],
    ):
        assert_same_bits([seeded(other) for other in others], [seeded(first)] * len(others))
    assert handle.reproducible


def test_gradients_follow_the_numbers_that_were_drawn(handle):
    for layer in (nn.Dropout(0.3), nn.Dropout(0.3, True), nn.RReLU(), nn.RReLU(inplace=True)):
        x = (P - 0.5).requires_grad_()
        y = layer(x * 1)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y.detach() / x.detach())
    assert handle.reproducible


WRONG = {
    "empty range": lambda x: x.uniform_(1, 0),
    "range past the dtype": lambda x: x.half().uniform_(0, 1e6),
    "uniform integers": lambda x: x.long().uniform_(),
    "deviation": lambda x: x.normal_(0, -1),
    "deviations": lambda x: torch.normal(x, x - 0.5),
    "shapes": lambda x: torch.normal(x, x[:2]),
    "rate": lambda x: x.exponential_(0),
    "scale": lambda x: x.cauchy_(0, 0),
    "geometric": lambda x: x.geometric_(1),
    "log_normal": lambda x: x.log_normal_(0, 0),
    "probability": lambda x: x.bernoulli_(1.5),
    "probabilities": lambda x: x.bernoulli_(x + 0.5),
    "integer probabilities": lambda x: x.bernoulli_(x.long()),
    "poisson": lambda x: torch.poisson(x - 0.5),
    "gamma of integers": lambda x: torch._standard_gamma(x.long()),
    "binomial of two dtypes": lambda x: torch.binomial(x, x.double()),
    "negative weight": lambda x: (x[0] - 0.5).multinomial(1),
    "infinite weight": lambda x: (x[0] / 0).multinomial(2, True),
    "no weight": lambda x: (x[0] * 0).multinomial(1),
    "too many samples": lambda x: x[0].multinomial(6),
    "no samples": lambda x: x[0].multinomial(0),
    "three dims": lambda x: x.multinomial(1),
    "dropout": lambda x: torch.dropout(x, 2.0, True),
    "native_dropout": lambda x: torch.native_dropout(x, -1.0, True),
    "integers": lambda x: x.random_(5, 5),
    "permutation": lambda x: torch.randperm(-1),
    "slopes": lambda x: F.rrelu(x, 1.0, 0.5, True),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_bad_argument_gets_torchs_error_and_changes_nothing(name, handle):
    with pytest.raises(RuntimeError) as theirs:
        by_stock_torch(WRONG[name])(P.clone())
    x, state = P.clone(), torch.get_rng_state()
    with pytest.raises(RuntimeError) as ours:
        WRONG[name](x)
    assert (ours.type, str(ours.value)) == (theirs.type, str(theirs.value))
    assert torch.equal(x, P) and torch.equal(torch.get_rng_state(), state) and not handle.refused


def test_a_bad_out_leaves_the_generator_as_it_was(handle):
    state = torch.get_rng_state()
    for call in (
        lambda: torch.zeros(1).expand(3).normal_(),
        lambda: torch.zeros(1).expand(3).random_(5),
        lambda: torch.multinomial(P[0], 1, out=torch.empty(0)),
    ):
        with pytest.raises(RuntimeError, match=r"single memory location|expects Long tensor out"):
            call()
    assert torch.equal(torch.get_rng_state(), state)


def test_integers_and_splits_from_a_fresh_generator_are_stock_torchs(handle):
    def integers():
        generator = torch.Generator().manual_seed(3)
        split = random_split(range(20), [15, 5], generator)[0].indices
        drawn = [torch.randint(n, (7,), generator=generator) for n in (10, 2**40)]
        return [torch.tensor(split), *drawn, torch.empty(9).random_(generator=generator)]

    assert_same_bits(integers(), by_stock_torch(integers)())


def test_every_way_to_restore_a_generator_replays_it(handle):
    generator = torch.Generator().manual_seed(1)
    torch.rand(5, generator=generator)
    twins = copy.deepcopy(generator), pickle.loads(pickle.dumps(generator)), generator
    first, *others = (torch.randn(4, generator=twin) for twin in twins)
    assert_same_bits(others, [first] * 2)
    state = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        first = torch.randn(4)
    assert_same_bits(torch.randn(4), first)
    torch.set_rng_state(state)
    assert_same_bits(torch.randn(4), first)
    assert torch.initial_seed() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_draws_the_same_numbers_again(reentrant, handle):
    layer, x = nn.TransformerEncoderLayer(4, 2, 4, 0.3), values((3, 2, 4)).requires_grad_()

    def gradient(call):
        x.grad = None
        call(x).square().sum().backward()
        return x.grad, torch.rand(1)

    found = seeded(gradient, lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    assert_same_bits(found, seeded(gradient, layer))


def test_vmap_keeps_its_kinds_of_randomness(handle):
    ones = torch.ones(2, 1, 6, 6)
    for draw in (F.dropout, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)):
        assert torch.equal(*torch.vmap(draw, randomness="same")(ones))
        assert not torch.equal(*torch.vmap(draw, randomness="different")(ones))


MASKS = {
    "none": {},
    "causal": {"is_causal": True},
    "padded": {"attn_mask": torch.arange(70) >= torch.tensor([9, 0]).view(2, 1, 1, 1)},
    "gaps": {"attn_mask": values((70, 70), torch.bool)},
    "bias": {"attn_mask": values((70, 70)).tanh()},
}


@pytest.mark.parametrize("mask", slow_except(MASKS, "causal"))
def test_attention_drops_the_pairs_that_dropout_would(mask, handle, monkeypatch):
    from reduce_runtime._ops.nn import attention

    def derivatives():
        inputs = [values((2, n, 70, 3), seed=n).tanh().requires_grad_() for n in (4, 2, 2)]
        y = F.scaled_dot_product_attention(*inputs, dropout_p=0.3, enable_gqa=True, **MASKS[mask])
        first = torch.autograd.grad(y, inputs, y, create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].sum(), inputs)

    found = seeded(derivatives)
    kept = seeded(F.dropout, torch.ones(2, 4, 70, 70), 0.3) != 0
    monkeypatch.setattr(attention, "stored_dropout", lambda *_: [kept])
    assert_same_bits(found, derivatives())


@pytest.mark.parametrize("name", [name for name in DRAWS if name != "random_"])
def test_seed_rows_gives_a_row_the_same_numbers_at_any_place(name, handle):
    def twice(seeds, x):
        with rr.seed_rows(seeds):
            return torch.stack([DRAWS[name](x), DRAWS[name](x)], 1)

    x, state = P[:1].expand(3, -1, -1), torch.get_rng_state()
    batch = twice([7, -1, 2**40 + 7], x)
    assert_same_bits(twice(torch.tensor([2**40 + 7, 7]), x[:2]), batch[[2, 0]])
    assert_same_bits(twice([2**64 - 1], x[:1]), batch[1:2])
    if name != "multinomial":  # whose few outcomes may coincide
        assert not torch.equal(batch[0], batch[2]) and not torch.equal(batch[:, 0], batch[:, 1])
    assert torch.equal(torch.get_rng_state(), state)
    assert "draws random numbers" not in handle.report()


def test_seed_rows_leaves_some_draws_and_other_threads_alone(handle):
    def others():
        drawn = [torch.rand(()), torch.randint(9, (2,)), torch.randperm(5)]
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(2)))
        thread.start()
        thread.join()
        return [*drawn, torch.rand(2, generator=torch.Generator().manual_seed(1))]

    with rr.seed_rows([1, 2]):
        found, after = seeded(others), torch.rand(2)
    with rr.seed_rows([1, 2]):
        assert_same_bits(torch.rand(2), after)
    assert_same_bits(found, seeded(others))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: torch.rand(2, 3), r"3 seeds, but a draw has the shape \(2, 3\)"),
        (lambda: F.dropout(P), "dropout"),
        (lambda: F.dropout1d(P), "dropout"),
        (lambda: F.scaled_dot_product_attention(P, P, P, dropout_p=0.1), "dropout"),
        (lambda: torch.ones(3).multinomial(1), "row of weights"),
        (lambda: torch._sample_dirichlet(torch.ones(3)), "row of concentrations"),
        (lambda: checkpoint(torch.rand_like, P, use_reentrant=False), "checkpointing"),
        (lambda: checkpoint(torch.rand_like, nn.Parameter(P), use_reentrant=True), "checkpointing"),
    ],
)
def test_seed_rows_raises_for_what_could_not_keep_its_promise(call, cause, handle):
    with rr.seed_rows([1, 2, 3]), pytest.raises(RuntimeError, match=cause):
        call()


@pytest.mark.parametrize(
    ("seeds", "error"),
    [(3, TypeError), ([0.5], TypeError), ([], ValueError), ([2**64], ValueError)],
)
def test_seed_rows_takes_integers(seeds, error):
    with pytest.raises(error, match="seed_rows"), rr.seed_rows(seeds):
        pass


def test_threads_that_share_a_generator_spoil_the_verdict(handle):
    def in_a_thread(generator):
        thread = threading.Thread(target=torch.rand, args=[2], kwargs={"generator": generator})
        thread.start()
        thread.join()

    torch.rand(1)
    in_a_thread(torch.Generator().manual_seed(0))
    assert handle.reproducible
    in_a_thread(None)
    assert "two threads drew from one generator" in handle.report()


def test_seeding_only_the_devices_again_spoils_the_verdict_on_a_cpu_too(handle):
    torch.rand(1)
    torch.cuda.manual_seed(0)
    torch.rand(1)
    torch.manual_seed(0)
    assert "seeded again alone" in handle.report()


def test_every_bit_of_a_seed_counts(handle):
    drawn = [seeded(torch.rand, 1, seed=7 + (1 << k)).item() for k in (31, 32, 33, 63)]
    assert len({*drawn, seeded(torch.rand, 1, seed=7).item()}) == 5


def test_a_failing_dropout_leaves_the_generator_as_it_was(handle):
    state = torch.get_rng_state()
    for x in (torch.ones(3).long(), torch.ones(1).expand(3), torch.ones(3).requires_grad_()):
        with pytest.raises(RuntimeError):
            F.dropout(x, inplace=True)
    assert torch.equal(torch.get_rng_state(), state)


def test_distributions_that_check_for_whole_numbers_are_served(handle):
    kinds = torch.distributions
    for law in (kinds.Binomial(5, P), kinds.Multinomial(5, P), kinds.VonMises(P, P)):
        assert law.sample().isfinite().all()
    assert handle.reproducible

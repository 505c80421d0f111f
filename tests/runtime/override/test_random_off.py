"""Without the `random` group, a run has torch's random numbers and is otherwise as strict."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import reduce_runtime as rr
from helpers import ALL_BUT_RANDOM, assert_same_bits, needs_override

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]


def test_an_old_run_can_be_repeated():
    def draws():
        torch.manual_seed(0)
        return torch.randn(40), F.dropout(torch.rand(9)), torch.ones(9).multinomial(3)

    with torch.random.fork_rng(devices=[]):
        with rr.override(ops=ALL_BUT_RANDOM, strict=True) as handle:
            found = draws()
            with pytest.raises(rr.BackendError, match="igamma"):
                found[0].igamma(found[0])
            with pytest.raises(RuntimeError, match=r"seed_rows.*random"), rr.seed_rows([0]):
                pass
        assert_same_bits(found, draws())
    assert "the random numbers of bernoulli_, multinomial, randn vary" in handle.report()


X = torch.ones(4, 6)
OF_TORCH = {
    "normal_": lambda: torch.nn.Embedding(3, 2),
    "bernoulli_ vary": lambda: torch.empty(3, dtype=torch.bool).bernoulli_(0.5),
    "dropout in scaled": lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    "in a child process, the random numbers of randn": lambda: list(
        DataLoader(
            [0], num_workers=1, collate_fn=lambda _: torch.randn(1), multiprocessing_context="fork"
        )
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", OF_TORCH)
def test_the_verdict_names_torchs_numbers(cause):
    with torch.random.fork_rng(devices=[]), rr.override(ops=ALL_BUT_RANDOM, strict=True) as handle:
        torch.manual_seed(0)
        OF_TORCH[cause]()
    assert not handle.reproducible and cause in handle.report().splitlines()[0]

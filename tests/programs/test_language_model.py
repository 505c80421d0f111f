"""The Hugging Face examples, on tiny models that need no download."""

import runpy
from pathlib import Path

import pytest
import torch

import reduce_runtime as rr
from helpers import needs_override

pytest.importorskip("transformers")
pytestmark = needs_override


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / f"examples/{name}.py"))


@pytest.mark.slow
def test_a_llama_keeps_its_log_probs_and_trains_under_a_strict_override(capsys):
    training = example("train_any_processor")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, batch = training["load"]("tiny:llama", "float32")
        assert example("language_model")["compare"](model.eval(), batch["input_ids"][0])
        assert "scaled_dot_product_attention" in capsys.readouterr().out
        before = model(**batch).loss.item()
        with rr.override(ops="all", strict=True):
            training["train"](model, batch)
        assert model(**batch).loss < before

"""Whole programs under `rr.override`, beside the same on stock torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import reduce_runtime as rr
from reduce_runtime._bench.case import Case
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.suite import Target, at_most, having, suite
from reduce_runtime._catalogue import tensors

_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"


@functools.cache
def _language_model(device: torch.device) -> tuple[Any, Tensor]:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(_LANGUAGE_MODEL, dtype=torch.float32)
    return model.to(device), torch.arange(1000, 1256, device=device)[None]


def _decode(model: Any, tokens: Tensor) -> Tensor:
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    return model.generate(tokens[:, :1], attention_mask=torch.ones_like(tokens[:, :1]), **options)


def _sample(model: Any, tokens: Tensor) -> Tensor:
    """It returns the first logits, since the tokens that follow are not those that torch draws."""
    prompts = tokens[0, :240].view(24, 10)
    mask = tokens.new_ones(8, 10).triu().repeat(3, 1)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return model.generate(prompts, attention_mask=mask, **options).logits[0]


def with_adamw(device: torch.device) -> tuple[Any, ...]:
    model, tokens = _language_model(device)
    return model, tokens[:, :128], torch.optim.AdamW(model.parameters(), lr=1e-8)


@torch.no_grad()
def _score(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, use_cache=False).logits


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def fine_tune(model: Any, tokens: Tensor, optimizer: torch.optim.Optimizer) -> Tensor:
    loss = F.cross_entropy(model(tokens, use_cache=False).logits[0, :-1], tokens[0, 1:])
    return _step(model, optimizer, loss)


def perceptron(width: int, images: Tensor) -> tuple[Any, ...]:
    layers = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(images.device)
    labels = torch.arange(len(images), device=images.device) % 10
    return model, torch.optim.AdamW(model.parameters(), lr=1e-6), images, labels


def classify(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor
) -> Tensor:
    return _step(model, optimizer, F.cross_entropy(model(images), labels))


def _sequence_model(make: Callable[[int], nn.Module], x: Tensor) -> tuple[Any, ...]:
    model = make(x.shape[-1]).to(x)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-6), x


def _regress(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor) -> Tensor:
    return _step(model, optimizer, F.mse_loss(tensors(model(x))[0], x))


def _lstm(width: int) -> nn.Module:
    return nn.LSTM(width, width, 2)


def _transformer(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def _case(
    name: str, layout: str, ops: str, program: Any, dtype: Any = torch.float32, **inputs: Any
) -> Case:
    context, peers = partial(rr.override, ops=ops, strict=True), {"torch": program}
    layout, details = f"{layout}, ops={ops}", {"ops": ops}
    if "shapes" in inputs:  # alone, a small step would be timed on cold caches
        inputs["timer"] = partial(Bench.time, calls=3)
    return Case(name, dtype, layout, program, peers, context=context, details=details, **inputs)


#: SmolLM2's workloads, and the most that each may take with all groups, in times torch's time.
_WORKLOADS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any], float]] = {
    "decode 8 tokens": (_decode, _language_model, 1.4),
    "sample 8 tokens for 24 left-padded prompts": (_sample, _language_model, 1.3),
    "score 256 tokens": (_score, _language_model, 2.5),
    "train on 128 tokens": (fine_tune, with_adamw, 3),
}
#: Each model's dtype, the shapes of its inputs, and its target.
_SEQUENCE_MODELS: dict[str, tuple[Any, torch.dtype, list[tuple[int, ...]], float]] = {
    "train an LSTM": (_lstm, torch.float32, [(32, 16, 64), (32, 32, 256)], 4),
    "train a transformer": (_transformer, torch.bfloat16, [(4, 64, 256)], 1.5),
}


def _targets() -> Iterator[Target]:
    name = "programs with ops=reductions, times torch's"
    yield at_most(name, 1.05, having(details=[{"ops": "reductions"}]))
    limits = {name: most for name, (*_, most) in (_WORKLOADS | _SEQUENCE_MODELS).items()}
    for name, most in ({"train": 2.5} | limits).items():
        where = having(operation=[name], details=[{"ops": "all"}])
        yield at_most(f"{name} with ops=all, times torch's", most, where)


@suite(
    "programs",
    "models under the override; the language model needs transformers and a download",
    *_targets(),
)
def _cases(bench: Bench) -> Iterator[Case]:
    for ops in ("reductions", "all"):
        for width, batch in [(512, 256), (64, 32)]:
            layout, arrange = f"perceptron of width {width}", partial(perceptron, width)
            yield _case("train", layout, ops, classify, shapes=[(batch, 784)], arrange=arrange)
        for name, (program, load, _) in _WORKLOADS.items():
            yield _case(name, "SmolLM2-135M", ops, program, arrange=partial(load, bench.device))
    for name, (make, dtype, shapes, _) in _SEQUENCE_MODELS.items():
        for shape in shapes:
            layout, arrange = f"2 layers, input of {shape}", partial(_sequence_model, make)
            yield _case(name, layout, "all", _regress, dtype, shapes=[shape], arrange=arrange)

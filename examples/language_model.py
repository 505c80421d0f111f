"""A Hugging Face language model under rr.override: what agrees, and what keeps its bits.

pip install transformers
python examples/language_model.py [MODEL]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import sys
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import reduce_runtime as rr

TEXT = (
    "Floating-point addition is not associative, so the order of a sum decides its last bits. "
    "A library picks that order from the shape of the batch, the layout of the tensor and the "
    "number of threads. The same tokens can therefore give one loss when they are padded on the "
    "left and another when they are padded on the right, and two training runs that began alike "
    "drift apart. Fixing the order once, for every device, takes that noise away."
)
IGNORED = -100


class Logits(nn.Module):
    """A Hugging Face model as a function from tokens to logits."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def load(name: str) -> tuple[nn.Module, Tensor]:
    from transformers import AutoTokenizer

    return Logits(name), AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: Tensor) -> float:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item()


def train(model: nn.Module, tokens: Tensor, steps: int = 3) -> tuple[Tensor, list[Tensor]]:
    """Each step's loss, and the last gradients. The model itself is left as it was."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = [train_step(model, optimizer, tokens) for _ in range(steps)]
    return torch.tensor(losses), [p.grad for p in model.parameters() if p.grad is not None]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def transposed(x: Tensor) -> Tensor:
    """The same values, laid out with their dims in reverse order."""
    reverse = tuple(reversed(range(x.ndim)))
    return x.permute(reverse).contiguous().permute(reverse)


def distinct(measure: Callable[[Callable[[Tensor], Tensor], int], Tensor]) -> set[str]:
    """The different results of `measure(layout, padding)`, over thread counts too."""
    results = set()
    for count, padding in [(1, 0), (2, 5), (3, 38)]:
        for layout in (Tensor.contiguous, transposed):
            with threads(count):
                results.add(measure(layout, padding).item().hex())
    return results


def masked_losses(log_probabilities: Tensor, targets: Tensor) -> set[str]:
    def measure(layout: Callable[[Tensor], Tensor], padding: int) -> Tensor:
        left, right = padding, padding // 2
        padded = layout(F.pad(log_probabilities, (0, 0, left, right)))
        return F.nll_loss(padded, F.pad(targets, (left, right), value=IGNORED))

    return distinct(measure)


def clipped_norms(gradients: list[Tensor]) -> set[str]:
    def measure(layout: Callable[[Tensor], Tensor], padding: int) -> Tensor:
        parameters = [nn.Parameter(gradient) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = layout(gradient).clone()
        return nn.utils.clip_grad_norm_(parameters, 1.0)

    return distinct(measure)


def compare(model: nn.Module, tokens: Tensor) -> bool:
    """Print stock torch beside the override, and say whether the override kept its promise."""
    with torch.no_grad():
        stock_logits = model(tokens)
    stock_losses, gradients = train(model, tokens)
    with rr.override(strict=True, audit=True) as handle:
        with torch.no_grad():
            logits = model(tokens)
        losses, _ = train(model, tokens)
    logit_gap = ((logits - stock_logits).abs().max() / stock_logits.abs().max()).item()
    loss_gap = ((losses - stock_losses).abs() / stock_losses).max().item()
    print(handle.report(), end="\n\n")
    print(f"Logits differ from stock torch's by at most {logit_gap:.1e} of the largest.")
    print(f"Training losses {losses.tolist()} differ by at most {loss_gap:.1e} of their size.")

    # A model's logits are outside the promise, so both sides start from the same values.
    per_token = stock_logits[0, :-1].log_softmax(-1), tokens[0, 1:]
    stock = masked_losses(*per_token), clipped_norms(gradients)
    with rr.override(strict=True):
        ours = masked_losses(*per_token), clipped_norms(gradients)
    print("\nDifferent results over paddings, layouts and thread counts:")
    for title, theirs, mine in zip(("masked loss", "gradient norm"), stock, ours, strict=True):
        print(f"  {title}: {len(theirs)} from stock torch, {len(mine)} under the override")
    return max(logit_gap, loss_gap) < 1e-4 and all(len(results) == 1 for results in ours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a language model under rr.override.")
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    sys.exit(0 if compare(*load(parser.parse_args().model)) else 1)

"""Do a Hugging Face model's log-probs depend on the batch, the padding or the KV cache?

pip install transformers
python examples/language_model.py [MODEL] [--dtype bfloat16]

It asks first of stock torch, and then under `rr.override()`.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr

PROMPT = "Floating-point addition is not associative, so the order of a sum"
NEW_TOKENS, PADDING = 10, 5


def generate(model: Any, prompts: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The first prompt with its new tokens, and the log-probs that each was chosen from."""
    result = model.generate(
        prompts,
        attention_mask=mask,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0], torch.stack(result.logits)[:, 0].float().log_softmax(-1)


def score(model: Any, text: Tensor, left: int = 0, right: int = 0, others: int = 0) -> Tensor:
    """The same log-probs from one pass over the whole text, as training computes them."""
    padded = F.pad(text, (left, right))
    tokens = torch.stack([padded.roll(shift) for shift in range(1 + others)])
    mask = torch.ones_like(tokens)
    mask[0] = F.pad(torch.ones_like(text), (left, right))
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # counted from the first real token
    logits = model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits
    end = left + len(text) - 1
    return logits[0, end - NEW_TOKENS : end].float().log_softmax(-1)


@torch.no_grad()
def moved(model: Any, prompt: Tensor) -> dict[str, int]:
    """For each way, at how many tokens any log-prob differs from those of the text scored alone."""
    text, decoded = generate(model, prompt[None], torch.ones_like(prompt)[None])
    prompts = torch.stack([F.pad(prompt, (PADDING, 0)), F.pad(prompt, (0, PADDING), value=1)])
    mask = torch.ones_like(prompts)
    mask[0, :PADDING] = 0
    ways = {
        "in a batch": score(model, text, others=2),
        "padded on the left": score(model, text, left=PADDING, others=1),
        "padded on the right": score(model, text, right=PADDING, others=1),
        "from generate": decoded,
        "from generate, in a padded batch": generate(model, prompts, mask)[1],
    }
    alone = score(model, text)
    return {way: int((found != alone).any(1).sum()) for way, found in ways.items()}


def compare(model: Any, prompt: Tensor) -> bool:
    """Print stock torch beside the override, and say whether the override kept its promise."""
    stock = moved(model, prompt)
    with rr.override() as handle:
        ours = moved(model, prompt)
    print(handle.report(), end="\n\n")
    print(f"Tokens out of {NEW_TOKENS} whose log-probs differ from those of the text scored alone:")
    print(f"{'':<36}{'torch':>6}{'override':>10}")
    for way in stock:
        print(f"{way:<36}{stock[way]:>6}{ours[way]:>10}")
    return not any(ours.values())


def main() -> int:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    prompt = AutoTokenizer.from_pretrained(arguments.model)(PROMPT, return_tensors="pt").input_ids
    return 0 if compare(model, prompt[0]) else 1


if __name__ == "__main__":
    sys.exit(main())

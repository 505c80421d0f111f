"""Do three AdamW steps of a Hugging Face model end with the same weights on every processor?

pip install transformers
python examples/train_any_processor.py MODEL ... [--dtype bfloat16] [--stock]

MODEL is a name on the hub or a folder, or `tiny:` and a type of model, such as `tiny:mixtral`, for
a small one with random weights. Each run is a process with a thread count of its own, in which
environment variables make torch take the code that it has for another processor.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import os
import subprocess
import sys
from typing import Any

import torch

import reduce_runtime as rr

#: A thread count, then ATEN_CPU_CAPABILITY, MKL_ENABLE_INSTRUCTIONS and ONEDNN_MAX_CPU_ISA.
RUNS = [
    (1, ()),
    (2, ("avx2", "AVX2", "AVX2")),
    (3, ("default", "SSE4_2", "SSE41")),
]
VARIABLES = ("ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
TINY = {
    "vocab_size": 200,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "decoder_start_token_id": 0,
}


def load(name: str, dtype: str) -> tuple[Any, dict[str, Any]]:
    """A model and a batch for it. Call it under the override, since building a model computes."""
    import transformers
    from transformers import AutoConfig

    tiny = name.startswith("tiny:")
    config = AutoConfig.for_model(name[5:], **TINY) if tiny else AutoConfig.from_pretrained(name)
    if hasattr(config, "num_channels"):
        task, side = "ImageClassification", getattr(config, "image_size", 64)
        images = torch.rand(2, 3, side, side).to(getattr(torch, dtype))
        batch = {"pixel_values": images, "labels": torch.arange(2)}
    else:
        task = "MaskedLM" if "bert" in config.model_type else "CausalLM"
        task = "Seq2SeqLM" if config.is_encoder_decoder else task
        tokens = torch.randint(1, 200, (2, 12))
        batch = {"input_ids": tokens, "labels": tokens}
    kind = getattr(transformers, f"AutoModelFor{task}")
    if tiny:
        return kind.from_config(config, dtype=dtype), batch
    return kind.from_pretrained(name, dtype=dtype), batch


def train(model: Any, batch: dict[str, Any]) -> str:
    """The last loss, and a digest of the weights and buffers."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    return f"loss {loss.item():.6f}, weights {digest.hexdigest()[:16]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", nargs="+", default=["float32"], choices=["float32", "bfloat16"])
    parser.add_argument("--stock", action="store_true", help="leave the override out")
    parser.add_argument("--threads", type=int, help="make just one run, in this process")
    arguments = parser.parse_args()
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
        with contextlib.nullcontext() if arguments.stock else rr.override():
            for name in arguments.models:
                for dtype in arguments.dtype:
                    torch.manual_seed(0)
                    print(f"{name}, {dtype}: {train(*load(name, dtype))}", flush=True)
        return 0
    printed = set()
    for threads, values in RUNS:
        command = [sys.executable, *sys.argv, "--threads", str(threads)]
        variables = os.environ | dict(zip(VARIABLES, values, strict=False))
        text = subprocess.check_output(command, env=variables, text=True)
        print(f"Threads: {threads}. Instructions: {values[1] if values else 'all'}.\n{text}")
        printed.add(text)
    print("The runs agree." if len(printed) == 1 else "The runs differ.")
    return 0 if len(printed) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())

"""How closely optimizers that save memory follow fp32 AdamW at 1e-6: `python -m benchmarks.optimizers`.

All get the same gradients: those of some of a pretrained model's rows, on 100 texts. torch-optimi and torchao take part
if they are installed.
"""

import argparse
import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from bitsandbytes.optim import AdamW8bit
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rollout.strategies.compact_adamw import CompactAdamW, full_weight

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MATRICES = ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj")
ROWS = 8


def record(texts):
    """The weights, and their gradient for each text."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    names = [f"model.layers.{layer}.{matrix}.weight" for layer in (11, 20, 28) for matrix in MATRICES]
    weights = [model.get_parameter(name).requires_grad_() for name in names]

    def joined(tensors):
        return torch.cat([tensor.detach()[:ROWS].reshape(-1, 64) for tensor in tensors])

    gradients = []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids[:, :48]
        gradients.append(joined(torch.autograd.grad(model(ids, labels=ids).loss / 10, weights)))
    return joined(weights), torch.stack(gradients)


def candidates():
    yield "torch's AdamW, bf16 weights", torch.optim.AdamW, torch.bfloat16
    yield "adamw_8bit", CompactAdamW, torch.bfloat16
    yield "bitsandbytes' AdamW8bit, fp32 weights", AdamW8bit, torch.float32
    if find_spec("optimi"):
        from optimi import AdamW

        yield "torch-optimi's Kahan AdamW, bf16 weights", partial(AdamW, betas=(0.9, 0.999), eps=1e-8), torch.bfloat16
    if find_spec("torchao"):
        from torchao import optim

        yield (
            "torchao's AdamW8bit, stochastic bf16",
            partial(optim.AdamW8bit, bf16_stochastic_round=True),
            torch.bfloat16,
        )


def movement(make_optimizer, dtype, start, gradients):
    weight = torch.nn.Parameter(start.to(dtype, copy=True))
    optimizer = make_optimizer([weight], lr=1e-6, weight_decay=0.0)
    for gradient in gradients:
        weight.grad = gradient.to(dtype, copy=True)
        optimizer.step()
    state = optimizer.state[weight]
    return full_weight(weight.detach(), state.get("remainder")) + state.get("kahan_comp", 0) - start


def mixtures(gradients, count):
    """Each is four of them with random signs and sizes, as advantages would give them."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        chosen = gradients[torch.randint(len(gradients), (4,), generator=generator)]
        yield (torch.randn(4, 1, 1, generator=generator) * chosen).sum(dim=0) / 2


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="GSM8K's train.jsonl")
    rows = map(json.loads, parser.parse_args().data.read_text().splitlines()[:100])
    start, gradients = record([f"{row['question']}\n{row['answer']}" for row in rows])
    longer = list(mixtures(gradients, 1000))
    for steps in (gradients, longer):
        expected = movement(torch.optim.AdamW, torch.float32, start, steps)
        for name, make_optimizer, dtype in candidates():
            moved = movement(make_optimizer, dtype, start, steps)
            print(f"{len(steps)} steps, {name}: error {error(moved, expected):.3f}", flush=True)
    for count in (16, 64, 256, 1000):
        parts = [gradient.bfloat16() for gradient in longer[:count]]
        exact = sum(part.float() for part in parts)
        print(f"A bf16 sum of {count} gradients: error {error(sum(parts), exact):.3f}")


if __name__ == "__main__":
    main()

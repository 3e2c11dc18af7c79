"""Times a forward and backward pass of hybrids and gpt-oss, on token trees and on padded rows.

python -m benchmarks.hybrids [model ...]. The times are the process's CPU time, so give it one thread.
"""

import argparse
import random
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_rollout import token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy import prepare
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.utils.memory import cache_host_allocations

PROMPTS = 4
PROMPT_TOKENS = 800
ANSWERS = 8
ANSWER_TOKENS = 128
MICROBATCH_TOKENS = 4096
CPU = torch.device("cpu")
SIZES = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 2,
    },
    "lfm2": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
    "gpt_oss": {"num_hidden_layers": 2, "intermediate_size": 256, "num_local_experts": 8, "num_experts_per_tok": 2},
}


def make_samples() -> list[Sample]:
    generator = random.Random(0)
    tokens = range(SIZES["vocab_size"])
    samples = []
    for _ in range(PROMPTS):
        prompt = generator.choices(tokens, k=PROMPT_TOKENS)
        for _ in range(ANSWERS):
            answer = generator.choices(tokens, k=ANSWER_TOKENS)
            samples.append(Sample([Completion(prompt, answer, [0.0] * ANSWER_TOKENS, "length", 0)], 1.0))
    return samples


def seconds(model: Any, samples: list[Sample]) -> float:
    """For all the samples, after one micro-batch to warm up."""
    microbatches = pack(samples, Sampling(ANSWER_TOKENS), 1.0, MICROBATCH_TOKENS, padded=not uses_trees(model))
    token_logprobs(model, microbatches[0]).sum().backward()
    start = time.process_time()
    for microbatch in microbatches:
        token_logprobs(model, microbatch).sum().backward()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    cache_host_allocations()
    samples = make_samples()
    for kind in parser.parse_args().models:
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | MODELS[kind]))
        prepare.train_without_noise(model)
        padded = seconds(model, samples)
        reason = prepare.enable_trees(model, CPU)
        if reason:
            raise SystemExit(f"{kind} cannot take trees: {reason}")
        trees = seconds(model, samples)
        print(f"{kind}: {padded:.2f} s on padded rows, {trees:.2f} s on trees, {padded / trees:.1f} times", flush=True)


if __name__ == "__main__":
    main()

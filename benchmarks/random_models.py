"""Models with the shapes of published ones and random weights, for a machine without the hub."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "qwen2-20m": (16384, 512, 2048, 4, 8, 2, True),
    "qwen2-40m": (16384, 512, 2048, 8, 8, 2, True),
    "qwen2-wide": (151936, 256, 1024, 4, 4, 2, True),
    "qwen2-400m": (32768, 1024, 4096, 24, 16, 4, True),
    "qwen2-0.5b": (151936, 896, 4864, 24, 14, 2, True),
    "qwen2-1.5b": (151936, 1536, 8960, 28, 12, 2, True),
    "qwen3-0.6b": (151936, 1024, 3072, 28, 16, 8, True),
    "qwen3-8b": (151936, 4096, 12288, 36, 32, 8, False),
}
_SMALL = {"vocab_size": 4096, "hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# Other kinds of layer, small enough for a CPU. As in published models, the head is a small share of the weights.
SMALL = {
    "qwen3_5_text-small": {
        "intermediate_size": 896,
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
    },
    "gpt_oss-small": {
        "intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
    },
    "nemotron_h-small": {
        "intermediate_size": 896,
        "layers_block_type": ["linear_attention", "mlp", "linear_attention", "mlp", "full_attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 2,
    },
    "lfm2-small": {
        "intermediate_size": 1536,
        "num_hidden_layers": 4,
        "layer_types": ["conv", "conv", "full_attention", "conv"],
    },
}
NAMES = [*SHAPES, *SMALL]


def make_random(name: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    settings = _settings(name) | changes
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split("-")[0], **settings), dtype=dtype)


def save_random(name: str, tokenizer_name: str, texts: list[str], folder: str) -> str:
    """Such a model almost never stops, so completions run to the limit and TRL needs little padding.

    A tokenizer that is too large for it is trained again, on `texts`.
    """
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    vocabulary = _settings(name)["vocab_size"]
    if len(tokenizer) > vocabulary:
        tokenizer = tokenizer.train_new_from_iterator(texts, vocabulary, show_progress=False)
    tokenizer.save_pretrained(folder)
    make_random(name, torch.bfloat16, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return folder


def _settings(name: str) -> dict[str, Any]:
    if name in SMALL:
        return _SMALL | SMALL[name]
    return dict(zip(_SIZES + _HEADS, SHAPES[name], strict=True))

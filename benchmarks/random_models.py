"""Models with the shapes of published ones and random weights, for a machine without the hub."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_HEADS = ("num_attention_heads", "num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "qwen2-40m": (16384, 512, 2048, 8, 8, 2, True),
    "qwen2-wide": (151936, 256, 1024, 4, 4, 2, True),
    "qwen2-400m": (32768, 1024, 4096, 24, 16, 4, True),
    "qwen2-0.5b": (151936, 896, 4864, 24, 14, 2, True),
    "qwen2-1.5b": (151936, 1536, 8960, 28, 12, 2, True),
    "qwen3-0.6b": (151936, 1024, 3072, 28, 16, 8, True),
    "qwen3-8b": (151936, 4096, 12288, 36, 32, 8, False),
}


def make_random(name: str, dtype: torch.dtype = torch.float32, **changes: Any) -> Any:
    settings = dict(zip(_SIZES + _HEADS, SHAPES[name], strict=True)) | changes
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split("-")[0], **settings), dtype=dtype)


def save_random(name: str, tokenizer_name: str, folder: str) -> str:
    """Such a model almost never stops, so completions run to the limit and TRL needs little padding."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    make_random(name, torch.bfloat16, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    return folder

"""Published models' shapes, with weights that take no room. For the stub's mode "count", where values mean nothing."""

import json
import math
import struct
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, PreTrainedTokenizerFast

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", 49152, 576, 1536, 30, 9, 3),
    "Qwen/Qwen2.5-0.5B-Instruct": ("qwen2", 151936, 896, 4864, 24, 14, 2),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", 151936, 2048, 11008, 36, 16, 2),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4),
    "Qwen/Qwen3-8B": ("qwen3", 151936, 4096, 12288, 36, 32, 8),
    "Qwen/Qwen3-32B": ("qwen3", 151936, 5120, 25600, 64, 64, 8),
}


def config_of(name):
    kind, *sizes = SHAPES[name]
    settings = dict(zip(_SIZES, sizes, strict=True)) | {"bos_token_id": None, "eos_token_id": 1}
    context = 8192 if kind == "llama" else 32768
    tied = settings["hidden_size"] < 3584
    return AutoConfig.for_model(kind, **settings, tie_word_embeddings=tied, max_position_embeddings=context)


def save_empty_model(folder, config, loader, dtype=torch.float32):
    """The weights are zeros, in files that are all hole."""
    with torch.device("meta"):
        model = loader.from_config(config, dtype=dtype)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    files = {name: f"{name}.safetensors" for name, _ in model.named_parameters()}  # one would be too large to map
    for name, weight in model.named_parameters():
        kind = {torch.float32: "F32", torch.bfloat16: "BF16"}[dtype]
        header = json.dumps({name: {"dtype": kind, "shape": list(weight.shape), "data_offsets": [0, weight.nbytes]}})
        header = header.ljust(math.ceil(len(header) / 8) * 8).encode()
        with open(Path(folder, files[name]), "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(file.tell() + weight.nbytes)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def save_tokenizer(folder, texts):
    """Under Qwen2.5's own template, which TRL ships."""
    template = Path(find_spec("trl").origin).with_name("chat_templates") / "qwen2_5.jinja"
    core = ByteLevelBPETokenizer()
    core.train_from_iterator(texts, 8000, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    options = {"eos_token": "<|im_end|>", "chat_template": template.read_text()}
    PreTrainedTokenizerFast(tokenizer_object=core, **options).save_pretrained(folder)


@contextmanager
def without_checks_of_values():
    replacements = {
        "policy.prepare._agree": lambda *_: True,
        "policy.leaks.why_tokens_leak": lambda *_: None,
        "monitoring.gradient_check._overflows": lambda *_: False,
        "monitoring.checks.check_logprobs": lambda *_: {},
        "monitoring.reporter.token_metrics": lambda *_: {},
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(mock.patch(f"lightning_rollout.{name}", replacement))
        yield

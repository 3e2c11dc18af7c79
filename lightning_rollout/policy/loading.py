"""Loads a model and its tokenizer, with errors that name what was asked for."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_rollout.errors import InputError


def load_model(name: str, options: dict[str, Any]) -> Any:
    try:
        return AutoModelForCausalLM.from_pretrained(name, **{"dtype": torch.float32} | options)
    except (OSError, ValueError) as error:
        raise InputError(f"The model {name!r} could not be loaded from a folder or the hub: {error}") from error


def load_tokenizer(name: str, options: dict[str, Any] | None = None) -> Any:
    if not name:
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Give one as `tokenizer`.")
    shared = {
        key: value for key, value in (options or {}).items() if key in ("revision", "trust_remote_code", "cache_dir")
    }
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **shared)
    except (OSError, ValueError) as error:
        raise InputError(f"No tokenizer could be loaded from {name!r}. Give one as `tokenizer`. {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers builds when the files are missing
        raise InputError(f"{name!r} has no tokenizer files. Give a tokenizer as `tokenizer`.")
    return tokenizer

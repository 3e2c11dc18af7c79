"""A PolicyModule's arguments as plain data, from which `load_from_checkpoint` builds it again."""

import os
from dataclasses import fields
from typing import Any

import torch
from torch import nn

from lightning_rollout.algorithms import PolicyGradient
from lightning_rollout.data.keys import digest
from lightning_rollout.errors import InputError
from lightning_rollout.policy.adapters import adapter_configs
from lightning_rollout.policy.fingerprint import vocabulary_digest
from lightning_rollout.policy.quantisation import settings_of
from lightning_rollout.utils.plain_data import describe, is_plain
from lightning_rollout.utils.redaction import is_secret
from lightning_rollout.weights.export import peel, unwrap

_NOT_STORED = "not_stored"


def stored_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    model = arguments["model"]
    algorithm = arguments["algorithm"]
    tokenizer = arguments["tokenizer"]
    stored = dict(arguments)
    options = dict(arguments["model_init_kwargs"] or {})
    if isinstance(model, nn.Module):
        stored["model"] = unwrap(model).name_or_path or model
        stored["text_only"] = unwrap(model).config.model_type.endswith("_text")
        if adapters := adapter_configs(model):
            stored["peft_config"] = getattr(peel(model), "active_peft_config", adapters[0])
        if quantisation := getattr(unwrap(model).config, "quantization_config", None):
            options["quantization_config"] = quantisation
    if type(algorithm) is PolicyGradient:
        stored["algorithm"] = {name: _as_text(value) for name, value in vars(algorithm).items()}
    if getattr(stored["peft_config"], "peft_type", None) == "LORA":
        stored["peft_config"] = _lora_fields(stored["peft_config"])
    if hasattr(tokenizer, "save_pretrained"):
        name = getattr(tokenizer, "tokenizer", tokenizer).name_or_path
        stored["tokenizer"] = {"name": _from_anywhere(name), "digest": tokenizer_digest(tokenizer)}
    if options.get("quantization_config"):
        options["quantization_config"] = settings_of(options["quantization_config"])
    if options:
        # Whoever loads a checkpoint decides whether the hub's code may run.
        kept = [name for name in options if not is_secret(name) and name != "trust_remote_code"]
        stored["model_init_kwargs"] = {name: _as_text(options[name]) for name in kept}
    stored |= {name: _from_anywhere(stored[name]) for name in ("model", "tokenizer")}
    stored = {name: float(value) if isinstance(value, float) else value for name, value in stored.items()}
    return {name: value if is_plain(value) else {_NOT_STORED: describe(type(value))} for name, value in stored.items()}


def require_stored(arguments: dict[str, Any]) -> None:
    missing = [name for name, value in arguments.items() if isinstance(value, dict) and _NOT_STORED in value]
    if missing:
        raise InputError(f"A checkpoint cannot hold the {missing} that it had. Pass them to `load_from_checkpoint`.")


def tokenizer_digest(tokenizer: Any) -> str:
    """Of a tokenizer, or of a processor that holds one."""
    text = getattr(tokenizer, "tokenizer", tokenizer)
    images = getattr(tokenizer, "image_processor", None)
    image_settings = None if images is None else images.to_dict()
    return digest([vocabulary_digest(text), text.eos_token_id, tokenizer.chat_template, image_settings]).hex()


def _lora_fields(config: Any) -> Any:
    """Those that differ from their defaults."""
    defaults = type(config)()
    own = {field.name: getattr(config, field.name) for field in fields(config)}
    changed = {name: value for name, value in own.items() if value != getattr(defaults, name)}
    changed.pop("base_model_name_or_path", None)
    changed = {name: sorted(value) if isinstance(value, set) else value for name, value in changed.items()}
    return changed | {"peft_type": describe(config.peft_type), "task_type": describe(config.task_type)}


def _as_text(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_anywhere(name: Any) -> Any:
    name = _as_text(name)
    return os.path.abspath(name) if isinstance(name, str) and os.path.isdir(name) else name

"""Loads a model and its tokenizer, with errors that name what was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from lightning_rollout.errors import InputError
from lightning_rollout.policy.split_loading import keeping_one_share, widen
from lightning_rollout.weights.export import unwrap


@dataclass(frozen=True)
class ModelSource:
    model: str | nn.Module
    options: dict[str, Any]  # for `from_pretrained`
    peft_config: Any
    gradient_checkpointing: bool

    def check(self) -> None:
        """Finds a wrong name without reading any weights."""
        if isinstance(self.model, str) and "config" not in self.options:
            with self._naming_the_model():
                AutoConfig.from_pretrained(self.model, **_hub_options(self.options))

    def load(self, split: bool = False, frozen_dtype: torch.dtype = torch.float32) -> Any:
        """With `split`, each rank keeps a share. `frozen_dtype` is for the base of an adapter."""
        model = self.model
        if isinstance(model, str):
            # The other ways to start an adapter read the base's weights.
            split &= getattr(self.peft_config, "init_lora_weights", True) in (True, False, "gaussian")
            options = {"dtype": torch.float32 if self.peft_config is None else frozen_dtype} | self.options
            with self._naming_the_model(), keeping_one_share() if split else nullcontext():
                model = AutoModelForCausalLM.from_pretrained(model, **options)
        assert isinstance(model, nn.Module)
        if self.gradient_checkpointing:
            unwrap(model).gradient_checkpointing_enable({"use_reentrant": False})
        if self.peft_config is not None:
            from peft import get_peft_model

            model = get_peft_model(model, self.peft_config)
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dtype.itemsize < 4:
                widen(parameter)  # in bf16, a step of 1e-6 rounds to nothing
        return model

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"The model {self.model!r} could not be loaded from a folder or the hub: {error}"
            ) from error


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    shared = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token", "local_files_only")
    return {key: value for key, value in options.items() if key in shared}


def load_tokenizer(name: str, options: dict[str, Any] | None = None) -> Any:
    if not name:
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Give one as `tokenizer`.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **_hub_options(options or {}))
    except (OSError, ValueError) as error:
        raise InputError(f"No tokenizer could be loaded from {name!r}. Give one as `tokenizer`. {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers builds when the files are missing
        raise InputError(f"{name!r} has no tokenizer files. Give a tokenizer as `tokenizer`.")
    return tokenizer

"""Loads a model and its tokenizer, with errors that name what was asked for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from lightning_rollout.errors import InputError
from lightning_rollout.policy.hub_kernels import WITHOUT_HUB_KERNELS, refuse_hub_kernels, remove_hub_kernels
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.policy.split_loading import cast, keeping_one_share
from lightning_rollout.policy.towers import has_vision_tower
from lightning_rollout.weights.export import unwrap


@dataclass(frozen=True)
class ModelSource:
    model: str | nn.Module
    options: dict[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    peft_config: Any = None
    gradient_checkpointing: bool = False
    shapes_only: bool = False  # no weights are read, and none has memory
    may_train_in_half: bool = False  # the optimizer keeps what rounding takes from the weights

    def copy(self) -> "ModelSource":
        """One that is not changed when this one's model trains."""
        return self if isinstance(self.model, str) else replace(self, model=deepcopy(self.model).cpu())

    def check(self) -> None:
        """Finds a wrong name without reading any weights."""
        refuse_hub_kernels(self.options)
        self._config()

    def reads_images(self) -> bool:
        """Such a model is loaded whole, also where Transformers has a class for its text alone."""
        config = self._config()
        return has_vision_tower(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    def load(self, split: bool = False, frozen_dtype: torch.dtype = torch.float32) -> Any:
        """With `split`, each rank keeps a share. `frozen_dtype` is for the base of an adapter."""
        return self.adapt(self.load_base(split, frozen_dtype))

    def load_base(self, split: bool, frozen_dtype: torch.dtype) -> Any:
        if not (leaves_base_alone(self.peft_config) and adds_nothing_at_first(self.peft_config)):
            split = False  # starting such an adapter takes the whole model
        needs_fp32 = self.peft_config is None and not self.may_train_in_half
        return self.read(split, torch.float32 if needs_fp32 else frozen_dtype)

    def adapt(self, model: Any) -> Any:
        if self.gradient_checkpointing:
            enable_checkpointing(unwrap(model))
        if self.peft_config is not None:
            from peft import get_peft_model

            model = get_peft_model(model, self.peft_config)
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dtype.itemsize < 4 and not self.may_train_in_half:
                cast(parameter, torch.float32)  # in bf16, a step of 1e-6 rounds to nothing
        return model

    def shapes(self) -> Any:
        return replace(self, shapes_only=True).read(split=False, dtype=torch.float32)

    def load_critic(self, split: bool, frozen_dtype: torch.dtype) -> Any:
        """The model with one output in place of its vocabulary, which starts at zero."""
        model = self.load(split, frozen_dtype)
        base = unwrap(model)
        head = nn.Linear(base.get_output_embeddings().in_features, 1, device=base.device)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        base.set_output_embeddings(head)
        base.config.tie_word_embeddings = False
        return model

    def load_frozen(self, split: bool, dtype: torch.dtype) -> Any:
        in_that_dtype = replace(self, options=self.options | {"dtype": dtype})
        model = in_that_dtype.read(split, dtype).requires_grad_(False)
        if not isinstance(self.model, str):
            for parameter in model.parameters():  # not the buffers, whose rotary frequencies must stay exact
                parameter.data = parameter.data.to(dtype)
        return model.eval()

    def read(self, split: bool, dtype: torch.dtype) -> Any:
        """The model as it is, without an adapter."""
        if not isinstance(self.model, str):
            remove_hub_kernels(self.model)
            return self.model
        with self._naming_the_model(), keeping_one_share() if split else nullcontext():
            loader = AutoModelForImageTextToText if self.reads_images() else AutoModelForCausalLM
            if self.shapes_only:
                with torch.device("meta"):
                    trusted = self.options.get("trust_remote_code")
                    return loader.from_config(self._config(), dtype=dtype, trust_remote_code=trusted)
            options = {"dtype": dtype} | self.options | WITHOUT_HUB_KERNELS
            return loader.from_pretrained(self.model, **options)

    def _config(self) -> Any:
        if not isinstance(self.model, str):
            return unwrap(self.model).config
        with self._naming_the_model():
            return self.options.get("config") or AutoConfig.from_pretrained(self.model, **_hub_options(self.options))

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"The model {self.model!r} could not be loaded from a folder or the hub: {error}"
            ) from error


def leaves_base_alone(peft_config: Any) -> bool:
    """Other ways to start an adapter, such as PiSSA, read the base's weights and change them."""
    return getattr(peft_config, "init_lora_weights", True) in (True, False, "gaussian")


def adds_nothing_at_first(peft_config: Any) -> bool:
    """Whether the model computes with its new adapter what it did without."""
    return getattr(peft_config, "init_lora_weights", True) not in (False, "loftq")


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    shared = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token", "local_files_only")
    return {key: value for key, value in options.items() if key in shared}


def check_vocabulary(name: str, tokenizer: Any) -> None:
    """One of the two may have more special tokens at the end."""
    ModelSource(name).check()
    smaller, larger = sorted((load_tokenizer(name).get_vocab(), tokenizer.get_vocab()), key=len)
    if not smaller.items() <= larger.items():
        raise InputError(f"{name} has another vocabulary than the policy, so it cannot score its tokens.")


def load_tokenizer(name: str, options: dict[str, Any] | None = None, vision: bool = False) -> Any:
    """With `vision`, the processor that holds it, if there is one: text needs none."""
    if not name:
        raise InputError("The model was not loaded by name, so its tokenizer is unknown. Give one as `tokenizer`.")
    options = _hub_options(options or {})
    try:
        loaded = _load_processor(name, options) if vision else AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"No tokenizer could be loaded from {name!r}. Give one as `tokenizer`. {error}") from error
    tokenizer = getattr(loaded, "tokenizer", loaded)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what Transformers builds when the files are missing
        raise InputError(f"{name!r} has no tokenizer files. Give a tokenizer as `tokenizer`.")
    return loaded


def _load_processor(name: str, options: dict[str, Any]) -> Any:
    try:
        processor = AutoProcessor.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:  # it lacks the files, or torchvision
        warnings.warn(f"{name!r} can read only text, since its processor could not be loaded: {error}", stacklevel=1)
        return AutoTokenizer.from_pretrained(name, **options)
    if not processor.chat_template and hasattr(processor, "tokenizer"):
        processor.chat_template = processor.tokenizer.chat_template
    return processor

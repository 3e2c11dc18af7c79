"""Loads a model and its tokenizer, with errors that name what was asked for."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)
from transformers.utils import cached_file

from lightning_rollout.errors import InputError
from lightning_rollout.patches.bitsandbytes import is_quantised, keep_codes_in_order
from lightning_rollout.policy.adapters import (
    adapter_configs,
    starts_from_whole_weights,
    with_new_adapter,
    with_own_adapter_training,
    with_saved_adapter,
)
from lightning_rollout.policy.hub_kernels import WITHOUT_HUB_KERNELS, refuse_hub_kernels, remove_hub_kernels
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.policy.quantisation import Quantisation
from lightning_rollout.policy.split_loading import cast, keeping_one_share
from lightning_rollout.policy.towers import has_vision_tower
from lightning_rollout.weights.export import unwrap


@dataclass(frozen=True)
class ModelSource:
    model: str | nn.Module  # a name may be that of an adapter, which names its base
    options: dict[str, Any] = field(default_factory=dict)  # for `from_pretrained`
    peft_config: Any = None
    gradient_checkpointing: bool = False
    shapes_only: bool = False  # no weights are read, and none has memory
    may_train_in_half: bool = False  # the optimizer keeps what rounding takes from the weights
    text_only: bool = False  # a multimodal checkpoint's vision tower is left out
    device: torch.device | None = None  # where it is quantised, if it is

    def copy(self) -> "ModelSource":
        """One that is not changed when this one's model trains."""
        return self if isinstance(self.model, str) else replace(self, model=deepcopy(self.model).cpu())

    def check(self) -> None:
        """Finds a wrong name, adapter or quantisation without reading any weights."""
        refuse_hub_kernels(self.options)
        self.reads_images()
        if self.peft_config is not None and self._comes_with_adapter():
            raise InputError(
                "The model has an adapter already. To train that one, leave out `peft_config`, as "
                "`model.peft_config=null` does. For a new one, give a model that the old one was merged into."
            )
        if isinstance(self.model, str):
            self._quantisation()
        elif self.options.get("quantization_config") and not getattr(self._config(), "quantization_config", None):
            raise InputError("A loaded model cannot be quantised. Give its name, or load it quantised.")

    def tokenizer_name(self) -> str:
        """An adapter's folder need not hold a tokenizer."""
        if not isinstance(self.model, str):
            return str(unwrap(self.model).name_or_path)
        if self._saved_adapter is None or _finds(self.model, "tokenizer_config.json", self.options):
            return self.model
        return self._base().tokenizer_name()

    def reads_images(self) -> bool:
        """Such a model is loaded whole, unless it is `text_only`."""
        config = self._config()
        whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
        if whole is None or not has_vision_tower(config):
            return False
        if not self.text_only:
            return True
        if not isinstance(self.model, str) or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), whole) is whole:
            raise InputError(f"This {whole.__name__} cannot be loaded without its vision tower. Leave out `text_only`.")
        return False

    def load(self, split: bool = False, frozen_dtype: torch.dtype = torch.float32) -> Any:
        """With `split`, each rank keeps a share. `frozen_dtype` is for the base of an adapter."""
        return self.adapt(self.load_base(split, frozen_dtype))

    def load_base(self, split: bool, frozen_dtype: torch.dtype) -> Any:
        """With any adapter that it came with."""
        split = split and not starts_from_whole_weights(self.peft_config)
        return self.read(split, frozen_dtype if self._has_adapter() or self.may_train_in_half else torch.float32)

    def adapt(self, model: Any) -> Any:
        if self.gradient_checkpointing:
            enable_checkpointing(unwrap(model))
        if self.peft_config is not None:
            model = with_new_adapter(model, self.peft_config)
        elif adapter_configs(model):
            model = with_own_adapter_training(model)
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
        head = nn.Linear(base.get_output_embeddings().weight.shape[1], 1, device=base.device)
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
                if not is_quantised(parameter):
                    parameter.data = parameter.data.to(dtype)
        return model.eval()

    def read(self, split: bool, dtype: torch.dtype) -> Any:
        """The model as it is, without the adapter of `peft_config`."""
        if not isinstance(self.model, str):
            remove_hub_kernels(self.model)
            keep_codes_in_order(self.model)
            return self.model
        adapter = self._saved_adapter
        if adapter is not None:
            base = self._base().read(split and not starts_from_whole_weights(adapter), dtype)
            if self.shapes_only:
                return with_new_adapter(base, adapter)
            with self._naming_the_model():
                return with_saved_adapter(base, adapter, self.model, _file_options(self.options))
        quantisation = self._quantisation()
        split = split and quantisation.can_be_split
        with self._naming_the_model(), keeping_one_share() if split else nullcontext():
            loader = AutoModelForImageTextToText if self.reads_images() else AutoModelForCausalLM
            if self.shapes_only:
                with torch.device("meta"):
                    trusted = self.options.get("trust_remote_code")
                    model = loader.from_config(self._config(), dtype=dtype, trust_remote_code=trusted)
                return quantisation.finish_shapes(model)
            given = {name: value for name, value in self.options.items() if name != "quantization_config"}
            options = {"dtype": dtype} | quantisation.options(self.device) | given | WITHOUT_HUB_KERNELS
            return quantisation.finish(loader.from_pretrained(self.model, **options))

    def _quantisation(self) -> Quantisation:
        return Quantisation(self._config(), self.options.get("quantization_config"), self._has_adapter())

    def _has_adapter(self) -> bool:
        return self.peft_config is not None or self._comes_with_adapter()

    def _comes_with_adapter(self) -> bool:
        return self._saved_adapter is not None if isinstance(self.model, str) else bool(adapter_configs(self.model))

    @cached_property
    def _saved_adapter(self) -> Any:
        """Its config, if the name is that of an adapter."""
        if not isinstance(self.model, str) or not _finds(self.model, "adapter_config.json", self.options):
            return None
        from peft import PeftConfig

        with self._naming_the_model():
            config = PeftConfig.from_pretrained(self.model, **_file_options(self.options))
        if any(Path(self.model).glob("model*.safetensors")):
            raise InputError(f"{self.model!r} holds a whole model and an adapter. Give each a folder of its own.")
        if not config.base_model_name_or_path:
            raise InputError(f"The adapter {self.model!r} does not name its base. Give a loaded `peft.PeftModel`.")
        config.inference_mode = False
        return config

    def _base(self) -> "ModelSource":
        """Of the saved adapter. A revision or a subfolder was the adapter's."""
        adapter = self._saved_adapter
        options = {name: value for name, value in self.options.items() if name not in ("revision", "subfolder")}
        if adapter.revision:
            options["revision"] = adapter.revision
        return replace(self, model=adapter.base_model_name_or_path, options=options, peft_config=adapter)

    def _config(self) -> Any:
        if not isinstance(self.model, str):
            return unwrap(self.model).config
        source = self if self._saved_adapter is None else self._base()
        with self._naming_the_model():
            options = source.options
            return options.get("config") or AutoConfig.from_pretrained(source.model, **_hub_options(options))

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(
                f"The model {self.model!r} could not be loaded from a folder or the hub: {error}"
            ) from error


def _finds(name: str, file: str, options: dict[str, Any]) -> bool:
    """In a folder or on the hub. A name that leads nowhere is reported when its config is read."""
    try:
        return cached_file(name, file, **_file_options(options)) is not None
    except (OSError, ValueError):
        return False


def _file_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in _hub_options(options).items() if key != "trust_remote_code"}


def _hub_options(options: dict[str, Any]) -> dict[str, Any]:
    shared = ("revision", "trust_remote_code", "cache_dir", "subfolder", "token", "local_files_only")
    return {key: value for key, value in options.items() if key in shared}


def check_vocabulary(name: str, tokenizer: Any) -> None:
    """One of the two may have more special tokens at the end."""
    source = ModelSource(name)
    source.check()
    smaller, larger = sorted((load_tokenizer(source.tokenizer_name()).get_vocab(), tokenizer.get_vocab()), key=len)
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

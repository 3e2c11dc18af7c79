"""Quantised models. A 4-bit base of bitsandbytes stays so under an adapter, and all others are dequantised."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from lightning_rollout.errors import InputError
from lightning_rollout.patches.bitsandbytes import is_quantised, keep_codes_in_order, quantise_shapes
from lightning_rollout.policy.adapters import adapter_configs, leaves_base_alone
from lightning_rollout.policy.split_loading import cast
from lightning_rollout.weights.export import unwrap

_BITSANDBYTES = "bitsandbytes"
_COMPRESSED_TENSORS = "compressed-tensors"
_DEQUANTISED_WHILE_LOADING = ("mxfp4", "fp8", _COMPRESSED_TENSORS)


def settings_of(quantization_config: Any) -> dict[str, Any]:
    """As a model's `config.json` has them. Empty for None."""
    if quantization_config is None or isinstance(quantization_config, dict):
        settings = dict(quantization_config or {})
    else:
        settings = quantization_config.to_dict()
        if getattr(quantization_config, "dequantize", False):  # which not every class lists
            settings["dequantize"] = True
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        settings["quant_method"] = _BITSANDBYTES
    elif settings:
        settings["quant_method"] = getattr(settings.get("quant_method"), "value", settings.get("quant_method"))
    return {name: value for name, value in settings.items() if not name.startswith("_")}


def _settings_in(config: Any) -> dict[str, Any]:
    own = getattr(config, "quantization_config", None)
    return settings_of(own or getattr(config.get_text_config(), "quantization_config", None))


class Quantisation:
    """What becomes of a checkpoint, given how it was published and the `quantization_config` that was asked for.

    Args:
        is_frozen: Whether its weights will stay as they are.
    """

    def __init__(self, config: Any, requested: Any, is_frozen: bool) -> None:
        self._published = _settings_in(config)
        self._requested = settings_of(requested)
        self._is_frozen = is_frozen
        self._settings = self._published or self._requested
        self._method = self._settings.get("quant_method")
        self._check()

    @property
    def can_be_split(self) -> bool:
        """Whether each weight is final when Transformers hands it over."""
        return self._method not in (_BITSANDBYTES, _COMPRESSED_TENSORS)

    def options(self, device: torch.device | None) -> dict[str, Any]:
        """For `from_pretrained`. Without a `device`, bitsandbytes takes the present GPU if there is one."""
        if not self._published and self._method != _BITSANDBYTES:
            return {}
        from transformers.quantizers import AutoQuantizationConfig

        if self._method != _BITSANDBYTES:
            return {"quantization_config": AutoQuantizationConfig.from_dict(self._published | {"dequantize": True})}
        options: dict[str, Any] = {}
        if not self._stays_in_4_bits:
            options["device_map"] = {"": "cpu"}
        elif device is not None:
            options["device_map"] = {"": device}
        if not self._published:
            options["quantization_config"] = AutoQuantizationConfig.from_dict(self._requested)
        return options

    def finish(self, model: Any) -> Any:
        """Of what `from_pretrained` gave."""
        if self._stays_in_4_bits:
            keep_codes_in_order(model)
        if self._stays_in_4_bits or not self._published:
            return model
        dtype = model.get_input_embeddings().weight.dtype
        if self._method == _BITSANDBYTES:
            model.dequantize(dtype)
        elif self._method == _COMPRESSED_TENSORS:
            _forget_compression(model)
        for weight in model.parameters():
            if dtype == torch.float32 and weight.dtype != dtype:  # MXFP4 always becomes bf16
                cast(weight, torch.float32)
        return model.requires_grad_(True)  # a quantiser freezes every weight

    def finish_shapes(self, model: Any) -> Any:
        """Of a model without weights, which then has the size that `finish` gives."""
        vars(model.config).pop("quantization_config", None)
        if self._stays_in_4_bits:
            from transformers import BitsAndBytesConfig

            quantise_shapes(model, BitsAndBytesConfig.from_dict(self._settings))
        return model

    @property
    def _stays_in_4_bits(self) -> bool:
        return self._is_frozen and bool(self._settings.get("load_in_4bit"))

    def _check(self) -> None:
        method = self._method
        asked = self._requested.get("quant_method")
        if self._published and method not in (_BITSANDBYTES, *_DEQUANTISED_WHILE_LOADING):
            raise InputError(
                f"The model is quantised with {method}, which Transformers cannot dequantise. Use its unquantised "
                "checkpoint, with `model=qlora` if memory is short."
            )
        if self._published.get("transform_config"):
            raise InputError("The model was rotated to be quantised, which cannot be undone. Use its original.")
        if self._published and self._requested and asked != method:
            raise InputError(
                f"The model is quantised with {method} already, and cannot be loaded with {asked}. Leave out "
                "`quantization_config`, as `model=lora` does, or use its unquantised checkpoint."
            )
        if self._requested and not self._published and not self._requested.get("dequantize"):
            if not self._requested.get("load_in_4bit"):
                raise InputError("Only `BitsAndBytesConfig(load_in_4bit=True)` can quantise a model for training.")
            if not self._is_frozen:
                raise InputError("Weights of 4 bits cannot be trained. Add a `peft_config`, as `model=qlora` does.")
        if method == _BITSANDBYTES and not find_spec("bitsandbytes"):
            raise InputError("This model needs bitsandbytes. Install the `qlora` extra.")


def _forget_compression(model: Any) -> None:
    """The layers would keep their scales as parameters, and go on rounding their inputs, which no engine does."""
    from compressed_tensors.quantization import QuantizationMetadata

    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            QuantizationMetadata.clear_quantization(layer)
            vars(layer).pop("forward", None)


def ready_quantised(model: nn.Module, is_sharded: bool) -> None:
    """Refuses a loaded model whose weights are neither plain nor 4-bit codes under an adapter."""
    settings = _settings_in(unwrap(model).config)
    if not settings:
        return
    if not settings.get("load_in_4bit"):
        raise InputError(
            f"A model that was loaded quantised with {settings['quant_method']} cannot be trained, except with "
            "bitsandbytes in 4 bits. Give its name, and it is dequantised where Transformers can do that."
        )
    configs = adapter_configs(model)
    if not configs or any(is_quantised(weight) and weight.requires_grad for weight in model.parameters()):
        raise InputError("Weights of 4 bits cannot be trained. Add a `peft_config`, and keep them out of its copies.")
    if not all(map(leaves_base_alone, configs)):
        raise InputError("This `init_lora_weights` changes the base's weights, which have only 4 bits.")
    if is_sharded:
        raise InputError("A 4-bit base cannot be sharded. Use DDP, or `model=lora` under FSDP and ZeRO-3.")
    keep_codes_in_order(model)

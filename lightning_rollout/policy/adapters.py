"""Gives a model its LoRA adapter, new or from a folder, and refuses those that an engine could not be sent."""

from copy import deepcopy
from dataclasses import fields
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import (
    adapt_parameters_as_attributes,
    adapts_a_parameter,
    is_adapted,
    is_adapter_weight,
)
from lightning_rollout.weights.export import peel, unwrap

# The settings of a LoraConfig under which an adapter can be merged into its base. PEFT adds others with each release.
_MERGEABLE = """
    task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config
    r lora_alpha lora_dropout rank_pattern alpha_pattern use_rslora use_dora bias fan_in_fan_out ensure_weight_tying
    target_modules target_parameters modules_to_save exclude_modules layers_to_transform layers_pattern
    init_lora_weights loftq_config eva_config corda_config lora_ga_config
""".split()


def adapter_configs(model: nn.Module) -> list[Any]:
    return list(getattr(model, "peft_config", {}).values())


def leaves_base_alone(peft_config: Any) -> bool:
    """Other ways to start an adapter, such as PiSSA, read the base's weights and change them."""
    return getattr(peft_config, "init_lora_weights", True) in (True, False, "gaussian")


def adds_nothing_at_first(peft_config: Any) -> bool:
    """Whether the model computes with its new adapter what it did without."""
    return getattr(peft_config, "init_lora_weights", True) not in (False, "loftq")


def starts_from_whole_weights(peft_config: Any) -> bool:
    """Whether making the adapter reads the base's values, or its start can only be had again from a whole copy."""
    copies_values = getattr(peft_config, "use_dora", False) or getattr(peft_config, "modules_to_save", None)
    return bool(copies_values) or not (leaves_base_alone(peft_config) and adds_nothing_at_first(peft_config))


def keeps_its_base(model: nn.Module) -> bool:
    """Whether it has an adapter, on a base that is still as it was loaded."""
    configs = adapter_configs(model)
    return bool(configs) and all(map(leaves_base_alone, configs))


def with_new_adapter(model: Any, peft_config: Any) -> Any:
    from peft import get_peft_model

    config = deepcopy(peft_config)  # PEFT fills it in for this one model
    if config.peft_type == "LORA":
        config.lora_dropout = 0.0  # the engine has none, and PEFT refuses it on experts
        if config.target_modules == "all-linear" and not isinstance(config.exclude_modules, str):
            config.exclude_modules = {*(config.exclude_modules or ()), *_read_by_mamba_kernels(model)} or None
    try:
        return get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        raise InputError(f"PEFT cannot give {type(model).__name__} this adapter: {error}") from error


def _read_by_mamba_kernels(model: nn.Module) -> list[str]:
    """A Mamba layer's kernel takes the weight of its output projection, and would pass an adapter by."""
    parts = ("conv1d", "D", "out_proj")
    return [f"{name}.out_proj" for name, layer in model.named_modules() if all(hasattr(layer, one) for one in parts)]


def with_saved_adapter(model: Any, peft_config: Any, folder: str, hub_options: dict[str, Any]) -> Any:
    """PEFT would only warn of weights that find no place, and leave their layers without an adapter."""
    adapted = with_new_adapter(model, peft_config)
    found = adapted.load_adapter(folder, adapted.active_adapter, is_trainable=True, torch_device="cpu", **hub_options)
    if misplaced := [*found.unexpected_keys, *found.missing_keys]:
        raise InputError(
            f"The adapter in {folder!r} does not fit {type(model).__name__}: {len(misplaced)} weights are in only one "
            f"of them, such as {misplaced[0]}."
        )
    return adapted


def with_own_adapter_training(model: Any) -> Any:
    """For a model that came with its adapter, which PEFT and Transformers load frozen by default."""
    if isinstance(peel(model), PreTrainedModel):
        model = _as_peft_model(model)
    if not any(weight.requires_grad for name, weight in model.named_parameters() if not name.endswith("bias")):
        model.base_model.set_adapter(model.active_adapters)
    return model


def _as_peft_model(model: Any) -> Any:
    """Transformers puts an adapter's layers into the model itself. PEFT's wrapper makes their weights anew."""
    from peft import get_peft_model

    name, *others = model.peft_config
    config = model.peft_config[name]
    if others or not leaves_base_alone(config):
        raise InputError("Load this model's adapters with `peft.PeftModel.from_pretrained`, not with Transformers.")
    values = {key: weight.data.clone() for key, weight in model.named_parameters() if is_adapter_weight(key)}
    del model.peft_config
    wrapped = get_peft_model(model, config, name)
    for key, value in values.items():
        model.get_parameter(key).data = value
    return wrapped


def ready_adapter(model: nn.Module) -> None:
    """Refuses an adapter that cannot be merged into plain weights, which is how it reaches an engine or an export."""
    for config in adapter_configs(model):
        if config.peft_type != "LORA":
            raise InputError(f"Only LoRA and DoRA can be trained, not {config.peft_type}.")
        variants = _lora_variants(config)
        if variants:
            raise InputError(f"Only LoRA and DoRA can be trained, not {variants}.")
    base = unwrap(model)
    if is_adapted(base.get_input_embeddings()) or is_adapted(base.get_output_embeddings()):
        raise InputError("LoRA on the embedding or the output head is not supported. Name them in `modules_to_save`.")
    for name, layer in base.named_modules():
        if is_adapted(layer) and not adapts_a_parameter(layer) and not _is_linear(layer.get_base_layer()):
            raise InputError(f"LoRA on {name} is not supported, since it is no linear layer. Use `modules_to_save`.")
    adapt_parameters_as_attributes(model)


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's, which is no convolution


def _lora_variants(config: Any) -> list[str]:
    """The settings that are turned on and make it something else."""
    defaults = type(config)()
    settings = {one.name: getattr(config, one.name) for one in fields(config) if one.name not in _MERGEABLE}
    return [name for name, value in settings.items() if value and value != getattr(defaults, name)]

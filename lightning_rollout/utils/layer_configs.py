"""The settings of each layer of a Hugging Face model."""

from typing import Any


def layer_configs(config: Any) -> list[Any]:
    """Where layers differ, as Gemma 4's do in their heads, the model's own config refuses to give one value."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * config.num_hidden_layers

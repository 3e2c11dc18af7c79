"""What it takes to build a trainer's model again, without its weights."""

import copy
from typing import Any

import torch
from torch import nn

from lightning_rollout.patches.transformers import forget_implementations, model_from_config
from lightning_rollout.weights.export import unwrap


def architecture(model: nn.Module, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model's class and a config for it."""
    model = unwrap(model)
    # The innermost class that Transformers knows how to build: a subclass may live in the user's script.
    model_class = next(
        cls for cls in type(model).__mro__ if cls.__module__.startswith(("transformers.", "transformers_modules."))
    )
    config: Any = copy.deepcopy(model.config)
    config.architectures = [model_class.__name__]
    config.dtype = dtype
    # Believing a config that says "tied" of a head that is not, a loader would skip the head's weights.
    config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    forget_implementations(config)
    vars(config).pop("quantization_config", None)  # the weights are exported dequantised
    return model_class, config


def make_skeleton(model_class: Any, config: Any) -> Any:
    """The model without wrappers, and with no memory for its weights."""
    with torch.device("meta"):
        return model_from_config(model_class, copy.deepcopy(config), dtype=config.dtype)

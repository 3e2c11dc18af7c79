"""The parts of a multimodal model that read images and sound.

One that a run never calls is frozen for it. It then needs no optimizer state, and DDP does not wait for its gradient.
"""

from typing import Any

from torch import nn

_MARK = "frozen_towers"


def has_vision_tower(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def freeze_unused(model: Any, sees_images: bool) -> None:
    """Undoes an earlier run's choice. What the user froze stays frozen."""
    earlier = vars(model).pop(_MARK, ())
    frozen = set()
    for name, module in _tower_modules(model).items():
        is_unused = not sees_images or "audio" in name
        for own_name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad or (module, own_name) in earlier:
                parameter.requires_grad_(not is_unused)
                if is_unused:
                    frozen.add((module, own_name))
    if frozen:
        vars(model)[_MARK] = frozen


def resting_parameters(model: Any) -> set[nn.Parameter]:
    """Those that `freeze_unused` has frozen."""
    return {module.get_parameter(name) for module, name in vars(model).get(_MARK, ())}


def _tower_modules(model: Any) -> dict[str, nn.Module]:
    """All but those of the text model and its head, so projectors too."""
    if not has_vision_tower(model.config) or model.get_decoder() in (model, model.base_model):
        return {}
    of_text = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    of_text.update(model.get_input_embeddings().modules())
    return {name: module for name, module in model.named_modules() if module not in of_text}

"""Keeps the Hub's kernels out of training.

Transformers swaps in their inference forms at `eval()`, and those have no backward pass. After a validation Lightning
sets `.training` by assignment, so they would stay. Without a network, the swap raises.
"""

from typing import Any

from torch import nn

from lightning_rollout.errors import InputError

WITHOUT_HUB_KERNELS = {"use_kernels": False}  # for `from_pretrained`


def refuse_hub_kernels(options: dict[str, Any]) -> None:
    if options.get("use_kernels") or options.get("kernel_config") is not None:
        raise InputError(
            "The Hub's kernels cannot be trained with, since a validation leaves their inference forms in the model. "
            "Remove `use_kernels` and `kernel_config` from `model_init_kwargs`. `compile_layers` fuses the same work."
        )


def remove_hub_kernels(root: nn.Module) -> None:
    """From every Hugging Face model in `root`."""
    module: Any
    for module in root.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False

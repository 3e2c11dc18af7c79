"""What we need of bitsandbytes beyond its public interface. It is optional, so only a 4-bit model imports it."""

from typing import Any

import torch
from torch import Tensor, nn


def is_quantised(weight: Tensor) -> bool:
    """Whether it holds 4-bit codes, two to a byte, in place of its values."""
    return vars(weight).get("quant_state") is not None


def unpacked_shape(weight: Any) -> torch.Size:
    return torch.Size(weight.quant_state.shape)


def dequantised(weight: Any) -> Tensor:
    """The values that its layer computes with. They are made where its scales are, wherever its codes are."""
    from bitsandbytes.functional import dequantize_4bit

    state = weight.quant_state
    return dequantize_4bit(weight.data.to(state.absmax.device), state)


def keep_codes_in_order(model: nn.Module) -> None:
    """In eval mode on some CPUs, a layer would reorder its codes in place for a kernel that has no backward pass."""
    for layer in model.modules():
        if "support_avx512bf16_for_cpu" in vars(layer):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            layer.state_dict()  # puts back those that it has reordered already


def quantise_shapes(model: Any, config: Any) -> None:
    """Gives a model on the meta device the 4-bit weights that loading would. A parameter does not do that there."""
    from bitsandbytes.nn import Params4bit

    head = model.get_output_embeddings()
    for layer in model.modules():
        if type(layer) is nn.Linear and layer is not head:
            weight = Params4bit(layer.weight.data, quant_type=config.bnb_4bit_quant_type, compress_statistics=False)
            layer.weight = weight._quantize("meta")

"""What we need of PEFT's layers beyond its public interface. PEFT is optional, so this does not import it."""

from typing import Any, NamedTuple

from torch import Tensor, nn


class Lora(NamedTuple):
    """One adapter of one layer. It adds `scaling * up @ down` to the base's weight, or with `transposed` that `.T`."""

    down: Tensor
    up: Tensor
    scaling: float
    rank: int
    transposed: bool


def is_adapted(layer: nn.Module) -> bool:
    """Whether it is PEFT's wrapper around a layer, which its `get_base_layer` returns."""
    return hasattr(type(layer), "get_base_layer")


def is_lora_weight(name: str) -> bool:
    return "lora_" in name


def is_lora_up_weight(name: str) -> bool:
    """Those that start at zero."""
    return "lora_B" in name


def active_loras(layer: Any) -> list[Lora]:
    """The adapters that an adapted layer adds to its base's weight when it runs."""
    if layer.merged or layer.disable_adapters:
        return []
    return [
        Lora(
            down=layer.lora_A[name].weight,
            up=layer.lora_B[name].weight,
            scaling=layer.scaling[name],
            rank=layer.r[name],
            transposed=layer.fan_in_fan_out,
        )
        for name in layer.active_adapters
        if name in layer.r
    ]


def lora_scalings(model: nn.Module) -> list[dict[str, float]]:
    """For each adapted layer, its live table of scalings by adapter."""
    layers: list[Any] = [layer for layer in model.modules() if is_adapted(layer)]
    return [layer.scaling for layer in layers]


def cast_inputs_only_while(model: nn.Module, condition: object) -> None:
    """Adapted layers then cast their input to the adapter's type only in calls during which `condition` is true."""
    for layer in model.modules():
        if getattr(layer, "cast_input_dtype_enabled", None) is True:
            vars(layer)["cast_input_dtype_enabled"] = condition

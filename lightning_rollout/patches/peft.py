"""What we need of PEFT's layers beyond its public interface. PEFT is optional, so this does not import it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Lora(NamedTuple):
    """One adapter of one weight, which is a matrix or a stack of them, one for each expert."""

    down: Tensor
    up: Tensor
    scaling: float
    rank: int
    transposed: bool  # the weight's rows are its inputs
    matrices: int
    magnitude: Tensor | None  # DoRA's: the length that each output's vector is given afterwards
    is_summed_first: bool = False  # the layer adds it to the weight, and not its output to the weight's

    def factors(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """From the whole `down` and `up`, two stacks of matrices. The adapter adds `scaling * left @ right`."""
        right = down.reshape(self.matrices, self.rank, -1)
        left = up.reshape(-1, self.rank, self.matrices).permute(2, 0, 1)
        return (right.mT, left.mT) if self.transposed else (left, right)


def is_adapted(layer: nn.Module) -> bool:
    """Whether it is PEFT's wrapper around a layer, which its `get_base_layer` returns."""
    return hasattr(type(layer), "get_base_layer")


def adapts_a_parameter(layer: nn.Module) -> bool:
    """Whether it is the wrapper for one of `target_parameters`."""
    return is_adapted(layer) and "parameter_name" in vars(layer)


def has_trained_copy(layer: nn.Module) -> bool:
    """Whether it is the wrapper for one of `modules_to_save`, which holds that module twice."""
    return hasattr(type(layer), "adapter_state_dict") and isinstance(getattr(layer, "modules_to_save", 0), nn.Module)


def original_and_running(layer: Any) -> tuple[nn.Module, nn.Module]:
    """Of such a wrapper. They are the same while its adapter is off."""
    copies = [layer.modules_to_save[name] for name in layer.active_adapters if name in layer.modules_to_save]
    is_on = copies and not layer.disable_adapters
    return layer.original_module, copies[0] if is_on else layer.original_module


def reads_childrens_weights(layer: Any) -> bool:
    """Whether it is a wrapper whose weights are used outside the calls of the modules that own them."""
    has_dora = is_adapted(layer) and len(layer.lora_magnitude_vector) > 0
    return has_dora or adapts_a_parameter(layer) or has_trained_copy(layer)


def is_lora_weight(name: str) -> bool:
    return "lora_" in name


def is_adapter_weight(name: str) -> bool:
    """LoRA's own, or one of the copies of `modules_to_save`."""
    return is_lora_weight(name) or ".modules_to_save." in name


def is_lora_up_weight(name: str) -> bool:
    """Those that start at zero."""
    return "lora_B" in name


def active_loras(layer: Any) -> dict[str, list[Lora]]:
    """By the names of its base's weights, the adapters that an adapted layer applies when it runs, in their order."""
    inner = active_loras(layer.base_layer) if is_adapted(layer.base_layer) else {}
    own = _own_loras(layer)
    if not own:
        return inner
    name = layer.parameter_name if adapts_a_parameter(layer) else "weight"
    return inner | {name: own + inner.get(name, [])}


def _own_loras(layer: Any) -> list[Lora]:
    if layer.merged or layer.disable_adapters:
        return []
    transposed = layer.fan_in_fan_out
    matrices = 1
    if adapts_a_parameter(layer):
        transposed = layer._param_ndim == 3 and not layer._did_swap_in_out_features
        matrices = layer.num_experts
    return [
        Lora(
            down=layer.lora_A[name].weight,
            up=layer.lora_B[name].weight,
            scaling=layer.scaling[name],
            rank=layer.r[name],
            transposed=transposed,
            matrices=matrices,
            magnitude=layer.lora_magnitude_vector[name].weight if layer.use_dora[name] else None,
            is_summed_first=adapts_a_parameter(layer),
        )
        for name in layer.active_adapters
        if name in layer.r
    ]


def lora_scalings(model: nn.Module) -> list[dict[str, float]]:
    """For each adapted layer, its live table of scalings by adapter."""
    layers: list[Any] = [layer for layer in model.modules() if is_adapted(layer)]
    return [layer.scaling for layer in layers]


@contextmanager
def without_adapter(model: nn.Module) -> Iterator[None]:
    """The model computes what its base does. Adapted layers still run, and every weight keeps its `requires_grad`."""
    layers: list[Any] = list(model.modules())
    with ExitStack() as undo:
        for layer in layers:
            if has_trained_copy(layer):
                undo.callback(setattr, layer, "_disable_adapters", layer.disable_adapters)
                layer._disable_adapters = True
            elif is_adapted(layer):
                undo.callback(layer.scaling.update, dict(layer.scaling))
                layer.scaling.update(dict.fromkeys(layer.scaling, 0.0))
                for dora in layer.lora_magnitude_vector.values():
                    undo.enter_context(dora.register_forward_hook(lambda _, __, added: torch.zeros_like(added)))
        yield


def adapt_parameters_as_attributes(model: nn.Module) -> None:
    """While a module of `target_parameters` runs, the adapted weight is a plain attribute that hides the parameter.

    PEFT would register a parametrization at each call. That takes the parameter out of its module, where sharding
    looks for it, makes a new class, and computes the sum three times.
    """
    for layer in model.modules():
        if adapts_a_parameter(layer):
            vars(layer)["_activate_lora"] = MethodType(_activate_lora, layer)


@contextmanager
def _activate_lora(layer: Any, _: list[str]) -> Iterator[None]:
    base = layer.get_base_layer()
    weight = getattr(base, layer.parameter_name)
    for lora in _own_loras(layer):
        left, right = lora.factors(lora.down.to(weight.dtype), lora.up.to(weight.dtype))
        stack = weight.view(lora.matrices, *weight.shape[-2:])
        with torch.autocast(weight.device.type, enabled=False):  # some routers compute in fp32
            weight = torch.baddbmm(stack, left, right, alpha=lora.scaling).view(weight.shape)
    vars(base)[layer.parameter_name] = weight
    try:
        yield
    finally:
        vars(base).pop(layer.parameter_name, None)


def cast_inputs_only_while(model: nn.Module, condition: object) -> None:
    """Adapted layers then cast their input to the adapter's type only in calls during which `condition` is true."""
    for layer in model.modules():
        if getattr(layer, "cast_input_dtype_enabled", None) is True:
            vars(layer)["cast_input_dtype_enabled"] = condition

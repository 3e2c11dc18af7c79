"""What we need of Transformers beyond its public interface."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_layers import GradientCheckpointingLayer

# With these variables, `from_pretrained` reads a weight only when it is needed.
READ_ONE_AT_A_TIME = {"HF_DEACTIVATE_ASYNC_LOAD": "1"}

# Functions that each model's file has its own copy of, and that its layers look up at each call.
CONVOLUTION = "causal_conv1d_fn"
GATED_DELTA_RULE = "torch_chunk_gated_delta_rule"
MAMBA2_SCAN = "mamba2_chunk_scan"
FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"  # returns None where there is no kernel

# Earlier Transformers checkpoint a layer's whole call. Later ones do it within the class's `forward`.
_CHECKPOINTS_WITHIN_FORWARD = "__call__" not in vars(GradientCheckpointingLayer)


def attention_implementation(model: Any) -> str:
    """The name of the one that the text model uses."""
    return model.config.get_text_config()._attn_implementation


def experts_implementation(model: Any) -> str:
    """The name of the one that the text model uses."""
    return model.config.get_text_config()._experts_implementation


def forget_implementations(config: Any) -> None:
    """A model that is built from the config then chooses its own attention and experts."""
    config._attn_implementation = None
    config._experts_implementation = None


def eager_attention(attention: Any) -> Callable[..., Any]:
    """The function that an attention module calls under the "eager" implementation."""
    return _modeling_files(attention)[0].eager_attention_forward


def has_function(module: Any, name: str) -> bool:
    """Whether the module's file has it."""
    return any(hasattr(file, name) for file in _modeling_files(module))


def intercept_function(module: Any, name: str, around: Callable[..., Any]) -> None:
    """If the module's file has the function, its calls go to `around(function, ...)` for the rest of the process."""
    for file in _modeling_files(module):
        function = getattr(file, name, None)
        if function is not None and not hasattr(function, "intercepted"):
            setattr(file, name, _through(around, function))


def _through(around: Callable[..., Any], function: Any) -> Callable[..., Any]:
    class Through:
        intercepted = staticmethod(function)

        def __new__(cls) -> Any:
            """The `kernels` package unpickles a layer's function by calling the type of what is in the file."""
            return type(function)()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return around(function, *args, **kwargs)

    return object.__new__(Through)


def _modeling_files(module: Any) -> list[Any]:
    """Where its classes are defined. Sharding may have given it a subclass from elsewhere."""
    names = [cls.__module__ for cls in type(module).__mro__]
    return [sys.modules[name] for name in names if name.rpartition(".")[2].startswith("modeling_")]


def model_from_config(model_class: Any, config: Any, **options: Any) -> Any:
    """`AutoModel.from_config`, for a class that is already known."""
    return model_class._from_config(config, **options)


def was_loaded(parameter: Any) -> bool:
    """During `from_pretrained`: whether the parameter holds the checkpoint's values."""
    return getattr(parameter, "_is_hf_initialized", False)


def replace_forward(layer: Any, forward: Callable[..., Any]) -> None:
    """As a method, so that a copy of the model runs its own layers."""
    layer.forward = MethodType(forward, layer)


def has_replaced_forward(layer: Any) -> bool:
    """Unpickling leaves the class's own in its place, which does not count."""
    if "forward" not in vars(layer):
        return False
    of_classes = [vars(cls)["forward"] for cls in type(layer).__mro__ if "forward" in vars(cls)]
    return getattr(layer.forward, "__func__", None) not in of_classes


def restore_forward(layer: Any, forward: Callable[..., Any]) -> None:
    """Undoes `replace_forward`, unless the layer has had another `forward` since."""
    if getattr(vars(layer).get("forward"), "__func__", None) is forward:
        del layer.forward


@contextmanager
def forward_replaced(layer: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """For a while. `forward` does not get the layer."""
    earlier = vars(layer).get("forward")
    layer.forward = forward
    try:
        yield
    finally:
        if earlier is None:
            del layer.forward
        else:
            layer.forward = earlier


@contextmanager
def not_checkpointed(layer: Any) -> Iterator[None]:
    """For a while, Transformers does not checkpoint the layer."""
    earlier = layer.gradient_checkpointing
    layer.gradient_checkpointing = False
    try:
        yield
    finally:
        layer.gradient_checkpointing = earlier


def forward_through(around: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any) -> Any:
    """For a decoder layer's replaced `forward`: calls `around(plain_forward, layer, ...)`, in a recomputation too."""
    forward = type(layer).forward
    if not _CHECKPOINTS_WITHIN_FORWARD:
        return around(forward, layer, *args, **kwargs)
    call = partial(around, forward.__wrapped__, layer, **kwargs)
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(call, *args)
    return call(*args)


def default_conversions(model: Any) -> list[Any]:
    """From a published checkpoint to the model. Only a larger model's has a prefix around the whole model."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    return [one for one in conversions if one.scope_prefix or not isinstance(one, PrefixChange)]


def names_in_memory(model: Any, keys: Iterable[str]) -> tuple[dict[str, str], list[Any]]:
    """The weight that each of a checkpoint's keys is read into, if there is one, and the conversions that match."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)  # new ones, which remember if they match
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]
    weights = model.state_dict()
    names = {}
    for key in keys:
        name, _ = rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
        if name in weights or key in weights:
            names[key] = name if name in weights else key
    return names, [one for one in conversions if one.was_used()]


def converted_together(conversions: list[Any], names: Iterable[str]) -> list[list[str]]:
    """The weights that a checkpoint holds in another shape, in the groups that are converted as one."""
    converters = [one.reverse_transform() for one in reversed(conversions) if isinstance(one, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for name in names:
        first_key, pattern = rename_source_key(name, [], converters)
        if pattern is not None:
            groups.setdefault(first_key, []).append(name)
    return list(groups.values())


def undo_conversions(skeleton: Any, conversions: list[Any], weights: dict[str, Any]) -> dict[str, Any]:
    """Some of a model's weights, as `save_pretrained` would write them."""
    skeleton._weight_conversions = conversions
    return revert_weight_conversion(skeleton, weights)

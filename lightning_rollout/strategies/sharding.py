"""Hands a policy to FSDP2, FSDP or ZeRO-3 one decoder layer at a time, so that it is never whole on a device."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import wrap

from lightning_rollout.patches.deepspeed import is_partitioned
from lightning_rollout.patches.lightning import attached_trainer
from lightning_rollout.patches.peft import reads_childrens_weights
from lightning_rollout.policy.layers import decoder_layers
from lightning_rollout.policy.split_loading import assemble
from lightning_rollout.strategies.kinds import shards_weights

Sharder = Callable[[nn.Module], nn.Module]
_HALF_DTYPES = {"bf16": torch.bfloat16, "16": torch.float16}


def shard_model(module: LightningModule) -> None:
    """Shards a LightningModule's policy as the Trainer's strategy asks, one decoder layer at a time.

    Call it from `configure_model`. It does nothing under a strategy that keeps the weights whole, or a second time.

    Args:
        module: Its `model` is sharded, and its `critic` if it has one.

    Example::

        class MyModule(L.LightningModule):
            def configure_model(self):
                lightning_rollout.shard_model(self)
    """
    trainer = attached_trainer(module)
    if trainer is None or not shards_weights(trainer):
        return
    for name in ("model", "critic"):
        model = getattr(module, name, None)
        if model is not None and not is_sharded(model):
            setattr(module, name, _by_layers(model, _sharder(trainer), trainer.strategy.root_device))


def _sharder(trainer: Trainer) -> Sharder:
    strategy = trainer.strategy
    half = _HALF_DTYPES.get(str(trainer.precision).partition("-")[0])
    if isinstance(strategy, ModelParallelStrategy):
        return _fsdp2(trainer, half)
    if isinstance(strategy, FSDPStrategy):
        return _fsdp(strategy)
    return _zero(strategy, half)


def shard_frozen(model: nn.Module, trainer: Trainer) -> None:
    """With FSDP2 under every strategy: it needs no optimizer, and no place in the LightningModule."""
    _by_layers(model, _fsdp2(trainer, None), trainer.strategy.root_device)


def _by_layers(model: nn.Module, shard: Sharder, device: torch.device) -> nn.Module:
    # FSDP hides a layer's parameters among its own, so those outside all layers are listed first.
    layers = decoder_layers(model)
    prefixes = tuple(f"{name}." for name in layers)
    outside = [parameter for name, parameter in model.named_parameters() if not name.startswith(prefixes)]
    for name, layer in layers.items():
        for parameter in layer.parameters():
            assemble(parameter, device)
        model.set_submodule(name, shard(layer))
    for parameter in outside:
        assemble(parameter, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    return shard(model)


def is_sharded(model: nn.Module) -> bool:
    by_zero = is_partitioned(next(model.parameters()))
    return by_zero or isinstance(model, FSDPModule | FullyShardedDataParallel)


def _fsdp2(trainer: Trainer, half: torch.dtype | None) -> Sharder:
    """Over all ranks. The strategy's own mesh would make a machine's GPUs tensor-parallel by default."""
    mesh = init_device_mesh(trainer.strategy.root_device.type, (trainer.world_size,))
    precision = MixedPrecisionPolicy(param_dtype=half, reduce_dtype=torch.float32, cast_forward_inputs=False)

    def shard(unit: nn.Module) -> nn.Module:
        fully_shard(unit, mesh=mesh, mp_policy=precision)
        return unit

    return shard


def _fsdp(strategy: FSDPStrategy) -> Sharder:
    precision = strategy.mixed_precision_config
    if precision is not None:
        precision = replace(precision, buffer_dtype=None)  # keeps rotary frequencies exact
    options = {
        "mixed_precision": precision,
        "device_id": strategy.root_device,
        "auto_wrap_policy": None,
        "use_orig_params": True,
    }
    return lambda unit: wrap(unit, **options)  # adds the rest of the strategy's arguments


def _zero(strategy: Any, half: torch.dtype | None) -> Sharder:
    import deepspeed

    def shard(unit: nn.Module) -> nn.Module:
        for parameter in unit.parameters():
            if not is_partitioned(parameter):
                parameter.data = parameter.data.to(half or torch.float32)
        deepspeed.zero.Init(module=unit, config_dict_or_path=strategy.config, remote_device=strategy.remote_device)
        # A layer is gathered whole and once, however often its parts are called on this rank, and in whatever order.
        layers = decoder_layers(unit).values()
        for layer in layers:
            if not deepspeed.utils.z3_leaf_module(layer):
                deepspeed.utils.set_z3_leaf_module(layer, True)
                layer.register_forward_pre_hook(_with_an_input_to_wait_for, with_kwargs=True)
        # Not so for PEFT's wrappers outside the layers: around an embedding, the gradient would never be reduced.
        inside = {module for layer in layers for module in layer.modules()}
        for wrapper in filter(reads_childrens_weights, set(unit.modules()) - inside):
            for parameter in wrapper.parameters():
                deepspeed.zero.register_external_parameter(wrapper, parameter)
        for module in filter(_reads_an_embedding, unit.modules()):
            embedding = module.get_submodule("language_model.embed_tokens")
            deepspeed.zero.register_external_parameter(module, embedding.weight)
        return unit

    return shard


def _with_an_input_to_wait_for(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """ZeRO-3 reduces a whole layer's gradients when its positional inputs have theirs. So one must need it."""
    if not (torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())):
        return None
    if not args:
        _, name, *_ = inspect.signature(type(layer).forward).parameters
        args = (kwargs.pop(name),)
    hidden, *others = args
    return (hidden if hidden.requires_grad else hidden.detach().requires_grad_(), *others), kwargs


def _reads_an_embedding(module: Any) -> bool:
    """Without a call, as the part of Gemma 4 that joins images and text does for its layers' own inputs."""
    text_model = dict(module.named_children()).get("language_model")
    return bool(getattr(text_model, "hidden_size_per_layer_input", None))

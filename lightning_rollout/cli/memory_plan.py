"""Estimates what a run needs on each device, from the model's shapes alone."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_rollout.callback import RolloutCallback
from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines.base import DTYPES, Engine
from lightning_rollout.policy.head import SLAB_BYTES
from lightning_rollout.training.generation import Generation
from lightning_rollout.training.strategies import engine_dtype, shards_weights, uses_deepspeed
from lightning_rollout.weights.export import Export, unwrap
from lightning_rollout.weights.staging import BUFFERS

Plan = dict[str, float]  # bytes
STAYS_WHILE_GENERATING = {None: ("weights", "optimizer", "reference"), "optimizer": ("weights",), "all": ()}


def trainer_plan(trainer: Trainer, data: RolloutDataModule, generation: Generation) -> Plan:
    policy, ranks, strategy = generation.policy, trainer.world_size, trainer.strategy
    zero = strategy.config["zero_optimization"]["stage"] if uses_deepspeed(trainer) else 0  # type: ignore[attr-defined]
    stage = 3 if shards_weights(trainer) else zero
    parameters = [one for model in policy.models for one in model.parameters()]
    trained = sum(one.nbytes for one in parameters if one.requires_grad)
    width = 2 if "16" in str(trainer.precision) else 4
    tokens = max(data.max_tokens_per_microbatch, generation.max_model_len)
    vocabulary = unwrap(policy.model).config.get_text_config().vocab_size
    reference = policy.reference and policy.reference.source
    frozen = reference.shapes().num_parameters() * width if reference else 0
    return {
        "weights": sum(one.nbytes for one in parameters) / (ranks if stage == 3 else 1),
        "gradients": trained / (ranks if stage >= 2 else 1),
        "optimizer": 2 * trained / (ranks if stage >= 1 else 1),
        "half-precision copy": trained / 2 if width == 2 and stage < 3 else 0,
        "reference": frozen / (ranks if stage == 3 else 1),
        f"activations of {tokens} tokens": tokens * sum(activation_bytes(model, width) for model in policy.models),
        "logits": min(SLAB_BYTES[strategy.root_device.type], tokens * vocabulary * width),
    }


def activation_bytes(model: Any, width: int) -> float:
    """That a token keeps for the backward pass, in a model that is built like Llama."""
    config = (base := unwrap(model)).config.get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "intermediate_size", None) or 4 * hidden
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = experts * getattr(config, "moe_intermediate_size", inner)
    layer = (16 + 9 * width) * hidden + 4 * width * inner
    return float(layer + 4 * hidden * layers if base.is_gradient_checkpointing else layer * layers)


def engine_plan(trainer: Trainer, data: RolloutDataModule, rollout: RolloutCallback, generation: Generation) -> Plan:
    """The KV cache is for a whole rollout at once. With less, the engine takes it in parts."""
    engine, model = generation.engine, generation.policy.model
    dtype: Any = DTYPES.get(engine.dtype, engine.dtype) or engine_dtype(trainer)  # type: ignore[arg-type]
    team, devices = (engine.team_size, trainer.world_size) if isinstance(engine, Engine) else (1, engine.size)
    config, weights = unwrap(model).config.get_text_config(), Export(model, torch.device("meta")).size(dtype)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    samples = data.prompts_per_step * trainer.accumulate_grad_batches * rollout.num_generations
    tokens = -(-samples * generation.max_model_len // devices)
    return {
        "weights": weights / team,
        "staging buffers": BUFFERS * min(engine.buffer_bytes, weights),
        f"KV cache, up to {tokens} tokens": tokens * 2 * config.num_hidden_layers * heads * head_size * dtype.itemsize,
    }

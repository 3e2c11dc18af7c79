"""What differs between Lightning's strategies, apart from how they shard."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    FSDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)

from lightning_rollout.errors import InputError
from lightning_rollout.utils.ranks import Ranks


def world(trainer: Trainer) -> Ranks:
    return Ranks.in_teams(trainer.world_size)


def local_log_dir(trainer: Trainer) -> Path | None:
    """All ranks must ask together."""
    folder = trainer.log_dir or trainer.default_root_dir
    return None if "://" in folder else Path(folder).absolute()


def uses_deepspeed(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy, DeepSpeedStrategy)


def shards_weights(trainer: Trainer) -> bool:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy):
        return strategy.zero_stage_3
    return isinstance(strategy, FSDPStrategy | ModelParallelStrategy)


def engine_dtype(trainer: Trainer) -> torch.dtype:
    precision = str(trainer.precision)
    if precision.startswith("bf16"):
        return torch.bfloat16
    if precision.startswith("16"):
        return torch.float16
    if trainer.strategy.root_device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def prepare_strategy(trainer: Trainer) -> None:
    strategy: Any = trainer.strategy
    if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy | FSDPStrategy | ModelParallelStrategy):
        raise InputError(f"{type(strategy).__name__} is not supported: use one device, DDP, FSDP or DeepSpeed.")
    if strategy.root_device.type not in ("cpu", "cuda"):
        raise InputError(f"Engines run on 'cpu' and 'cuda', not on {strategy.root_device.type!r}.")
    if isinstance(strategy, DeepSpeedStrategy) and strategy.config:
        if not trainer.lightning_module.automatic_optimization:
            raise InputError("DeepSpeed takes each `manual_backward` for a whole batch. Use `accumulate_gradients`.")
        zero = strategy.config.get("zero_optimization", {})
        if zero.get("offload_param", {}).get("device") == "nvme":
            raise InputError("Weights on NVMe cannot be sent to the engine. Offload parameters to 'cpu'.")
        # Torch's fused AdamW runs on a CPU too, and needs no compiler.
        strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)

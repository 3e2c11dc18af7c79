"""Finds the policy in a LightningModule, and readies it for the Trainer."""

import warnings

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy

from lightning_rollout.algorithms import make_algorithm
from lightning_rollout.chat.codec import Codec
from lightning_rollout.errors import InputError
from lightning_rollout.memory import cache_host_allocations
from lightning_rollout.policy import prepare
from lightning_rollout.policy.loading import load_tokenizer
from lightning_rollout.weights.export import unwrap


class Policy:
    """Built in `setup`, before the Trainer has moved or cast the model."""

    def __init__(self, trainer: Trainer, module: LightningModule) -> None:
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
            raise InputError(f"{type(strategy).__name__} is not supported: use one device, or strategy='ddp'.")
        if strategy.root_device.type not in ("cpu", "cuda"):
            raise InputError(f"Engines run on 'cpu' and 'cuda', not on {strategy.root_device.type!r}.")
        model = getattr(module, "model", None)
        if not isinstance(model, torch.nn.Module) or not hasattr(unwrap(model), "get_output_embeddings"):
            raise InputError(
                f"{type(module).__name__} must keep its Hugging Face causal language model in `self.model`."
            )
        prepare.check_exportable(model)
        prepare.train_without_noise(model)
        self.model, base = model, unwrap(model)
        tokenizer = getattr(module, "tokenizer", None)
        self.codec = Codec(load_tokenizer(base.name_or_path) if tokenizer is None else tokenizer, base)
        self.algorithm = make_algorithm(getattr(module, "algorithm", "grpo"))
        self.context_length: int | None = getattr(base.config.get_text_config(), "max_position_embeddings", None)
        self._buffers = prepare.fp32_buffers(model)

    def ready(self) -> None:
        """Once the model is on its device and in its precision."""
        prepare.restore_buffers(self.model, self._buffers)
        prepare.check_head(self.model)
        if reason := prepare.enable_trees(self.model):
            warnings.warn(
                f"{type(unwrap(self.model)).__name__} trains on padded rows, without sharing prefixes: {reason}.",
                stacklevel=1,
            )
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if any(parameter.dtype.itemsize < 4 for parameter in trained):
            warnings.warn(
                "The weights are in half precision, where small updates round to nothing. "
                "Keep them in fp32, with precision='bf16-mixed'.",
                stacklevel=1,
            )
        if next(self.model.parameters()).device.type == "cpu":
            cache_host_allocations()

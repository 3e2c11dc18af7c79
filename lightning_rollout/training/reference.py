"""Models that score but never train. They stay outside the LightningModule, and so out of its checkpoints."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_rollout.chat.images import Vision
from lightning_rollout.policy import prepare
from lightning_rollout.policy.loading import ModelSource, check_vocabulary
from lightning_rollout.policy.logprobs import reference_logprobs, token_logprobs
from lightning_rollout.records import MicroBatch
from lightning_rollout.strategies.kinds import shards_weights
from lightning_rollout.strategies.offload import Offload
from lightning_rollout.strategies.sharding import shard_frozen
from lightning_rollout.training.start import Start
from lightning_rollout.weights.shards import Layout

Logprobs = Callable[[MicroBatch], Tensor]


class Frozen:
    """A model that, with `offload`, is on the device only while it is `present`."""

    def __init__(self, model: nn.Module, device: torch.device, offload: bool) -> None:
        self._model = model
        self._away = Offload(device) if offload else None
        self._leave()

    @contextmanager
    def present(self) -> Iterator[None]:
        if self._away:
            self._away.move_back()
        try:
            yield
        finally:
            self._leave()

    def close(self) -> None:
        if self._away:
            self._away.move_back()

    def _leave(self) -> None:
        Layout(self._model)  # drops what FSDP still holds gathered
        if self._away:
            self._away.move_out(self._model.parameters())


class Reference:
    """What the KL term is measured against: a teacher, or the policy at step 0."""

    def __init__(self, module: Any, chosen: Any, tokenizer: Any, start: Start) -> None:
        self._module = module
        self._start = start
        self._chosen: ModelSource | None = None
        if isinstance(chosen, nn.Module):
            self._chosen = ModelSource(chosen)
        elif chosen is not None:
            self._chosen = ModelSource(os.fspath(chosen))
            check_vocabulary(os.fspath(chosen), tokenizer)

    @property
    def source(self) -> ModelSource | None:
        """None if it is the policy's own base."""
        return self._chosen or self._start.source

    def ready(self, trainer: Trainer, offload: bool, vision: Vision | None) -> None:
        if self.source is None:
            return
        device = trainer.strategy.root_device
        sharded = shards_weights(trainer)
        dtype = torch.bfloat16 if str(trainer.precision).startswith("bf16") else torch.float32
        self.model = self.source.copy().load_frozen(sharded, dtype)
        if sharded:
            shard_frozen(self.model, trainer)
        else:
            self.model.to(device)
        prepare.ready_head(self.model, device)
        if reason := prepare.enable_trees(self.model, device, vision):
            warnings.warn(f"The reference runs on padded rows, without sharing prefixes: {reason}.", stacklevel=1)
        self._frozen = Frozen(self.model, device, offload)

    @contextmanager
    def present(self) -> Iterator[Logprobs]:
        if self.source is None:
            yield partial(reference_logprobs, self._module.model)
            return
        with self._frozen.present():
            yield partial(token_logprobs, self.model)

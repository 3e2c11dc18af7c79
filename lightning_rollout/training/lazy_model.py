"""A LightningModule that reads its weights on first use, by when a Trainer may have said to keep only a share."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import FSDPStrategy
from torch import distributed
from typing_extensions import override

from lightning_rollout.policy.fingerprint import Fingerprint, fingerprint
from lightning_rollout.policy.loading import ModelSource, adds_nothing_at_first
from lightning_rollout.strategies.kinds import shards_weights


class Origin(NamedTuple):
    """The policy before anything trained it."""

    given: Fingerprint
    adapted: Fingerprint  # with the adapter that `peft_config` made
    is_same_policy: bool  # whether those two compute the same


class LazyModelModule(LightningModule):
    model: Any
    critic: Any
    origin: Origin | None = None  # once the weights have been read
    initial: ModelSource | None = None  # where the given model can be had again

    def __init__(self, source: ModelSource, critic: ModelSource | None) -> None:
        super().__init__()
        for one in filter(None, (source, critic)):
            one.check()
        self._unread: tuple[ModelSource, ModelSource | None] | None = (source, critic)
        if not isinstance(source.model, str):
            self._read()

    def read_shapes_only(self) -> None:
        """For checking a run that will not train."""
        if self._unread:
            source, critic = self._unread
            self._unread = (replace(source, shapes_only=True), critic and replace(critic, shapes_only=True))

    def _read(self) -> None:
        unread, trainer = vars(self).get("_unread"), self._trainer
        if unread is None:
            return
        split = trainer is not None and shards_weights(trainer) and distributed.is_initialized()
        # A frozen base needs no more bits than it is used with. FSDP wants one type in a layer.
        in_bf16 = (
            trainer and str(trainer.precision).startswith("bf16") and not isinstance(trainer.strategy, FSDPStrategy)
        )
        (source, critic), options = unread, (split, torch.bfloat16 if in_bf16 else torch.float32)
        if "model" not in self._modules:
            base = source.load_base(*options)
            given = fingerprint(base)
            model = self._modules["model"] = source.adapt(base)
            self.origin = Origin(given, fingerprint(model), adds_nothing_at_first(source.peft_config))
        self._modules["critic"], self._unread = critic and critic.load_critic(*options), None

    def _read_unless_launching(self) -> None:
        """Launchers walk the module before the ranks have met."""
        if self._trainer is None or not shards_weights(self._trainer) or distributed.is_initialized():
            self._read()

    @override
    def __getattr__(self, name: str) -> Any:
        if name in ("model", "critic"):
            self._read()
        return super().__getattr__(name)

    @override
    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        self._read_unless_launching()
        return super().named_modules(*args, **kwargs)

    @override
    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._read_unless_launching()
        return super()._apply(*args, **kwargs)

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._read()
        return super().state_dict(*args, **kwargs)

    @override
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._read()
        return super().load_state_dict(*args, **kwargs)

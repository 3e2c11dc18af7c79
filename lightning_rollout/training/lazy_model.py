"""A LightningModule that reads its weights on first use, by when a Trainer may have said to keep only a share.

Its state leaves out the frozen base of an adapter.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import distributed
from typing_extensions import override

from lightning_rollout.errors import InputError
from lightning_rollout.patches.lightning import attached_trainer
from lightning_rollout.patches.peft import is_adapter_weight
from lightning_rollout.patches.torch import NoticesConversion, own_modules
from lightning_rollout.policy.adapters import adds_nothing_at_first, keeps_its_base
from lightning_rollout.policy.fingerprint import Fingerprint, fingerprint
from lightning_rollout.policy.loading import ModelSource
from lightning_rollout.strategies.kinds import shards_weights
from lightning_rollout.training.frozen_base import CHECKPOINT_KEY, FrozenBase


class Origin(NamedTuple):
    """The policy before anything trained it."""

    given: Fingerprint
    adapted: Fingerprint  # with the adapter that `peft_config` made
    is_same_policy: bool  # whether those two compute the same


class LazyModelModule(NoticesConversion, LightningModule):
    model: Any
    critic: Any
    origin: Origin | None = None  # once the weights have been read
    initial: ModelSource | None = None  # where the given model can be had again

    def __init__(self, source: ModelSource, critic: ModelSource | None) -> None:
        super().__init__()
        source.check()
        if critic is not None:
            critic.check()
        self._frozen_base = FrozenBase()
        self.register_load_state_dict_post_hook(self._frozen_base.excuse)
        self._unread: tuple[ModelSource, ModelSource | None] | None = (source, critic)
        if not isinstance(source.model, str):
            self._read()

    def read_shapes_only(self) -> None:
        """For checking a run that will not train."""
        if self._unread:
            source, critic = self._unread
            if critic is not None:
                critic = replace(critic, shapes_only=True)
            self._unread = (replace(source, shapes_only=True), critic)

    def _read(self, saved_dtype: torch.dtype = torch.float32) -> None:
        """`saved_dtype` is for a frozen base if there is no Trainer. Quantising another type gives other codes."""
        unread = vars(self).get("_unread")
        if unread is None:
            return
        source, critic = unread
        trainer = attached_trainer(self)
        split = trainer is not None and shards_weights(trainer) and distributed.is_initialized()
        frozen_dtype = saved_dtype if trainer is None else _frozen_dtype(trainer)
        device = None if trainer is None else trainer.strategy.root_device
        children = own_modules(self)
        if "model" not in children:
            base = replace(source, device=device).load_base(split, frozen_dtype)
            given = fingerprint(base)
            model = source.adapt(base)
            children["model"] = model
            self.origin = Origin(given, fingerprint(model), adds_nothing_at_first(source.peft_config))
        children["critic"] = None if critic is None else replace(critic, device=device).load_critic(split, frozen_dtype)
        self._unread = None
        self._frozen_base.note(self)

    def _read_unless_launching(self) -> None:
        """Launchers walk the module before the ranks have met."""
        trainer = attached_trainer(self)
        if trainer is None or not shards_weights(trainer) or distributed.is_initialized():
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
    def before_conversion(self) -> None:
        self._read_unless_launching()

    @override
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._read()
        state = super().state_dict(*args, **kwargs)
        for key in self._frozen_base.among(list(state), self):
            del state[key]
        return state

    @override
    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._read()
        return super().load_state_dict(*args, **kwargs)

    @override
    def configure_model(self) -> None:
        trainer = attached_trainer(self)
        if trainer is None:  # in `load_from_checkpoint`, which is yet to show the checkpoint
            return
        self._read()
        self._frozen_base.note(self)  # which may have been changed since it was read
        if not self._frozen_base.left_out(self):
            return
        if isinstance(trainer.strategy, DeepSpeedStrategy) and all(map(keeps_its_base, self.children())):
            # That would also leave out a frozen part of an adapter.
            adapter = [weight for name, weight in self.named_parameters() if is_adapter_weight(name)]
            trainer.strategy.exclude_frozen_parameters = all(weight.requires_grad for weight in adapter)
        if isinstance(trainer.strategy, ModelParallelStrategy):
            # It would ask a single file for every parameter. `on_load_checkpoint` compares the names instead.
            self.strict_loading = False

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._frozen_base.left_out(self):
            checkpoint[CHECKPOINT_KEY] = self._frozen_base.record(self)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if record := checkpoint.get(CHECKPOINT_KEY):
            self._read(record["dtype"])
            self._frozen_base.check(record["digests"])
        saved = checkpoint.get("state_dict")
        if saved and _has_text_model_inside(dict(self.named_parameters())) and not _has_text_model_inside(saved):
            raise InputError("The checkpoint holds this model's text part alone. Open it with `text_only=True`.")


def _has_text_model_inside(names: Iterable[str]) -> bool:
    return any(".language_model." in name for name in names)


def _frozen_dtype(trainer: Trainer) -> torch.dtype:
    """A frozen base needs no more bits than it is used with. FSDP wants one type in a layer."""
    if isinstance(trainer.strategy, FSDPStrategy):
        return torch.float32
    return torch.bfloat16 if str(trainer.precision).startswith("bf16") else torch.float32

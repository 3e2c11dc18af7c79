"""The policy at step 0, which identifies a run's model and is its default reference."""

from typing import Any

from torch import nn

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import is_adapter_weight
from lightning_rollout.policy.adapters import keeps_its_base
from lightning_rollout.policy.fingerprint import Fingerprint, fingerprint
from lightning_rollout.policy.loading import ModelSource
from lightning_rollout.strategies.sharding import is_sharded
from lightning_rollout.training.lazy_model import LazyModelModule


class Start:
    """Built before a checkpoint is restored, which may show that the run began from an earlier state of the module.

    Args:
        is_reference: Whether its weights are needed later.
        continues: The Trainer has made steps already.
    """

    def __init__(self, module: Any, is_reference: bool, continues: bool) -> None:
        self._model = module.model
        self._is_reference = is_reference
        origin = module.origin if isinstance(module, LazyModelModule) else None
        self._is_checked = origin is not None or is_reference  # else the module may have loaded the checkpoint itself
        now = None if is_sharded(self._model) else fingerprint(self._model)
        is_untrained = origin is not None and now in (None, origin.adapted)
        # For each possible start, the likeliest first: a copy of it, or None if none is needed.
        self._copies: dict[Fingerprint | None, ModelSource | None] = {}
        if origin and is_reference and not origin.is_same_policy:
            origin = None  # a random adapter, which only the model itself has
            is_untrained = False
        if origin and (is_untrained or continues):
            self._add(origin.given, module.initial, is_untrained)
        if not is_untrained:
            self._add(now, None, is_present=True)
        if origin:
            self._add(origin.given, module.initial, is_untrained)
        if now and _trains_only_an_adapter(self._model):
            self._add(Fingerprint(now.weights, None), None, is_present=False)
        self.fingerprint = next(iter(self._copies))

    @property
    def source(self) -> ModelSource | None:
        """None if it is the policy's own base."""
        return self._copies.get(self.fingerprint)

    def resume(self, saved: Fingerprint | None) -> None:
        if saved is None or self.fingerprint is None:
            return
        if saved not in self._copies and self._is_checked:
            raise InputError(
                "The checkpoint's run began from other weights than this model's. Resume with the model that it began "
                "from, which is also its KL reference, or leave out `ckpt_path` to begin a new run."
            )
        self.fingerprint = saved

    def _add(self, start: Fingerprint | None, copy: ModelSource | None, is_present: bool) -> None:
        """`is_present` says that the model holds those weights now."""
        is_base = _trains_only_an_adapter(self._model) and (start is None or start.adapter is None)
        if start in self._copies:
            return
        if is_base or not self._is_reference:
            self._copies[start] = None
        elif copy or is_present:
            self._copies[start] = copy or ModelSource(self._model).copy()


def _trains_only_an_adapter(model: nn.Module) -> bool:
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return keeps_its_base(model) and all(map(is_adapter_weight, trained))

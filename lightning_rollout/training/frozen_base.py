"""Leaves an adapter's frozen base out of a module's state, and tells whether a checkpoint belongs on this base."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import is_adapter_weight
from lightning_rollout.patches.torch import WRAPPED_AS
from lightning_rollout.policy.adapters import keeps_its_base
from lightning_rollout.policy.fingerprint import weight_digest
from lightning_rollout.strategies.sharding import is_sharded

CHECKPOINT_KEY = "frozen_base"


class FrozenBase:
    """Names are those of the module's `state_dict`."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}  # of every weight of the models that have an adapter
        self._dtype = torch.float32  # that they were loaded in

    def note(self, module: nn.Module) -> None:
        """While the weights are whole. It keeps what it knows of those that are not."""
        for prefix, model in _adapted_models(module):
            if not is_sharded(model):
                self._digests |= {name: weight_digest(weight) for name, weight in _weights(model, prefix)}
                self._dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())

    def left_out(self, module: nn.Module) -> set[str]:
        """Not a frozen part of the adapter, which would start from other random values the next time."""
        return {
            name
            for prefix, model in _adapted_models(module)
            for name, weight in _weights(model, prefix)
            if not weight.requires_grad and name in self._digests and not is_adapter_weight(name)
        }

    def among(self, keys: list[str], module: nn.Module) -> list[str]:
        """The keys that are left out, whatever module holds this one. A 4-bit weight has more than its own."""
        left_out = self.left_out(module)

        def is_left_out(key: str) -> bool:
            parts = key.split(".")
            if "weight" in parts:
                parts = parts[: parts.index("weight") + 1]
            return any(".".join(parts[start:]) in left_out for start in range(len(parts)))

        return list(filter(is_left_out, keys)) if left_out else []

    def excuse(self, module: nn.Module, keys: Any) -> None:
        """A hook for after `load_state_dict`, so that it does not miss them."""
        excused = set(self.among(keys.missing_keys, module))
        keys.missing_keys[:] = [key for key in keys.missing_keys if key not in excused]

    def record(self, module: nn.Module) -> dict[str, Any]:
        """For a checkpoint: the digest of each weight that it leaves out, and None for each that it holds."""
        left_out = self.left_out(module)
        digests = {name: digest if name in left_out else None for name, digest in self._digests.items()}
        return {"digests": digests, "dtype": self._dtype}

    def check(self, digests: dict[str, str | None]) -> None:
        """Refuses a checkpoint that would make another policy of this module than the one that was saved."""
        if unmatched := sorted(digests.keys() ^ self._digests.keys()):
            raise InputError(
                f"The checkpoint holds an adapter for another model or `peft_config`: only one has {unmatched[0]}."
            )
        if changed := [name for name, digest in digests.items() if digest not in (None, self._digests[name])]:
            raise InputError(
                f"The checkpoint holds only an adapter, which was trained on other weights than this model's, such as "
                f"{changed[0]}. Give the model that it was trained on, quantised in the same way if it was."
            )


def _adapted_models(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, child) for name, child in module.named_children() if keeps_its_base(child)]


def _weights(model: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Parameter]]:
    for name, weight in model.named_parameters(prefix, remove_duplicate=False):
        yield ".".join(part for part in name.split(".") if part not in WRAPPED_AS), weight

"""Copies a user's state in a form that a checkpoint can load with `weights_only`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from lightning_rollout.errors import InputError


def storable_copy(value: Any, name: str) -> Any:
    """Refuses what would be saved without complaint, and then make the checkpoint unreadable."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {storable_copy(key, name): storable_copy(one, name) for key, one in value.items()}
    if type(value) in (list, tuple):
        return type(value)(storable_copy(one, name) for one in value)
    raise InputError(
        f"{name} holds a {type(value).__name__}, which a checkpoint cannot load. "
        "Use tensors, numbers, strings, lists, tuples and dicts."
    )

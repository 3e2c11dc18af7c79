"""Loads a model of which each rank keeps only its share, until the strategy takes it a layer at a time.

Transformers still does the reading, renaming and merging of experts. It hands over one parameter at a time, and each is
swapped for a stand-in that has its shape and takes no memory.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.functional import pad
from torch.nn.modules.module import register_module_parameter_registration_hook

from lightning_rollout.patches.transformers import READ_ONE_AT_A_TIME, was_loaded
from lightning_rollout.policy.fingerprint import sample_of
from lightning_rollout.utils.environ import temporary_environ


@contextmanager
def keeping_one_share() -> Iterator[None]:
    """For a call of `from_pretrained`."""
    rank = distributed.get_rank()
    ranks = distributed.get_world_size()

    def swap(module: nn.Module, name: str, loaded: Any) -> Any:
        if not was_loaded(loaded) or hasattr(loaded, "share"):
            return None
        flat = loaded.detach().reshape(-1)
        size = math.ceil(len(flat) / ranks)
        own = flat[rank * size :][:size]
        # Transformers ties two loaded weights only if they are equal, so a stand-in holds a digest of its values.
        digest = flat[:: len(flat) // 4096 + 1].sum()
        stand_in = nn.Parameter(digest.expand(loaded.shape), loaded.requires_grad)
        vars(stand_in).update(vars(loaded), share=pad(own, (0, size - len(own))).clone(), sample=sample_of(loaded))
        return stand_in

    # Its threads would otherwise read the whole checkpoint ahead.
    with temporary_environ(READ_ONE_AT_A_TIME), register_module_parameter_registration_hook(swap):
        yield


def assemble(parameter: nn.Parameter, device: torch.device) -> None:
    """Makes a parameter whole on `device`. All ranks must call it, if it is a stand-in."""
    share = vars(parameter).pop("share", None)
    if share is None:
        parameter.data = parameter.data.to(device)
        return
    whole = share.new_empty(distributed.get_world_size() * len(share), device=device)
    distributed.all_gather(list(whole.split(len(share))), share.to(device))
    parameter.data = whole[: parameter.numel()].view(parameter.shape)


def cast(parameter: Any, dtype: torch.dtype) -> None:
    """In place. A stand-in stays one."""
    if hasattr(parameter, "share"):
        parameter.share = parameter.share.to(dtype)
        parameter.data = torch.zeros((), dtype=dtype).expand(parameter.shape)
    else:
        parameter.data = parameter.data.to(dtype)

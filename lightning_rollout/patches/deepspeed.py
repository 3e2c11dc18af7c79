"""What we need of DeepSpeed beyond its public interface. DeepSpeed is optional, so this does not import it."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# A checkpoint's folder has a file that names the subfolder with the state. Lightning always gives that one name.
TAG_FILE = "latest"
TAG = "checkpoint"


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 has split it between the ranks."""
    return hasattr(tensor, "ds_tensor")  # not `ds_id`, which the optimizer's flat tensors have too


def partition(tensor: Any) -> Tensor:
    """This rank's part of a partitioned parameter: flat, and padded to the same length on all ranks."""
    return tensor.ds_tensor


def partition_length(tensor: Any) -> int:
    return tensor.ds_tensor.ds_numel


def whole_shape(tensor: Any) -> torch.Size:
    return tensor.ds_shape


def partition_group(tensor: Any) -> Any:
    """The ranks between which it is split."""
    return tensor.ds_process_group


def fp32_partitions(optimizer: Any) -> list[Tensor] | None:
    """What ZeRO-3's optimizer steps, and keeps out of its `param_groups` between steps. None for other optimizers."""
    return getattr(optimizer, "fp32_partitioned_groups_flat", None)


def optimizer_files(checkpoint: Path) -> set[Path]:
    """Those on this machine. Each rank writes one."""
    return set((checkpoint / TAG).glob("*optim_states.pt"))

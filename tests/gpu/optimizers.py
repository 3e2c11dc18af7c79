"""The 8-bit optimizer, with bitsandbytes' kernels for the device."""

import torch

from lightning_rollout.strategies.compact_adamw import CompactAdamW
from tests import tiny
from tests.gpu import require
from tests.support.small_steps import movement


def check_small_steps(device):
    """The control is torch's AdamW on bf16 weights."""
    expected, _ = movement(torch.optim.AdamW, torch.float32, device)
    moved, _ = movement(CompactAdamW, torch.bfloat16, device)
    plain, _ = movement(torch.optim.AdamW, torch.bfloat16, device)
    error = tiny.relative_error(moved, expected)
    wrong = tiny.relative_error(plain, expected)
    return require(error < 0.05 and wrong > 0.9, f"error of 100 steps at 1e-6: {error:.3f} (plain bf16: {wrong:.2f})")

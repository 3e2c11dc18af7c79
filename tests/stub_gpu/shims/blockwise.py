"""Gives bitsandbytes' blockwise quantiser its CPU kernels."""

import warnings

import torch
from torch.utils._pytree import tree_map_only

library = torch.library.Library("bitsandbytes", "IMPL")


def on_cpu(operator):
    def run(first, *rest):
        results = operator(first.cpu(), *tree_map_only(torch.Tensor, torch.Tensor.cpu, rest))
        return tree_map_only(torch.Tensor, lambda result: result.to(first.device), results)

    return run


def compute_on_cpu(_):
    with warnings.catch_warnings(action="ignore"):  # about overriding a kernel
        for name in ("quantize_blockwise", "dequantize_blockwise"):
            library.impl(name, on_cpu(getattr(torch.ops.bitsandbytes, name)), "CUDA", allow_override=True)

"""Makes a mixture's experts follow autocast, which does not cover Transformers' grouped products.

In fp32 those take a kernel for each expert and a host sync. In bf16 they are one kernel.
"""

import copy
from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from lightning_rollout.patches.transformers import experts_implementation
from lightning_rollout.policy.head import compute_dtype
from lightning_rollout.policy.routing import expert_layers
from lightning_rollout.weights.export import unwrap

AUTOCAST_EXPERTS = "rollout_autocast"


def autocast_experts(model: nn.Module) -> None:
    """A model that was told to use another implementation keeps it."""
    base = unwrap(model)
    if expert_layers(base) and experts_implementation(base) in ("auto", "grouped_mm"):
        base.set_experts_implementation(AUTOCAST_EXPERTS)


def _grouped_under_autocast(experts: Any, hidden: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    dtype = compute_dtype(hidden)
    narrowed = copy.copy(experts)
    # As plain attributes, which are found before the parameters of the same names.
    for name, _ in experts.named_parameters(recurse=False):
        vars(narrowed)[name] = getattr(experts, name).to(dtype)  # with any adapter
    output: Tensor = ExpertsInterface()["grouped_mm"](narrowed, hidden.to(dtype), *routing, **named)
    return output.to(hidden.dtype)


ExpertsInterface.register(AUTOCAST_EXPERTS, _grouped_under_autocast)

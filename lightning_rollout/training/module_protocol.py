"""All that a run reads from a LightningModule."""

from dataclasses import dataclass
from typing import Any, Protocol

from lightning_rollout.algorithms import Algorithm


class RolloutModule(Protocol):
    """PolicyModule has all of these. A module of your own needs only `model`."""

    model: Any  # a Hugging Face causal language model
    critic: Any  # where the algorithm has one
    tokenizer: Any  # by default, loaded from the model's name
    algorithm: str | Algorithm
    compile_layers: bool
    gradient_checkpointing: bool | None  # None lets the memory plan turn it on
    router_aux_loss_coef: float

    @property
    def skip_zero_advantage(self) -> bool:
        """Whether such samples add nothing to the gradient, and need no pass."""

    @property
    def loss_is_known(self) -> bool:
        """Whether the loss is the algorithm's own. Any other may need whole episodes, and room for two passes."""


@dataclass(frozen=True)
class ModuleSettings:
    """A RolloutModule's attributes but its models, with the defaults for those that it lacks."""

    tokenizer: Any
    algorithm: str | Algorithm
    compile_layers: bool
    gradient_checkpointing: bool | None
    router_aux_loss_coef: float
    skip_zero_advantage: bool
    loss_is_known: bool

    @classmethod
    def of(cls, module: Any) -> "ModuleSettings":
        return cls(
            tokenizer=getattr(module, "tokenizer", None),
            algorithm=getattr(module, "algorithm", "grpo"),
            compile_layers=bool(getattr(module, "compile_layers", False)),
            gradient_checkpointing=getattr(module, "gradient_checkpointing", False),
            router_aux_loss_coef=getattr(module, "router_aux_loss_coef", 0.0),
            skip_zero_advantage=bool(getattr(module, "skip_zero_advantage", False)),
            loss_is_known=bool(getattr(module, "loss_is_known", False)),
        )

"""The LightningModule that trains a Hugging Face causal language model."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import SchedulerType, get_scheduler
from typing_extensions import override

from lightning_rollout.algorithms import Algorithm, PolicyGradient, make_algorithm, settings_of
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.policy.loading import ModelSource, load_tokenizer
from lightning_rollout.policy.logprobs import token_logprobs, token_values
from lightning_rollout.policy.towers import resting_parameters
from lightning_rollout.records import ExperienceBatch, MicroBatch
from lightning_rollout.strategies.saving import save_pretrained
from lightning_rollout.strategies.sharding import shard_model
from lightning_rollout.training.arguments import require_stored, stored_arguments, tokenizer_digest
from lightning_rollout.training.backward import accumulate_gradients
from lightning_rollout.training.lazy_model import LazyModelModule
from lightning_rollout.training.optimizers import (
    ADAMW_8BIT,
    OptimizerFactory,
    adamw,
    cast_for_compact_optimizer,
    require_optimizer,
    require_setting,
    users_optimizer,
)
from lightning_rollout.weights.export import unwrap

_LEARNING_RATE = 1e-6
_SCHEDULES = {
    "constant": SchedulerType.CONSTANT_WITH_WARMUP,
    "linear": SchedulerType.LINEAR,
    "cosine": SchedulerType.COSINE,
}


def _require_rate(name: str, value: object) -> None:
    if not isinstance(value, int | float) or not value >= 0:
        raise InputError(f"`{name}` must be a number of at least 0, not {value!r}.")


def _critic_source(policy: ModelSource, critic: Any) -> ModelSource | None:
    if isinstance(critic, bool):
        return policy.copy() if critic else None
    return replace(policy, model=critic if isinstance(critic, nn.Module) else os.fspath(critic), options={})


def _tokenizer(given: Any, policy: ModelSource) -> Any:
    if not (given is None or isinstance(given, str | os.PathLike | dict)):
        return given
    own = policy.tokenizer_name()
    name = given["name"] if isinstance(given, dict) else given
    loaded = load_tokenizer(os.fspath(name or own), policy.options, policy.reads_images())
    if isinstance(given, dict) and tokenizer_digest(loaded) != given["digest"]:  # as a checkpoint has it
        raise InputError(f"The checkpoint's tokenizer differs from that of {name or own}. Pass it as `tokenizer`.")
    return loaded


class PolicyModule(LazyModelModule):
    """Trains a Hugging Face causal language model on the batches of a RolloutDataModule.

    Args:
        model: A hub name, a folder or a loaded model, also of an adapter. Weights that train keep fp32's precision.
        learning_rate: For AdamW.
        algorithm: A preset's name, the result of `make_algorithm`, or an object with `advantages` and `loss`.
        peft_config: A `peft.LoraConfig`, to train an adapter in place of the whole model.
        tokenizer: A name or a tokenizer, or a processor if the model reads images. By default, the model's own.
        optimizer: "adamw_8bit" for AdamW in about half the memory. Or a function from the list of parameters that
            train to an optimizer, which chooses the learning rate and the weight decay.
        critic_learning_rate: By default, the policy's.
        weight_decay: For AdamW.
        lr_scheduler: "constant", "linear", "cosine", or a function from an optimizer to a scheduler.
        warmup_steps: For the named schedules.
        gradient_checkpointing: Recomputes activations in the backward pass, to save memory. By default only on a
            GPU that needs it.
        compile_layers: Compiles the training pass, which takes a while at the first step.
        router_aux_loss_coef: The weight of the loss that balances a mixture's experts: see docs/scaling.md.
        text_only: Loads a multimodal checkpoint without its vision tower.
        model_init_kwargs: For `from_pretrained`.

    Example::

        model = PolicyModule("Qwen/Qwen2.5-0.5B-Instruct", learning_rate=1e-6, algorithm="dapo")
        Trainer(callbacks=[RolloutCallback("math")], max_steps=200).fit(model, datamodule=data)
        model.save_pretrained("trained")
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        learning_rate: float = _LEARNING_RATE,
        algorithm: str | Algorithm | dict[str, Any] = "grpo",
        peft_config: Any = None,
        *,
        tokenizer: Any = None,
        optimizer: str | OptimizerFactory | None = None,
        critic_learning_rate: float | None = None,
        weight_decay: float = 0.0,
        lr_scheduler: str | Callable[[torch.optim.Optimizer], Any] = "constant",
        warmup_steps: int = 0,
        gradient_checkpointing: bool | None = None,
        compile_layers: bool = False,
        router_aux_loss_coef: float = 0.0,
        text_only: bool = False,
        model_init_kwargs: dict[str, Any] | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        require_stored(arguments)
        # A checkpoint gives these two as dicts.
        if isinstance(algorithm, dict):
            algorithm = arguments["algorithm"] = PolicyGradient(**algorithm)
        if isinstance(peft_config, dict):
            from peft import get_peft_config

            peft_config = arguments["peft_config"] = get_peft_config(peft_config)
        _require_rate("learning_rate", learning_rate)
        _require_rate("critic_learning_rate", critic_learning_rate or 0)
        _require_rate("weight_decay", weight_decay)
        _require_rate("router_aux_loss_coef", router_aux_loss_coef)
        require_optimizer(optimizer)
        if not callable(lr_scheduler) and lr_scheduler not in _SCHEDULES:
            raise InputError(f"`lr_scheduler` must be one of {list(_SCHEDULES)} or a function, not {lr_scheduler!r}.")
        require_count("warmup_steps", warmup_steps, minimum=0)
        algorithm = make_algorithm(algorithm)
        settings = settings_of(algorithm)
        source = model if isinstance(model, nn.Module) else os.fspath(model)
        policy = ModelSource(source, model_init_kwargs or {}, peft_config, bool(gradient_checkpointing))
        policy = replace(policy, may_train_in_half=optimizer == ADAMW_8BIT, text_only=text_only)
        stored = stored_arguments(arguments)
        # Taken before the policy gets its adapter or trains.
        needs_copy = settings.beta and settings.reference is None
        initial = policy.copy() if needs_copy and (peft_config is None or isinstance(source, str)) else None
        super().__init__(policy, _critic_source(policy, settings.critic))
        self.hparams.update(stored)
        self.initial = initial
        self.algorithm = algorithm
        self.compile_layers = compile_layers
        self.gradient_checkpointing = gradient_checkpointing
        self.router_aux_loss_coef = router_aux_loss_coef
        self.has_compact_optimizer = optimizer == ADAMW_8BIT
        self._optimizer_factory = optimizer if callable(optimizer) else None
        self.learning_rate = learning_rate
        self.critic_learning_rate = critic_learning_rate
        self.weight_decay = weight_decay
        self.lr_scheduler = lr_scheduler
        self.warmup_steps = warmup_steps
        self.tokenizer = _tokenizer(tokenizer, policy)

    @property
    def skip_zero_advantage(self) -> bool:
        """Only for the loss that is known to get no gradient from such samples."""
        return self.loss_is_known and settings_of(self.algorithm).zero_advantage_is_idle

    @property
    def loss_is_known(self) -> bool:
        """Whether the algorithm's settings say all that there is to say about it."""
        cls = type(self)
        unchanged = cls.loss is PolicyModule.loss and cls.training_step is PolicyModule.training_step
        return unchanged and isinstance(self.algorithm, PolicyGradient)

    def loss(self, microbatch: MicroBatch) -> Tensor:
        loss = self.algorithm.loss(token_logprobs(self.model, microbatch), microbatch)
        if self.critic is not None:
            loss = loss + settings_of(self.algorithm).critic_loss(token_values(self.critic, microbatch), microbatch)
        return loss

    @override
    def training_step(self, batch: ExperienceBatch, batch_idx: int) -> Tensor:
        loss = accumulate_gradients(self, batch, self.loss)
        self.log("loss", loss, sync_dist=True)
        return loss

    @override
    def validation_step(self, batch: ExperienceBatch, batch_idx: int) -> None:
        """The batch arrives scored, and the callback logs it. Lightning validates only if this method exists."""

    @override
    def test_step(self, batch: ExperienceBatch, batch_idx: int) -> None:
        """As for validation."""

    @override
    def predict_step(self, batch: ExperienceBatch, batch_idx: int) -> ExperienceBatch:
        return batch

    @override
    def configure_optimizers(self) -> Any:
        optimizer = self._make_optimizer()
        if callable(self.lr_scheduler):
            scheduler = self.lr_scheduler(optimizer)
        else:
            steps = 0 if self.lr_scheduler == "constant" else self._total_steps()
            scheduler = get_scheduler(_SCHEDULES[self.lr_scheduler], optimizer, self.warmup_steps, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    @override
    def configure_model(self) -> None:
        super().configure_model()
        if self.has_compact_optimizer:
            cast_for_compact_optimizer(self)
        shard_model(self)

    @override
    def clip_gradients(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning cannot clip by norm under FSDPStrategy."""
        limit = gradient_clip_val or self.trainer.gradient_clip_val
        if limit and gradient_clip_algorithm != "value" and isinstance(self.model, FullyShardedDataParallel):
            # Together, as under the other strategies. No finite norm exceeds the first limit.
            models = [one for one in (self.model, self.critic) if one is not None]
            norm = torch.stack([one.clip_grad_norm_(torch.finfo().max) for one in models]).norm()
            torch.nn.utils.clip_grads_with_norm_(self.parameters(), limit, norm)
        else:
            super().clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def save_pretrained(self, folder: str | os.PathLike[str], merge: bool = True) -> None:
        """Writes the model and the tokenizer, for Transformers or vLLM to load. Call it on every rank.

        A LoRA adapter is merged in, and also written to `folder/adapter`. Without `merge`, only the adapter is written.
        """
        save_pretrained(self, folder, merge)

    def _make_optimizer(self) -> torch.optim.Optimizer:
        of_critic = set(self.critic.parameters()) if self.critic is not None else set()
        # An unused tower keeps its places in the optimizer, so a checkpoint resumes with images or without.
        resting = set().union(
            *(resting_parameters(unwrap(one)) for one in (self.model, self.critic) if one is not None)
        )
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad or parameter in resting]
        policy = [parameter for parameter in trained if parameter not in of_critic]
        critic = [parameter for parameter in trained if parameter in of_critic]
        if self._optimizer_factory is None:
            critic_rate = self.learning_rate if self.critic_learning_rate is None else self.critic_learning_rate
            return adamw(policy, critic, self.learning_rate, critic_rate, self.weight_decay, self.has_compact_optimizer)
        optimizer = users_optimizer(self._optimizer_factory, policy, critic, self.critic_learning_rate)
        if self.learning_rate != _LEARNING_RATE:
            require_setting(optimizer, "lr", self.learning_rate, "learning_rate")
        if self.weight_decay:
            require_setting(optimizer, "weight_decay", self.weight_decay, "weight_decay")
        return optimizer

    def _total_steps(self) -> int:
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < float("inf"):
            raise InputError(f"A {self.lr_scheduler} schedule needs the Trainer's `max_steps` or `max_epochs`.")
        return int(steps)

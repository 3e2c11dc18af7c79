"""Finds the policy in a LightningModule, and readies it for the Trainer."""

import warnings
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_rollout.algorithms import make_algorithm, settings_of
from lightning_rollout.chat.codec import Codec
from lightning_rollout.errors import InputError
from lightning_rollout.policy import prepare, router_loss, towers
from lightning_rollout.policy.adapters import ready_adapter
from lightning_rollout.policy.experts import autocast_experts
from lightning_rollout.policy.fusion import fuse
from lightning_rollout.policy.gradient_flow import check_gradient_flow
from lightning_rollout.policy.hub_kernels import remove_hub_kernels
from lightning_rollout.policy.loading import ModelSource, load_tokenizer
from lightning_rollout.policy.logprobs import uses_trees
from lightning_rollout.policy.mixers import mixing_layers
from lightning_rollout.policy.quantisation import ready_quantised
from lightning_rollout.policy.routing import expert_layers
from lightning_rollout.services import ReferenceService
from lightning_rollout.strategies.kinds import shards_weights, uses_deepspeed
from lightning_rollout.training.lazy_model import LazyModelModule
from lightning_rollout.training.module_protocol import ModuleSettings
from lightning_rollout.training.optimizers import loses_small_updates
from lightning_rollout.training.reference import Reference
from lightning_rollout.training.start import Start
from lightning_rollout.utils.memory import cache_host_allocations, use_expandable_segments
from lightning_rollout.weights.export import unwrap


class Policy:
    """A RolloutModule's models, tokenizer, algorithm and reference.

    It is built in `setup`, before the Trainer has moved, cast or sharded the model.
    """

    def __init__(self, trainer: Trainer, module: Any, replay_routing: bool) -> None:
        self._trainer = trainer
        self._module = module
        self._replay_routing = replay_routing
        base = self._checked_base()
        remove_hub_kernels(module)
        if trainer.strategy.root_device.type == "cuda":
            use_expandable_segments()
        for model in self.models:
            prepare.train_without_noise(model)
        settings = ModuleSettings.of(module)
        tokenizer = settings.tokenizer
        if tokenizer is None:
            tokenizer = load_tokenizer(base.name_or_path, vision=ModelSource(base).reads_images())
        self.name: str = Path(base.name_or_path).name or type(base).__name__
        self.codec = Codec(tokenizer, base)
        self.context_length: int | None = getattr(base.config.get_text_config(), "max_position_embeddings", None)
        self.algorithm = settings_of(make_algorithm(settings.algorithm))
        self.loss_is_known = settings.loss_is_known
        # Otherwise, a token may get an advantage where its episode has none.
        self.skips_zero_advantage = settings.skip_zero_advantage and self.algorithm.advantages_are_final
        self.balances_experts = bool(settings.router_aux_loss_coef)
        if self.balances_experts:  # for which every sample has a gradient
            self.skips_zero_advantage = False
        self.trains_on_images = False
        self.runs_head_twice = False  # in a pass: for sampled tokens, and for supervised ones
        self.is_hybrid = bool(mixing_layers(base))  # it has convolutional or recurrent layers
        self.may_checkpoint = settings.gradient_checkpointing is None and base.supports_gradient_checkpointing
        self._why_not_in_chunks: str | None = None  # known once it is ready
        self._compiles_layers = settings.compile_layers
        self._check_settings()
        self._find_reference()
        self._buffers = [buffer for model in self.models for buffer in prepare.fp32_buffers(model)]

    @property
    def model(self) -> Any:
        """Sharding may have put a wrapper in its place."""
        return self._module.model

    @property
    def critic(self) -> Any:
        return getattr(self._module, "critic", None)

    @property
    def models(self) -> list[Any]:
        """Those that train."""
        return [self.model] if self.critic is None else [self.model, self.critic]

    @property
    def runs_in_chunks(self) -> bool:
        """Whether all of the run's models can take a micro-batch in chunks."""
        return self._why_not_in_chunks is None

    def require_chunks(self, for_context_parallel: bool, for_offload: bool) -> None:
        if not self.runs_in_chunks and (for_context_parallel or for_offload):
            setting = "context_parallel_size" if for_context_parallel else "offload_activations"
            raise InputError(f"`{setting}` needs layers that run in chunks, and {self._why_not_in_chunks}.")

    def choose_what_trains(self, may_see_images: bool) -> None:
        """Before the model is sharded and has an optimizer.

        A tower is frozen only where the optimizer's layout stays the same, so that any checkpoint resumes. DeepSpeed
        would drop its parameters, and so might a module of the user's own.
        """
        may_freeze = isinstance(self._module, LazyModelModule) and not uses_deepspeed(self._trainer)
        self.trains_on_images = self.codec.vision is not None and (may_see_images or not may_freeze)
        for model in self.models:
            towers.freeze_unused(unwrap(model), self.trains_on_images)

    def ready(self, offload: bool) -> None:
        """Once the model is on its device and in its precision."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        if isinstance(trainer.model, FullyShardedDataParallel):
            raise InputError("Under FSDPStrategy, call `shard_model(self)` in the module's `configure_model`.")
        prepare.restore_buffers(self._buffers)
        prepare.ready_head(self.model, device)
        for model in self.models:
            prepare.skip_adapter_casts(model, device)
            autocast_experts(model)
            if reason := prepare.enable_trees(model, device, self.codec.vision):
                warnings.warn(
                    f"{type(unwrap(model)).__name__} trains on padded rows, without sharing prefixes: {reason}.",
                    stacklevel=1,
                )
        if self.reference:
            self.reference.ready(trainer, offload, self.codec.vision)
        if self._replay_routing:
            prepare.enable_routing_replay(self.model, device)
        router_loss.set_on(unwrap(self.model), None)
        if self.balances_experts:
            prepare.enable_router_loss(self.model, device)
        if trainer.state.fn == "fit":
            self._check_gradient_flow()
            self._try_chunks()
        if self._compiles_layers:
            for model in self.models:
                self._compile(model)
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if loses_small_updates(trainer, trained):
            warnings.warn(
                "The weights are in half precision, where small updates round to nothing. "
                "Keep them in fp32, with precision='bf16-mixed'.",
                stacklevel=1,
            )
        if device.type == "cpu":
            cache_host_allocations()

    def _checked_base(self) -> Any:
        """The Hugging Face model inside any wrappers."""
        model = getattr(self._module, "model", None)
        if not isinstance(model, torch.nn.Module) or not hasattr(unwrap(model), "get_output_embeddings"):
            raise InputError(
                f"{type(self._module).__name__} must keep its Hugging Face causal language model in `self.model`."
            )
        ready_adapter(model)
        ready_quantised(model, shards_weights(self._trainer))
        base = unwrap(model)
        if self._replay_routing and not expert_layers(model):
            raise InputError(f"`replay_routing` is for a mixture of experts, and {type(base).__name__} is none.")
        return base

    def _check_settings(self) -> None:
        trainer = self._trainer
        if self.algorithm.updates_per_rollout > 1 and trainer.accumulate_grad_batches > 1:
            raise InputError(
                "`num_iterations` and `num_minibatches` cannot be combined with `accumulate_grad_batches`. "
                "Raise `prompts_per_step` instead: memory does not depend on it."
            )
        if self._compiles_layers and uses_deepspeed(trainer) and shards_weights(trainer):
            raise InputError("`compile_layers` cannot be used with ZeRO-3, which gathers weights inside each layer.")
        if self.balances_experts and not router_loss.routers(unwrap(self.model)):
            name = type(unwrap(self.model)).__name__
            raise InputError(f"`router_aux_loss_coef` is for a mixture of experts, and {name} has no routers.")
        if self.algorithm.critic and self.critic is None:
            raise InputError(f"The algorithm needs a critic, and {type(self._module).__name__} has no `self.critic`.")

    def _find_reference(self) -> None:
        chosen = self.algorithm.reference
        has_kl = bool(self.algorithm.beta) and self._trainer.state.fn == "fit"
        self.start = Start(self._module, has_kl and chosen is None, continues=self._trainer.global_step > 0)
        self.reference: Reference | None = None
        self.reference_service: ReferenceService | None = None
        if has_kl and isinstance(chosen, ReferenceService):
            self.reference_service = chosen
        elif has_kl:
            self.reference = Reference(self._module, chosen, self.codec.tokenizer, self.start)

    def _compile(self, model: Any) -> None:
        fuse(model)
        if not uses_trees(model):
            warnings.warn("`compile_layers` compiles only the head of a model on padded rows.", stacklevel=1)
            return
        if self.is_hybrid:
            warnings.warn("`compile_layers` leaves out convolutional and recurrent layers.", stacklevel=1)
        for setting, is_on in {
            "replay_routing": self._replay_routing,
            "router_aux_loss_coef": self.balances_experts,
        }.items():
            if is_on and model is self.model:
                warnings.warn(f"With `{setting}`, `compile_layers` leaves out the layers with experts.", stacklevel=1)

    def _try_chunks(self) -> None:
        models = self.models
        if self.reference and self.reference.source:
            models = [*models, self.reference.model]
        with self.reference.present() if self.reference else nullcontext():
            for model in models:
                reason = prepare.why_not_in_chunks(model, self._trainer.strategy.root_device, self.codec.vision)
                if reason:
                    self._why_not_in_chunks = f"{type(unwrap(model)).__name__} cannot: {reason}"
                if reason and uses_trees(model):
                    name = type(unwrap(model)).__name__
                    warnings.warn(f"{name} takes each sequence whole, however long: {reason}.", stacklevel=1)

    def _check_gradient_flow(self) -> None:
        modes = {module: module.training for module in self._module.modules()}  # a validation may be under way
        with self._trainer.precision_plugin.forward_context():
            for model in self.models:
                check_gradient_flow(model, prepare.probe(model, self._trainer.strategy.root_device))
        for module, training in modes.items():
            module.training = training

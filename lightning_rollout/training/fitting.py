"""Measures a run's GPU and models for the planner, and applies its choice. All ranks make the same calls."""

from functools import cached_property

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lightning_rollout.policy.activations import TokenBytes, measured_bytes
from lightning_rollout.policy.layers import enable_checkpointing, is_checkpointed
from lightning_rollout.strategies.host import optimizer_bytes_to_come
from lightning_rollout.strategies.kinds import uses_deepspeed, world
from lightning_rollout.strategies.offload import local
from lightning_rollout.training.budget import Budget, Demand, Planner, Room
from lightning_rollout.training.optimizers import has_known_state
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.memory import available_host_bytes, free_bytes
from lightning_rollout.weights.export import unwrap


class Fitting:
    def __init__(self, trainer: Trainer, policy: Policy, demand: Demand) -> None:
        self._trainer = trainer
        self._policy = policy
        self._device = trainer.strategy.root_device
        self.demand = demand

    def refuse_what_cannot_fit(self) -> None:
        """When the models are ready, and before an engine starts. It counts only what is sure to come."""
        trainer = self._trainer
        self._policy.require_chunks(self.demand.context_parallel_size > 1, self.demand.offload_activations is True)
        if self._device.type != "cuda":
            return
        to_come = 0 if uses_deepspeed(trainer) else self._gradient_bytes()
        if all(has_known_state(optimizer) for optimizer in trainer.optimizers):
            to_come += optimizer_bytes_to_come(trainer)
        self._planner.refuse_what_cannot_fit(self._room(to_come))

    @cached_property
    def budget(self) -> Budget:
        """Chosen after the first rollout, when it is known what a sleeping engine keeps."""
        if self._device.type != "cuda":
            return Planner(self._trainer, self._policy, self.demand, TokenBytes()).for_a_cpu()
        budget = self._planner.fit(self._room(self._gradient_bytes() + optimizer_bytes_to_come(self._trainer)))
        for model in self._policy.models:
            if budget.checkpointing and not is_checkpointed(model):
                enable_checkpointing(unwrap(model))
        rank_zero_info(budget.describe())
        return budget

    @cached_property
    def _planner(self) -> Planner:
        with self._trainer.precision_plugin.forward_context():
            own = TokenBytes.total(measured_bytes(model, self._device) for model in self._policy.models)
        return Planner(self._trainer, self._policy, self.demand, max(world(self._trainer).gather(own)))

    def _gradient_bytes(self) -> int:
        """Those of weights that a strategy keeps in host memory stay there too."""
        weights = [local(weight) for weight in self._trainer.lightning_module.parameters() if weight.requires_grad]
        return sum(weight.nbytes for weight in weights if weight.device == self._device)

    def _room(self, to_come: float) -> Room:
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        own = Room(free_bytes(self._device) + cached - to_come, available_host_bytes() / self._trainer.num_devices)
        rooms = world(self._trainer).gather(own)
        return Room(min(room.device for room in rooms), min(room.host for room in rooms))

"""One `fit`, `validate`, `test` or `predict`: builds its parts, and answers the Trainer's hooks."""

import os
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_rollout.data.supervised import Supervised
from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.monitoring.checks import UpdateChecks
from lightning_rollout.monitoring.reporter import Reporter
from lightning_rollout.policy import router_loss
from lightning_rollout.records import ExperienceBatch
from lightning_rollout.rollout.coordinator import Coordinator
from lightning_rollout.rollout.feedback import EndpointSource
from lightning_rollout.rollout.generation import Generation
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.prompts import OrderedPrompts, PromptSupply, SampledPrompts
from lightning_rollout.rollout.schedule import Schedule, Shape
from lightning_rollout.rollout.sources import DatasetSource, GroupSource, NoSource, StalenessSource
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.run.preflight import (
    check_training,
    checked_data,
    fit_lengths,
    may_train_on_images,
    memory_demand,
    sequences_at_once,
)
from lightning_rollout.run.settings import run_settings
from lightning_rollout.run.state import RunState
from lightning_rollout.strategies.checkpoints import load_without_a_shared_disk, save_atomically
from lightning_rollout.strategies.kinds import prepare_strategy, uses_deepspeed, world
from lightning_rollout.strategies.signals import Requeue, save_and_requeue
from lightning_rollout.training.experience import ExperienceMaker
from lightning_rollout.training.fitting import Fitting
from lightning_rollout.training.optimizers import require_compact_support
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.disk import DISK_REMEDY, is_full_disk


class Run:
    """Building it finds all that can be wrong with the input, before an engine starts.

    Args:
        arguments: The callback's, as plain data.
    """

    def __init__(
        self,
        *,
        trainer: Trainer,
        module: LightningModule,
        stage: str,
        options: RolloutOptions,
        reporter: Reporter,
        arguments: dict[str, Any],
    ) -> None:
        self.trainer = trainer
        self.options = options
        self._reporter = reporter
        self._checks = UpdateChecks(options.max_logprob_gap)
        data = checked_data(trainer, stage, options)
        prepare_strategy(trainer)
        require_compact_support(trainer, module)
        save_atomically(trainer.strategy)
        load_without_a_shared_disk(trainer.strategy)
        engines = options.engine.count(trainer.world_size)
        self.policy = Policy(trainer, module, options.replay_routing)
        if stage == "fit":
            options.scorer.keep_to(data.tables["train"])
            check_training(data, self.policy, options)
        if self.policy.reference_service:
            self.policy.reference_service.check(options.sampling, self.policy.codec.tokenizer)
        max_model_len = fit_lengths(data, stage, self.policy, options)
        if data.supervised and stage == "fit":
            self._prepare_supervised(data.supervised, module)
        if stage == "fit":
            self.policy.choose_what_trains(may_train_on_images(data, options))
        stop_ids = options.runner.renderer.stop_ids
        options.sampling = replace(options.sampling, stop_ids=stop_ids)
        options.val_sampling = replace(options.val_sampling, stop_ids=stop_ids)

        scheduler = StalenessScheduler(options.max_staleness, options.prompts_ahead, options.engine.overlaps_training)
        sequences = sequences_at_once(trainer, data, options, engines, scheduler)
        self.fitting = Fitting(trainer, self.policy, memory_demand(trainer, data, options, max_model_len))
        self.generation = Generation(trainer, self.policy, options, self.fitting, max_model_len, sequences)
        self.coordinator = Coordinator(
            trainer=trainer,
            options=options,
            generation=self.generation,
            source=self._source(data, scheduler) if stage == "fit" else NoSource(),
            supervised=data.supervised,
            experience=ExperienceMaker(trainer, self.policy, options.sampling, self.fitting),
            reporter=reporter,
            schedule=Schedule(self._shape(data)),
            seed=trainer.strategy.broadcast(torch.initial_seed() if options.seed is None else options.seed),
        )
        data.coordinator = self.coordinator
        self.state = RunState(
            trainer=trainer,
            policy=self.policy,
            coordinator=self.coordinator,
            reporter=reporter,
            settings=run_settings(trainer, self.policy.algorithm, arguments, data.arguments),
            data_digest=data.training_digest(),
            seed_is_chosen=options.seed is not None or "PL_GLOBAL_SEED" in os.environ,
        )

    def begin_batch(self, batch: ExperienceBatch) -> None:
        self.coordinator.start()
        self._reporter.training_on(self.trainer, batch)

    def check_update(self, optimizer: Any) -> None:
        """Raises, or drops the gradient, if the optimizer must not step on it."""
        if self.policy.balances_experts:
            router_loss.require_added(self._reporter.microbatches)
        metrics = self._checks.run(self.trainer, self._reporter.microbatches, optimizer)
        self._reporter.add(metrics)

    def close(self, exception: BaseException | None = None) -> None:
        if exception is not None and is_full_disk(exception):
            exception.add_note(DISK_REMEDY)
        self.coordinator.close()
        self._reporter.report.close(self.trainer, exception)
        if isinstance(exception, Requeue):
            save_and_requeue(self.generation.lightnings_handlers)

    def _prepare_supervised(self, supervised: Supervised, module: LightningModule) -> None:
        options, policy = self.options, self.policy
        supervised.check_run(module.automatic_optimization, options.replay_routing, policy.algorithm.num_minibatches)
        supervised.tokenize(options.runner.renderer, policy.context_length)
        policy.runs_head_twice = options.sampling != options.sampling.plain()

    def _source(self, data: RolloutDataModule, scheduler: StalenessScheduler) -> GroupSource:
        if data.endpoint:
            return EndpointSource(self.trainer, data.endpoint, self.generation, self.options)
        supply: PromptSupply
        if data.sampler is None:
            supply = OrderedPrompts(data.prompt_order())
        else:
            prompts = [prompt for of_set in data.prompts["train"] for prompt in of_set]
            supply = SampledPrompts(data.sampler, prompts, world(self.trainer))
        max_resamples = self.policy.algorithm.max_resamples
        if self.options.max_staleness:
            return StalenessSource(supply, max_resamples, scheduler)
        return DatasetSource(supply, max_resamples)

    def _shape(self, data: RolloutDataModule) -> Shape:
        return Shape(
            prompts_per_epoch=data.prompts_per_epoch(),
            prompts_per_step=data.prompts_per_step,
            updates_per_rollout=self.policy.algorithm.updates_per_rollout,
            accumulation=self.trainer.accumulate_grad_batches,
            is_padded=uses_deepspeed(self.trainer),
        )

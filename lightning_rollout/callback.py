"""The callback that decides when the engine starts, wakes, generates, sleeps and stops."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_rollout.collector import Collector, Order
from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines import Engine, make_engine
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.records import Group, Prompt, Sampling
from lightning_rollout.rewards.functions import RewardFunc, make_rewards
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.training.checkpoints import rewind_to_last_update, save_atomically
from lightning_rollout.training.colocation import ColocatedEngine
from lightning_rollout.training.display import generation_bar
from lightning_rollout.training.loaders import Rollouts
from lightning_rollout.training.policy_setup import Policy
from lightning_rollout.training.reporter import Reporter
from lightning_rollout.training.strategies import prepare_strategy

FORMAT_VERSION = 1


class RolloutCallback(Callback):
    """
    Args:
        reward_funcs: TRL reward functions, verl `compute_score` functions, or names: "math", "exact_match",
            "similarity", "format", "file.py:function" or "module:function".
        reward_weights: One for each reward. By default all are 1.
        num_generations: Samples for each training prompt.
        max_completion_length: In tokens.
        temperature: For training samples, as are `top_p` and `top_k`.
        engine: "auto", "vllm", "transformers" or an `Engine`. One that is already running is left running.
        val_num_generations: Samples for each validation prompt.
        val_temperature: 0 is greedy.
        val_max_completion_length: By default, `max_completion_length`.
        pass_reward: The reward at which a validation sample counts towards pass@k.
        reward_timeout: Seconds for one call of a reward.
        max_logprob_gap: The mean gap between engine and trainer logprobs that stops the run.
        log_completions_every_n_steps: For loggers that take tables. 0 is never.
        offload: What leaves the GPU while the engine is awake: "optimizer" for its state, or "all" for the weights too.
        replay_routing: A mixture of experts trains through the experts that the engine chose.
        seed: For prompt order and sampling. By default torch's, which `seed_everything` sets.
    """

    def __init__(
        self,
        reward_funcs: RewardFunc | Sequence[RewardFunc],
        reward_weights: Sequence[float] | None = None,
        num_generations: int = 8,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        engine: str | Engine = "auto",
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        val_num_generations: int = 1,
        val_temperature: float = 0.0,
        val_top_p: float = 1.0,
        val_top_k: int = 0,
        val_max_completion_length: int | None = None,
        pass_reward: float = 1.0,
        reward_timeout: float | None = 120.0,
        max_logprob_gap: float | None = 0.25,
        log_completions_every_n_steps: int = 10,
        offload: str | None = None,
        replay_routing: bool = False,
        seed: int | None = None,
    ) -> None:
        require_count("num_generations", num_generations)
        require_count("val_num_generations", val_num_generations)
        require_count("log_completions_every_n_steps", log_completions_every_n_steps, minimum=0)
        if seed is not None:
            require_count("seed", seed, minimum=0)
        for name, limit in (("reward_timeout", reward_timeout), ("max_logprob_gap", max_logprob_gap)):
            if limit is not None and not limit > 0:
                raise InputError(f"`{name}` must be above 0 or None, not {limit!r}.")
        if offload not in (None, "optimizer", "all"):
            raise InputError(f"`offload` must be None, 'optimizer' or 'all', not {offload!r}.")
        if temperature == 0:
            raise InputError("`temperature` must be above 0: greedy samples are all alike, and teach nothing.")
        if val_temperature == 0 and val_num_generations > 1:
            raise InputError("`val_num_generations` above 1 needs a `val_temperature` above 0.")
        val_length = max_completion_length if val_max_completion_length is None else val_max_completion_length
        self.sampling = Sampling(max_completion_length, temperature, top_p, top_k)
        self.val_sampling = Sampling(val_length, val_temperature, val_top_p, val_top_k)
        self.num_generations, self.val_num_generations, self.seed = num_generations, val_num_generations, seed
        self.offload, self.replay_routing = offload, replay_routing
        self.engine = engine if isinstance(engine, Engine) else make_engine(engine)
        self._scorer = Scorer(make_rewards(reward_funcs, reward_weights), reward_timeout)
        self._reporter = Reporter(max_logprob_gap, pass_reward, log_completions_every_n_steps)
        self._cleanup = ExitStack()

    @property
    def initial_validation(self) -> dict[str, float]:
        """The metrics from before the first update, if the sanity check covered the whole validation set."""
        return self._reporter.initial_validation

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Everything that can be wrong with the input is found here, before an engine starts."""
        data = trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, RolloutDataModule):
            raise InputError("RolloutCallback needs a RolloutDataModule: call `fit(model, datamodule=...)`.")
        for table in data.tables.values():
            for reward in self._scorer.rewards:
                reward.check(table.columns, table.name)
        prepare_strategy(trainer)
        save_atomically(trainer.strategy)
        if trainer.world_size % self.engine.team_size:
            raise InputError(
                f"`tensor_parallel_size` {self.engine.team_size} must divide the Trainer's {trainer.world_size} ranks."
            )
        self._trainer, self._policy = trainer, Policy(trainer, pl_module, self.replay_routing)
        if self.num_generations < 2 and getattr(pl_module, "skip_zero_advantage", False):
            raise InputError("GRPO compares the samples of a prompt, so `num_generations` must be at least 2.")
        completion = max(self.sampling.max_tokens, self.val_sampling.max_tokens)
        context = min(self._policy.context_length or math.inf, self.engine.max_model_len or math.inf)
        if completion >= context:
            raise InputError(f"`max_completion_length` {completion} leaves a prompt no room in a context of {context}.")
        self._max_model_len = data.tokenize(self._policy.codec, context - completion) + completion
        self.sampling, self.val_sampling = (
            replace(sampling, stop_ids=self._policy.codec.stop_ids) for sampling in (self.sampling, self.val_sampling)
        )
        seed = trainer.strategy.broadcast(torch.initial_seed() if self.seed is None else self.seed)
        self._rollouts = data.rollouts = Rollouts(self._collect, self.sampling, seed, self.engine.team_size)
        self._collector: Collector | None = None

    def _start(self) -> Collector:
        """At the first batch, when the model is on its device and a checkpoint has been restored."""
        policy = self._policy
        policy.ready()
        self._colocated = self._cleanup.enter_context(
            closing(ColocatedEngine(self.engine, policy.model, self._trainer, self.offload))
        )
        self._colocated.start(self._max_model_len, self.replay_routing)
        return self._cleanup.enter_context(
            closing(Collector(self.engine, policy.codec, self._scorer, policy.algorithm, self._trainer.global_rank))
        )

    def _collect(self, prompts: list[Prompt]) -> list[Group]:
        trainer, training = self._trainer, self._trainer.training
        self._collector = self._collector or self._start()
        if training:
            self._reporter.begin_step()
            if trainer.lightning_module.automatic_optimization:
                trainer.lightning_module.zero_grad()  # frees the last step's gradients for the engine
        sampling, count = (
            (self.sampling, self.num_generations) if training else (self.val_sampling, self.val_num_generations)
        )
        state = SimpleNamespace(
            global_step=trainer.global_step, max_steps=trainer.max_steps, epoch=trainer.current_epoch
        )
        with self._colocated.awake() as engine_seconds, generation_bar(trainer, len(prompts) * count) as advance:
            order = Order(sampling, count, (self._rollouts.seed, training, trainer.global_step), state, advance)
            groups, seconds = self._collector.collect(prompts, order)
        if training:
            self._scorer.warn_if_constant(groups)
            self._reporter.collected(trainer, groups, engine_seconds | seconds)
        else:
            self._reporter.validated(trainer, groups)
        return groups

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._reporter.training_on(batch)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._reporter.check(trainer)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._reporter.log_step(trainer)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reporter.log_validation(trainer)

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._cleanup.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._cleanup.close()  # Lightning skips `teardown` after an exception

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        rewind_to_last_update(trainer, checkpoint)

    @override
    def state_dict(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, "seed": self._rollouts.seed, "initial_validation": self.initial_validation}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > FORMAT_VERSION:
            raise InputError(f"The checkpoint has format {state_dict['format']}: upgrade lightning-rollout to open it.")
        self._rollouts.seed = state_dict["seed"]
        self._reporter.initial_validation = state_dict["initial_validation"]

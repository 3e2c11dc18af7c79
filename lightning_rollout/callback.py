"""The callback that decides when the engine starts, wakes, generates, sleeps and stops."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_rollout.engines import Engine, make_engine
from lightning_rollout.engines.fleet import Fleet
from lightning_rollout.engines.ray.engine import RayEngine
from lightning_rollout.errors import require_count
from lightning_rollout.monitoring.reporter import Reporter
from lightning_rollout.records import Sampling
from lightning_rollout.rewards.functions import RewardFuncs, RewardWeights, make_rewards
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.rollout.coordinator import Generation, Turn
from lightning_rollout.rollout.feedback import Serving
from lightning_rollout.rollout.loaders import Rollouts
from lightning_rollout.rollout.schedule import Schedule, Shape
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.run.preflight import (
    check_ranks,
    check_sampling,
    check_scheduling,
    check_training,
    checked_data,
    fit_lengths,
    sequences_at_once,
)
from lightning_rollout.run.settings import run_settings
from lightning_rollout.run.state import RunState
from lightning_rollout.strategies.checkpoints import load_without_a_shared_disk, rewind_to_last_update, save_atomically
from lightning_rollout.strategies.kinds import prepare_strategy, uses_deepspeed
from lightning_rollout.strategies.signals import Requeue, save_and_requeue, take_over_signals, users_handlers
from lightning_rollout.training.experience import ExperienceMaker
from lightning_rollout.training.policy import Policy
from lightning_rollout.utils.disk import DISK_REMEDY, is_full_disk
from lightning_rollout.utils.plain_data import described_arguments
from lightning_rollout.workflows.episode_runner import EpisodeRunner, Workflow
from lightning_rollout.workflows.generate import Limits
from lightning_rollout.workflows.tool_runner import Tool
from lightning_rollout.workflows.tools import EnvironmentFactory


class RolloutCallback(Callback):
    """
    Args:
        reward_funcs: TRL reward functions, verl `compute_score` functions, or names: "math", "exact_match",
            "similarity", "format", "file.py:function", "module:function" or a reward model's. A dict gives each named
            data set its own.
        reward_weights: One for each reward. By default all are 1.
        num_generations: Samples for each training prompt.
        max_completion_length: In tokens, for each call of the model.
        temperature: For training samples, as are `top_p` and `top_k`.
        engine: "auto", "vllm", "transformers", "ray" or an engine. One that is already running is left running.
        max_staleness: How many rollouts later a prompt may be trained on than it was begun: see docs/cluster.md.
        prompts_ahead: How many more prompts are under way than a rollout needs, if `max_staleness` is above 0.
        max_requests: That training has with the engines at once. It can be changed during a run.
        val_max_requests: The same for evaluation.
        tools: Typed functions, sync or async, that the model may call.
        environment_factory: TRL's kind of environment: a class whose public methods are tools.
        workflow: An async function of a row and `generate` that plays an episode: see docs/agents.md.
        max_turns: Calls of the model in an episode.
        max_context_length: Tokens in any one of those calls, with its completion. By default up to 8192.
        tool_timeout: Seconds for one call of a tool.
        episode_timeout: Seconds that an episode may spend on anything but waiting for the model.
        val_num_generations: Samples for each validation prompt.
        val_temperature: 0 is greedy.
        val_max_completion_length: By default, `max_completion_length`.
        main_reward: The name of the reward that decides pass@k and dynamic sampling, or a dict of names by data set.
            By default a reward of accuracy, such as "math": see docs/rewards.md.
        pass_reward: The value of that at which a validation sample counts towards pass@k.
        reward_timeout: Seconds for one call of a reward.
        isolate: Whether sync rewards and tools run in worker processes. By default only the built-in rewards do.
        reward_workers: Runs the sync rewards in so many worker processes at once.
        max_failure_ratio: The run stops when more than this share of episodes, tool calls or a reward's calls fail.
        max_logprob_gap: The mean gap between engine and trainer logprobs that stops the run.
        log_completions_every_n_steps: For loggers that take tables. 0 is never.
        offload: What leaves the GPU while the engine is awake: "optimizer" for its state, or "all" for the weights too.
        replay_routing: A mixture of experts trains through the experts that the engine chose.
        seed: For prompt order and sampling. By default torch's, which `seed_everything` sets.
    """

    def __init__(
        self,
        reward_funcs: RewardFuncs | None = None,
        reward_weights: RewardWeights | None = None,
        num_generations: int = 8,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        engine: str | Engine | Fleet = "auto",
        *,
        max_staleness: int = 0,
        prompts_ahead: int | None = None,
        max_requests: int | None = None,
        val_max_requests: int | None = None,
        tools: Sequence[Tool | str] | None = None,
        environment_factory: EnvironmentFactory | str | None = None,
        workflow: Workflow | str | None = None,
        max_turns: int = 16,
        max_context_length: int | None = None,
        tool_timeout: float | None = 60.0,
        episode_timeout: float | None = 600.0,
        top_p: float = 1.0,
        top_k: int = 0,
        val_num_generations: int = 1,
        val_temperature: float = 0.0,
        val_top_p: float = 1.0,
        val_top_k: int = 0,
        val_max_completion_length: int | None = None,
        main_reward: str | Mapping[str, str] | None = None,
        pass_reward: float = 1.0,
        reward_timeout: float | None = 120.0,
        isolate: bool | None = None,
        reward_workers: int | None = None,
        max_failure_ratio: float = 0.5,
        max_logprob_gap: float | None = 0.25,
        log_completions_every_n_steps: int = 10,
        offload: str | None = None,
        replay_routing: bool = False,
        seed: int | None = None,
    ) -> None:
        self._arguments = described_arguments(locals(), leave_out=("seed",))
        check_sampling(num_generations, temperature, val_num_generations, val_temperature)
        check_scheduling(max_staleness, prompts_ahead, offload, seed)
        val_length = max_completion_length if val_max_completion_length is None else val_max_completion_length
        self.sampling = Sampling(max_completion_length, temperature, top_p, top_k)
        self.val_sampling = Sampling(val_length, val_temperature, val_top_p, val_top_k)
        self.num_generations, self.val_num_generations, self.seed = num_generations, val_num_generations, seed
        self.offload, self.replay_routing = offload, replay_routing
        self.max_staleness, self.prompts_ahead = max_staleness, prompts_ahead
        self.max_requests, self.val_max_requests = max_requests, val_max_requests
        self._request_limits()
        engine = RayEngine() if engine == "ray" else engine
        self.engine = engine if isinstance(engine, Engine | Fleet) else make_engine(engine)
        limits = Limits(max_turns, max_context_length, tool_timeout, episode_timeout, max_failure_ratio)
        rewards = make_rewards(reward_funcs, reward_weights)
        self._scorer = Scorer(rewards, reward_timeout, isolate, max_failure_ratio, reward_workers)
        self._runner = EpisodeRunner(workflow, tools, environment_factory, limits, isolate)
        self._scorer.choose_main_reward(main_reward, self._runner.gives_rewards, pass_reward)
        self._reporter = Reporter(max_logprob_gap, pass_reward, log_completions_every_n_steps)
        self.generation: Generation | None = None  # from `setup` on
        self._serving: Serving | None = None
        self._to_save: RunState | None = None

    @property
    def initial_validation(self) -> dict[str, float]:
        """The metrics from before the first update, if the sanity check covered the whole validation set."""
        return self._reporter.initial_validation

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Everything that can be wrong with the input is found here, before an engine starts."""
        data = checked_data(trainer, stage, self._scorer, self._runner)
        prepare_strategy(trainer)
        save_atomically(trainer.strategy)
        load_without_a_shared_disk(trainer.strategy)
        check_ranks(trainer, self.engine)
        policy = Policy(trainer, pl_module, self.replay_routing)
        if stage == "fit":
            self._scorer.keep_to(data.tables["train"])
            rewarded = bool(self._scorer.rewards or self._runner.gives_rewards)
            check_training(data, policy, rewarded, self.num_generations, self.max_staleness)
        if policy.reference_service:
            policy.reference_service.check(self.sampling, policy.codec.tokenizer)
        completion = max(self.sampling.max_tokens, self.val_sampling.max_tokens)
        max_model_len = fit_lengths(data, stage, policy, self._runner, self.engine, completion)
        if data.supervised and stage == "fit":
            minibatches = policy.algorithm.num_minibatches
            data.supervised.check_run(pl_module.automatic_optimization, self.replay_routing, minibatches)
            data.supervised.tokenize(self._runner.renderer, policy.context_length)
        self.sampling, self.val_sampling = (
            replace(sampling, stop_ids=self._runner.renderer.stop_ids)
            for sampling in (self.sampling, self.val_sampling)
        )
        seed = trainer.strategy.broadcast(torch.initial_seed() if self.seed is None else self.seed)
        overlaps = isinstance(self.engine, Fleet)
        window = StalenessScheduler(self.max_staleness, self.prompts_ahead, overlaps) if self.max_staleness else None
        sequences = sequences_at_once(
            trainer, data, self.engine, window, self.num_generations, self.val_num_generations
        )
        parts = (policy, self.engine, self._runner, self._scorer)
        generation = Generation(trainer, *parts, max_model_len, self.offload, self.replay_routing, sequences)
        maker = ExperienceMaker(trainer, policy, self.sampling, data.max_tokens_per_microbatch)
        self._trainer, self.generation = trainer, generation
        self._users_handlers = users_handlers(trainer)
        self._serving = (
            Serving(trainer, data.endpoint, generation, self.sampling) if data.endpoint and stage == "fit" else None
        )
        shape = Shape(
            prompts_per_epoch=data.prompts_per_epoch(),
            prompts_per_step=data.prompts_per_step,
            updates_per_rollout=policy.algorithm.updates_per_rollout,
            accumulation=trainer.accumulate_grad_batches,
            is_padded=uses_deepspeed(trainer),
        )
        self._rollouts = data.rollouts = Rollouts(self._awake, maker, seed, self._serving, window, Schedule(shape))
        self._state = RunState(
            trainer=trainer,
            policy=policy,
            rollouts=self._rollouts,
            reporter=self._reporter,
            settings=run_settings(trainer, policy.algorithm, self._arguments, data.arguments),
            data_digest=data.training_digest(),
            seed_is_chosen=self.seed is not None or "PL_GLOBAL_SEED" in os.environ,
        )
        if stage == "fit" or self._to_save is None or self._to_save.trainer is not trainer:
            self._to_save = self._state  # an evaluation after a fit leaves the fit's state to be saved

    @property
    def settings(self) -> dict[str, Any]:
        """The run's, from `setup` on."""
        return self._state.settings

    @contextmanager
    def _awake(self) -> Iterator[Turn]:
        trainer, generation = self._trainer, self._started()
        generation.loop.call(partial(generation.pool.limit, *self._request_limits()))
        if not trainer.training:
            with generation.turn(self.val_sampling, self.val_num_generations, self._rollouts.seed) as turn:
                yield turn
            self._reporter.evaluated(trainer, turn.groups)
            return
        self._reporter.begin_rollout()
        if trainer.lightning_module.automatic_optimization:
            trainer.lightning_module.zero_grad()  # frees the last step's gradients for the engine
        may_all_be_stale = bool(self.max_staleness or self._serving)
        with generation.turn(self.sampling, self.num_generations, self._rollouts.seed, may_all_be_stale) as turn:
            yield turn
        self._scorer.warn_if_constant(turn.groups)
        engines = generation.loop.call(generation.pool.metrics) if isinstance(self.engine, Fleet) else {}
        self._reporter.collected(trainer, turn.groups, dict(turn.seconds), engines)

    def _request_limits(self) -> list[int | None]:
        limits = {"max_requests": self.max_requests, "val_max_requests": self.val_max_requests}
        for name, limit in limits.items():
            if limit is not None:
                require_count(name, limit)
        return list(limits.values())

    def _started(self) -> Generation:
        """At the first batch, which after a resume may be one that was sampled before."""
        trainer, generation = self._trainer, self.generation
        assert generation is not None
        if not generation.started:
            if trainer.state.fn == "fit":
                self._lightnings_handlers = take_over_signals(trainer, self._users_handlers)
            self._reporter.report.open(trainer, generation.policy.name)
            generation.start()
        return generation

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state.begin_fit()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._state.begin_training()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._started()
        self._reporter.training_on(trainer, batch)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self._reporter.check(trainer, optimizer)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._reporter.log_step(trainer)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reporter.log_evaluation(trainer)

    on_test_epoch_end = on_validation_epoch_end

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close(trainer, None)

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Lightning skips `teardown` after an exception."""
        if is_full_disk(exception):
            exception.add_note(DISK_REMEDY)
        self._close(trainer, exception)
        if isinstance(exception, Requeue):
            save_and_requeue(self._lightnings_handlers)

    def _close(self, trainer: Trainer, exception: BaseException | None) -> None:
        if self._serving:
            self._serving.close()
        if self.generation:
            self.generation.close()
        self._reporter.report.close(trainer, exception)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        rewind_to_last_update(trainer, checkpoint)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._to_save.state_dict() if self._to_save else {}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint["callbacks"].get(self.state_key):
            self._state.load(saved, checkpoint)

"""The callback, which holds a run's options and forwards the Trainer's hooks to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_rollout.engines import Engine, make_engine
from lightning_rollout.errors import require_optional_count
from lightning_rollout.monitoring.reporter import Reporter
from lightning_rollout.records import Sampling
from lightning_rollout.rewards.functions import RewardFuncs, RewardWeights, make_rewards
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.transforms import GroupTransform
from lightning_rollout.run.run import Run
from lightning_rollout.strategies.checkpoints import rewind_to_last_update
from lightning_rollout.utils.lookup import find
from lightning_rollout.utils.plain_data import described_arguments
from lightning_rollout.workflows.episode_runner import EpisodeRunner, Workflow
from lightning_rollout.workflows.generate import Limits
from lightning_rollout.workflows.tool_runner import Tool
from lightning_rollout.workflows.tools import EnvironmentFactory


class RolloutCallback(Callback):
    """Samples and scores the episodes that a RolloutDataModule yields, with engines that follow the model's weights.

    Args:
        reward_funcs: TRL reward functions, verl `compute_score` functions, or names: "math", "exact_match",
            "similarity", "one_word", "format", "file.py:function", "module:function" or a reward model's. A dict gives
            each named data set its own.
        reward_weights: One for each reward. By default all are 1.
        num_generations: Samples for each training prompt.
        max_completion_length: In tokens, for each call of the model.
        temperature: For training samples, as are `top_p` and `top_k`.
        engine: "auto", "vllm", "transformers", "ray" or an engine. One that is already running is left running.
        group_transform: A function, or its name, that gets each scored training group and returns it, changed or not,
            or None to drop it: see docs/extending.md.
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
        offload: What leaves the GPU while the engine is awake: None, "optimizer" for its state, or "all" for the
            weights too. By default, what the engine needs the room of.
        offload_activations: Whether they wait in host memory for the backward pass. By default, only if they must.
        context_parallel_size: So many neighbouring ranks share each micro-batch: see docs/long-context.md.
        replay_routing: A mixture of experts trains through the experts that the engine chose.
        seed: For prompt order and sampling. By default torch's, which `seed_everything` sets.

    Example::

        rollout = RolloutCallback("math", num_generations=8, max_completion_length=512)
        Trainer(callbacks=[rollout], max_steps=200).fit(model, datamodule=data)
    """

    def __init__(
        self,
        reward_funcs: RewardFuncs | None = None,
        reward_weights: RewardWeights | None = None,
        num_generations: int = 8,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        engine: str | Engine = "auto",
        *,
        group_transform: GroupTransform | str | None = None,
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
        offload: str | None = "auto",
        offload_activations: bool | None = None,
        context_parallel_size: int = 1,
        replay_routing: bool = False,
        seed: int | None = None,
    ) -> None:
        self._arguments = described_arguments(locals(), leave_out=("seed",))
        limits = Limits(
            max_turns=max_turns,
            max_context_length=max_context_length,
            tool_timeout=tool_timeout,
            episode_timeout=episode_timeout,
            max_failure_ratio=max_failure_ratio,
        )
        runner = EpisodeRunner(workflow, tools, environment_factory, limits, isolate)
        rewards = make_rewards(reward_funcs, reward_weights)
        scorer = Scorer(rewards, reward_timeout, isolate, max_failure_ratio, reward_workers)
        scorer.choose_main_reward(main_reward, runner.gives_rewards, pass_reward)
        if val_max_completion_length is None:
            val_max_completion_length = max_completion_length
        self._options = RolloutOptions(
            engine=make_engine(engine),
            runner=runner,
            scorer=scorer,
            sampling=Sampling(max_completion_length, temperature, top_p, top_k),
            val_sampling=Sampling(val_max_completion_length, val_temperature, val_top_p, val_top_k),
            num_generations=num_generations,
            val_num_generations=val_num_generations,
            group_transform=find(group_transform, "group transform"),
            max_staleness=max_staleness,
            prompts_ahead=prompts_ahead,
            max_requests=max_requests,
            val_max_requests=val_max_requests,
            max_logprob_gap=max_logprob_gap,
            offload=offload,
            offload_activations=offload_activations,
            context_parallel_size=context_parallel_size,
            replay_routing=replay_routing,
            seed=seed,
        )
        self._reporter = Reporter(pass_reward, log_completions_every_n_steps)
        self._run: Run | None = None
        self._run_to_save: Run | None = None

    @property
    def engine(self) -> Engine:
        return self._options.engine

    @property
    def run(self) -> Run:
        """The latest, from `setup` on."""
        assert self._run is not None
        return self._run

    @property
    def initial_validation(self) -> dict[str, float]:
        """The metrics from before the first update, if the sanity check covered the whole validation set."""
        return self._reporter.initial_validation

    @property
    def max_requests(self) -> int | None:
        """A new value holds from the next rollout."""
        return self._options.max_requests

    @max_requests.setter
    def max_requests(self, limit: int | None) -> None:
        require_optional_count("max_requests", limit)
        self._options.max_requests = limit

    @property
    def val_max_requests(self) -> int | None:
        """A new value holds from the next evaluation."""
        return self._options.val_max_requests

    @val_max_requests.setter
    def val_max_requests(self, limit: int | None) -> None:
        require_optional_count("val_max_requests", limit)
        self._options.val_max_requests = limit

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run = None  # so that a failure here does not close the run before a second time
        self._run = Run(
            trainer=trainer,
            module=pl_module,
            stage=stage,
            options=self._options,
            reporter=self._reporter,
            arguments=self._arguments,
        )
        # An evaluation after a fit leaves the fit's state to be saved.
        if stage == "fit" or self._run_to_save is None or self._run_to_save.trainer is not trainer:
            self._run_to_save = self._run

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.state.begin_fit()

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.state.begin_training()

    @override
    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.run.begin_batch(batch)

    @override
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self.run.check_update(optimizer)

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._reporter.log_step(trainer)

    @override
    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reporter.log_evaluation(trainer)

    on_test_epoch_end = on_validation_epoch_end

    @override
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run:
            self._run.close()

    @override
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Lightning skips `teardown` after an exception."""
        if self._run:
            self._run.close(exception)

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        rewind_to_last_update(trainer, checkpoint)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self._run_to_save.state.state_dict() if self._run_to_save else {}

    @override
    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if saved := checkpoint["callbacks"].get(self.state_key):
            self.run.state.load(saved, checkpoint)

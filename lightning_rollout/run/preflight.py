"""Finds what cannot work in a run's settings and data taken together, before an engine starts."""

import math

from lightning.pytorch import Trainer

from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines import Engine
from lightning_rollout.engines.sizing import MOST_SEQUENCES
from lightning_rollout.errors import InputError, require_count
from lightning_rollout.rewards.scorer import Scorer
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.training.policy import Policy
from lightning_rollout.workflows.episode_runner import EpisodeRunner

_ENOUGH_TO_VALIDATE = 256  # sequences at once: more would take memory at every wake, for the few that validate


def check_sampling(num_generations: int, temperature: float, val_num_generations: int, val_temperature: float) -> None:
    require_count("num_generations", num_generations)
    require_count("val_num_generations", val_num_generations)
    if temperature == 0:
        raise InputError("`temperature` must be above 0: greedy samples are all alike, and teach nothing.")
    if val_temperature == 0 and val_num_generations > 1:
        raise InputError("`val_num_generations` above 1 needs a `val_temperature` above 0.")


def check_scheduling(max_staleness: int, prompts_ahead: int | None, offload: str | None, seed: int | None) -> None:
    require_count("max_staleness", max_staleness, minimum=0)
    for name, count in (("seed", seed), ("prompts_ahead", prompts_ahead)):
        if count is not None:
            require_count(name, count, minimum=0)
    if prompts_ahead and not max_staleness:
        raise InputError("`prompts_ahead` needs a `max_staleness` above 0.")
    if offload not in (None, "optimizer", "all"):
        raise InputError(f"`offload` must be None, 'optimizer' or 'all', not {offload!r}.")


def checked_data(trainer: Trainer, stage: str, scorer: Scorer, runner: EpisodeRunner) -> RolloutDataModule:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, RolloutDataModule):
        raise InputError("RolloutCallback needs a RolloutDataModule: call `fit(model, datamodule=...)`.")
    for tables in data.tables_for(stage).values():
        for name, table in tables.items():
            scorer.check(name, table.name, table.columns, table.rows)
            runner.check(table)
    return data


def check_ranks(trainer: Trainer, engine: Engine) -> None:
    engine.count(trainer.world_size)


def check_training(
    data: RolloutDataModule, policy: Policy, rewarded: bool, num_generations: int, max_staleness: int
) -> None:
    policy.algorithm.check_run(rewarded or bool(data.endpoint), num_generations, data.prompts_per_step)
    if (max_staleness or data.endpoint) and not policy.algorithm.importance_sampling_mode:
        raise InputError("Tokens from earlier weights must be corrected: set an `importance_sampling_mode`.")
    if max_staleness and data.endpoint:
        raise InputError("All that outside agents commit is trained on, so `max_staleness` cannot bound it.")


def fit_lengths(
    data: RolloutDataModule, stage: str, policy: Policy, runner: EpisodeRunner, engine: Engine, completion: int
) -> int:
    """Tokenises the prompts that leave room for a completion. Returns how many tokens the engine must hold."""
    limits = (policy.context_length, engine.max_model_len, runner.limits.max_context_length)
    context, for_tools = min(limit or math.inf for limit in limits), runner.prepare(policy.codec, data.format)
    if completion + for_tools >= context:
        raise InputError(
            f"`max_completion_length` {completion} leaves a prompt no room in a context of {context}"
            + (f", of which the tools take {for_tools}." if for_tools else ".")
        )
    longest = data.tokenize(policy.codec, context - completion - for_tools, stage, runner.renderer.form) + for_tools
    if runner.workflow or data.endpoint:
        return runner.choose_context(context, longest, completion)
    return longest + completion


def sequences_at_once(
    trainer: Trainer,
    data: RolloutDataModule,
    engine: Engine,
    window: StalenessScheduler | None,
    num_generations: int,
    val_num_generations: int,
) -> int:
    """For each engine, once the prompts have been tokenised."""
    engines = engine.count(trainer.world_size)
    held_out = sum(len(prompts) for stage, sets in data.prompts.items() if stage != "train" for prompts in sets)
    evaluation = math.ceil(held_out / engines) * val_num_generations
    if trainer.state.fn != "fit":
        return evaluation
    if data.endpoint:
        return min(MOST_SEQUENCES, data.endpoint.max_requests)
    prompts = data.prompts_per_step * trainer.accumulate_grad_batches
    prompts += window.ahead(prompts) if window else 0
    return max(math.ceil(prompts / engines) * num_generations, min(evaluation, _ENOUGH_TO_VALIDATE))

"""Finds what cannot work in a run's settings and data taken together, before an engine starts."""

import math

from lightning.pytorch import Trainer

from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.engines.sizing import MOST_SEQUENCES
from lightning_rollout.errors import InputError
from lightning_rollout.rollout.options import RolloutOptions
from lightning_rollout.rollout.staleness import StalenessScheduler
from lightning_rollout.training.budget import Demand
from lightning_rollout.training.policy import Policy

_ENOUGH_TO_VALIDATE = 256  # sequences at once: more would take memory at every wake, for the few that validate


def checked_data(trainer: Trainer, stage: str, options: RolloutOptions) -> RolloutDataModule:
    data = trainer.datamodule  # type: ignore[attr-defined]
    if not isinstance(data, RolloutDataModule):
        raise InputError("RolloutCallback needs a RolloutDataModule: call `fit(model, datamodule=...)`.")
    for tables in data.tables_for(stage).values():
        for name, table in tables.items():
            options.scorer.check(name, table.name, table.columns, table.rows)
            options.runner.check(table)
    return data


def check_training(data: RolloutDataModule, policy: Policy, options: RolloutOptions) -> None:
    has_rewards = bool(options.scorer.rewards or options.runner.gives_rewards or data.endpoint)
    policy.algorithm.check_run(has_rewards, options.num_generations, data.prompts_per_step)
    if (options.max_staleness or data.endpoint) and not policy.algorithm.importance_sampling_mode:
        raise InputError("Tokens from earlier weights must be corrected: set an `importance_sampling_mode`.")
    if options.max_staleness and data.endpoint:
        raise InputError("All that outside agents commit is trained on, so `max_staleness` cannot bound it.")


def fit_lengths(data: RolloutDataModule, stage: str, policy: Policy, options: RolloutOptions) -> int:
    """Tokenises the prompts that leave room for a completion. Returns how many tokens the engine must hold."""
    runner = options.runner
    limits = (policy.context_length, options.engine.max_model_len, runner.limits.max_context_length)
    context = min(limit or math.inf for limit in limits)
    completion = max(options.sampling.max_tokens, options.val_sampling.max_tokens)
    for_tools = runner.prepare(policy.codec, data.format)
    if completion + for_tools >= context:
        raise InputError(
            f"`max_completion_length` {completion} leaves a prompt no room in a context of {context}"
            + (f", of which the tools take {for_tools}." if for_tools else ".")
        )
    longest = data.tokenize(policy.codec, context - completion - for_tools, stage, runner.renderer.form) + for_tools
    if runner.workflow or data.endpoint:
        return runner.choose_context(context, longest, completion)
    return longest + completion


def memory_demand(trainer: Trainer, data: RolloutDataModule, options: RolloutOptions, max_model_len: int) -> Demand:
    """Once the rows have been tokenised."""
    if trainer.world_size % options.context_parallel_size:
        raise InputError(
            f"`context_parallel_size` {options.context_parallel_size} must divide the Trainer's "
            f"{trainer.world_size} ranks."
        )
    completion = options.sampling.max_tokens
    prompts = [len(prompt.token_ids) for of_set in data.prompts.get("train", ()) for prompt in of_set]
    given = [turn for row in data.supervised.rows for turn in row.turns] if data.supervised else []
    certain = max([max(prompts, default=0) + completion, *(len(one.prompt_ids) + len(one.token_ids) for one in given)])
    longest = max(certain, max_model_len) if options.runner.workflow or data.endpoint else certain
    return Demand(
        longest=longest,
        certain=certain,
        group=longest + (options.num_generations - 1) * completion,
        max_tokens=data.max_tokens_per_microbatch,
        offload_activations=options.offload_activations,
        context_parallel_size=options.context_parallel_size,
    )


def may_train_on_images(data: RolloutDataModule, options: RolloutOptions) -> bool:
    """Once the rows have been tokenised. What agents, workflows and environments will show cannot be known."""
    if data.endpoint or options.runner.writes_prompts:
        return True
    prompts = [prompt for of_set in data.prompts["train"] for prompt in of_set]
    given = [turn for row in data.supervised.rows for turn in row.turns] if data.supervised else []
    return any(prompt.images for prompt in prompts) or any(turn.images for turn in given)


def sequences_at_once(
    trainer: Trainer, data: RolloutDataModule, options: RolloutOptions, engines: int, scheduler: StalenessScheduler
) -> int:
    """For each of the engines, once the prompts have been tokenised."""
    held_out = sum(len(prompts) for stage, sets in data.prompts.items() if stage != "train" for prompts in sets)
    evaluation = math.ceil(held_out / engines) * options.val_num_generations
    if trainer.state.fn != "fit":
        return evaluation
    if data.endpoint:
        return min(MOST_SEQUENCES, data.endpoint.max_requests)
    prompts = data.prompts_per_step * trainer.accumulate_grad_batches
    prompts += scheduler.ahead(prompts)
    training = math.ceil(prompts / engines) * options.num_generations
    return max(training, min(evaluation, _ENOUGH_TO_VALIDATE))

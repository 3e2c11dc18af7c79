"""`lightning-rollout check`: all that a run does before its engine starts, without reading any weights."""

import os
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_rollout.callback import RolloutCallback
from lightning_rollout.cli.memory_plan import STAYS_WHILE_GENERATING, engine_plan, trainer_plan
from lightning_rollout.cli.trial import try_rewards
from lightning_rollout.datamodule import RolloutDataModule
from lightning_rollout.patches.lightning import attach_as_for_fit
from lightning_rollout.records import Prompt
from lightning_rollout.run.run import Run
from lightning_rollout.training.lazy_model import LazyModelModule
from lightning_rollout.training.memory_plan import Plan
from lightning_rollout.utils.memory import gibibytes

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}  # a terminal obeys them
_MAIN_SETTINGS = (
    "model.learning_rate",
    "data.prompts_per_step",
    "rollout.reward_funcs",
    "rollout.num_generations",
    "rollout.max_completion_length",
    "rollout.temperature",
    "trainer.max_steps",
    "trainer.precision",
)


def check(trainer: Trainer, model: LightningModule, data: RolloutDataModule, rollout: RolloutCallback) -> None:
    if isinstance(model, LazyModelModule):
        model.read_shapes_only()
    attach_as_for_fit(trainer, model, data)
    try:
        rollout.setup(trainer, model, TrainerFn.FITTING)
        run = rollout.run
        settings = run.state.settings
        _show("Settings", [f"{name}: {settings[name]}" for name in _MAIN_SETTINGS if name in settings])
        sets = {f"{stage} {one[0].source}".strip(): one for stage, own in data.prompts.items() for one in own}
        if sets:
            first_set = next(iter(sets.values()))
            _show("The first prompt", _rendered(first_set[0], run).split("\n"))
        _show("Tokens in a prompt", [_lengths(name, prompts) for name, prompts in sets.items() if prompts[0].token_ids])
        for name, prompts in sets.items():
            lines = try_rewards(run.options.scorer, prompts[0], run.policy.codec, run.options.runner.has_environments)
            _show(f"Rewards on {name} row {prompts[0].index + 1}", lines)
        _show("Memory for each device, estimated", list(_memory(run)))
    finally:
        rollout.teardown(trainer, model, TrainerFn.FITTING)
    print("The settings and the data are valid.")


def _show(heading: str, lines: list[str]) -> None:
    if lines:
        print(f"{heading}\n{textwrap.indent(os.linesep.join(lines), '  ')}\n".translate(_CONTROLS), flush=True)


def _rendered(prompt: Prompt, run: Run) -> str:
    if not prompt.token_ids:
        return f"The workflow makes it from the row {prompt.columns!r:.2000}"
    opening = run.options.runner.first_opening(prompt)
    ids = opening.images.compact_ids if opening.images else opening.token_ids
    return str(run.policy.codec.tokenizer.decode(list(ids)))


def _lengths(name: str, prompts: list[Prompt]) -> str:
    shortest, median, most, longest = np.percentile([len(one.token_ids) for one in prompts], [0, 50, 99, 100]).round()
    return f"{name}: {len(prompts)} prompts of {shortest:g} to {longest:g}, median {median:g}, 99% within {most:g}"


def _memory(run: Run) -> Iterator[str]:
    trainer = run.trainer
    own = trainer_plan(run)
    engine = engine_plan(run)
    yield from _table("Trainer", own)
    yield from _table(f"{run.options.engine.name} engine", engine)
    device = trainer.strategy.root_device
    training = sum(own.values())
    generating = engine["weights"] + engine["staging buffers"]
    if device.type == "cuda":
        room: Any = torch.cuda.get_device_properties(device).total_memory
        staying = sum(own[part] for part in STAYS_WHILE_GENERATING[run.options.offload])
        needed = max(training, generating + staying)
    else:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / trainer.num_devices
        needed = training + generating
    if run.options.engine.overlaps_training:  # it has devices of its own
        needed = training
    yield f"The peak without the KV cache is {gibibytes(needed)}, of {gibibytes(room)} on {device}."
    if needed > room:
        yield "That will not fit. Lower `data.max_tokens_per_microbatch` or the lengths, or use"
        yield "`model.optimizer=adamw_8bit`, `model=lora`, `model=qlora` or `trainer=fsdp`."


def _table(heading: str, plan: Plan) -> Iterator[str]:
    yield f"{heading:40}{gibibytes(sum(plan.values())):>12}"
    yield from (f"  {part:38}{gibibytes(size):>12}" for part, size in plan.items() if size)

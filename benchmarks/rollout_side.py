"""Times whole steps of lightning-rollout."""

from contextlib import nullcontext
from typing import Any
from unittest import mock

import lightning as L

from benchmarks import workload as shared
from benchmarks.meters import StepMeter
from lightning_rollout import PolicyGradient, PolicyModule, RolloutCallback, RolloutDataModule, VLLMEngine


class StepLog(L.Callback):
    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
        logged = {name: float(value) for name, value in trainer.callback_metrics.items()}
        trainer.should_stop = self._meter.end_step(
            sync=sum(logged[f"time/{phase}"] for phase in ("wake", "sync", "sleep")),
            generate=logged["time/generate"],
            **{name: logged.get(key, 0.0) for name, key in shared.LOGGED.items()},
        )


def run(workload: shared.Workload, folder: str) -> list[dict[str, float]]:
    model = PolicyModule(
        workload.model,
        workload.learning_rate,
        PolicyGradient(importance_sampling_clip_max=shared.IMPORTANCE_CLIP),
        workload.peft_config,
        compile_layers=workload.compile_layers,
    )
    data = RolloutDataModule(
        workload.rows,
        prompts_per_step=workload.prompts_per_step,
        max_tokens_per_microbatch=workload.budget,
        shuffle=False,
    )
    rollout = RolloutCallback(
        workload.reward,
        num_generations=shared.NUM_GENERATIONS,
        max_completion_length=shared.TOKENS_A_CALL if workload.tools else workload.max_completion_length,
        tools=[shared.look_up] if workload.tools else None,
        max_turns=shared.TOOL_TURNS,
        engine=VLLMEngine(**workload.engine_args) if workload.engine == "vllm" else workload.engine,
        seed=workload.seed,
    )
    meter = StepMeter(model.model, model.tokenizer, workload.held_out)
    trainer = L.Trainer(
        callbacks=[rollout, StepLog(meter)], max_steps=workload.steps, default_root_dir=folder, **shared.TRAINER
    )
    without_trees = mock.patch("lightning_rollout.policy.prepare.enable_trees", return_value="it is the baseline")
    with without_trees if workload.padded else nullcontext():
        trainer.fit(model, datamodule=data)
    return meter.steps

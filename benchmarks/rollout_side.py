"""Times whole steps of lightning-rollout."""

import time
from typing import Any

import lightning as L

from benchmarks import workload as shared
from lightning_rollout import PolicyGradient, PolicyModule, RolloutCallback, RolloutDataModule, VLLMEngine


class StepLog(L.Callback):
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        prompt_tokens = sum(len(group.prompt.token_ids) for group in batch.groups) / len(batch.groups)
        self.steps.append(metrics | {"ended": time.perf_counter(), "prompt_tokens": prompt_tokens})


def run(workload: shared.Workload, folder: str) -> list[dict[str, float]]:
    model = PolicyModule(
        workload.model,
        shared.LEARNING_RATE,
        PolicyGradient(importance_sampling_clip_max=shared.IMPORTANCE_CLIP),
        compile_layers=workload.compile_layers,
    )
    data = RolloutDataModule(workload.rows, prompts_per_step=workload.prompts_per_step, shuffle=False)
    rollout = RolloutCallback(
        shared.checksum_reward,
        num_generations=shared.NUM_GENERATIONS,
        max_completion_length=workload.max_completion_length,
        engine=VLLMEngine(**workload.engine_args) if workload.engine == "vllm" else workload.engine,
        seed=0,
    )
    log = StepLog()
    L.Trainer(
        callbacks=[rollout, log],
        devices=1,
        max_steps=workload.steps,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=folder,
    ).fit(model, datamodule=data)
    return log.steps
